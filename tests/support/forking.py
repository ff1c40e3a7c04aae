"""Connector processes forked from one that has imported SGLang, which saves 10 s a start."""

import multiprocessing
import os
from multiprocessing import forkserver
from unittest.mock import patch

from sgl_dsv4_pools.testing.process import group_members
from sgl_dsv4_pools.testing.rigs.process_object import Peer, serve
from sgl_dsv4_pools.testing.weightless.setup import environment

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "support.endpoints",
        "support.host_ranks",
        "support.shard_ranks",
        "support.storage_ranks",
        "sglang.srt.mem_cache.static_kv_storage",
        "sglang.srt.mem_cache.allocator.swa",
    ]
)


class ForkedPeer(Peer):
    def __init__(self, name, class_path, spec, log_folder):
        # The fork server keeps the environment of its first start, so it gets no cell's own.
        common = environment("cpu") | {"PYTHONPATH": spec.variables["PYTHONPATH"]}
        with patch.dict(os.environ, common, clear=True):
            forkserver.ensure_running()
        self.name, self.log_path = name, log_folder / f"{name}.log"
        self.log_path.touch()
        self._pipe, theirs = _CONTEXT.Pipe()
        self._forked = _CONTEXT.Process(target=_run, args=(theirs, spec.variables, self.log_path))
        self._forked.start()
        self.pid = self._forked.pid
        theirs.close()
        self._pipe.send((class_path, spec))

    @property
    def is_running(self):
        return self._forked.is_alive()

    def stop(self):
        self._forked.kill()
        self._forked.join()
        assert not group_members(self.pid)


def _run(pipe, variables, log_path):
    import zmq
    from sglang.srt.disaggregation.common.conn import CommonKVReceiver
    from sglang.srt.environ import envs
    from sglang.srt.mem_cache import deepseek_v4_memory_pool

    os.setsid()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    # SGLang sets both at import.
    deepseek_v4_memory_pool.ONLINE_C128 = envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get()
    CommonKVReceiver._ctx = zmq.Context()
    try:
        serve(pipe)
    except Exception:
        import traceback

        traceback.print_exc()
    os._exit(1)
