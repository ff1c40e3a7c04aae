"""Has the tests' servers and rigs forked from a process that has already imported SGLang."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from unittest.mock import patch

from sgl_dsv4_pools.testing import process
from sgl_dsv4_pools.testing.rigs import process_object
from sgl_dsv4_pools.testing.server import LAUNCH_SERVER
from sgl_dsv4_pools.testing.weightless.setup import environment
from support import ROOT, fork_server

_FORKED = (
    LAUNCH_SERVER,
    (sys.executable, "-m", "dynamo.sglang"),
    (sys.executable, "-m", process_object.__name__),
)
_TESTS = str(ROOT / "tests")
# None of these may import prometheus_client, which reads a launcher's settings at import.
_PRELOADED = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.data_parallel_controller",
    "sglang.srt.managers.scheduler",
    "sglang.srt.mem_cache.deepseek_v4_memory_pool",
    "sglang.srt.model_executor.model_runner",
)


@contextmanager
def forked_starts():
    with patch.object(process.Process, "start_child", _Starter().start_child):
        yield


class _Starter:
    def __init__(self):
        self._servers, self._lock = {}, threading.Lock()

    def start_child(self, command, variables, log_fd, pass_fds):
        if tuple(command[:3]) in _FORKED and variables.get("SGLANG_USE_CPU_ENGINE") == "1":
            fds = {1: log_fd, 2: log_fd} | {fd: fd for fd in pass_fds}
            asked = fork_server.Command(list(command[1:]), dict(variables), fds, new_session=True)
            if pid := self._server_for(variables["PYTHONPATH"]).fork(asked):
                return _ForkedChild(pid)
        return process.start_child(command, variables, log_fd, pass_fds)

    def _server_for(self, python_path):
        """The path chooses the releases of SGLang and of this package."""
        paths = [path for path in python_path.split(os.pathsep) if path != _TESTS]
        python_path = os.pathsep.join([*paths, _TESTS])
        with self._lock:
            if python_path not in self._servers:
                self._servers[python_path] = _start_server(python_path)
            return self._servers[python_path]


def _start_server(python_path):
    ours, theirs = fork_server.connected_pair()
    with theirs:
        subprocess.Popen(
            [sys.executable, fork_server.__file__, str(theirs.fileno()), *_PRELOADED],
            env=environment("cpu") | {"PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return fork_server.ForkServer(ours)


class _ForkedChild:
    def __init__(self, pid):
        self.pid, self._exit_code = pid, None

    def poll(self):
        return self._reap(os.WNOHANG)

    def wait(self):
        return self._reap(0)

    def _reap(self, options):
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # another thread was first
                return 0
            if pid:
                self._exit_code = os.waitstatus_to_exitcode(status)
        return self._exit_code
