"""Imports SGLang once, and then runs Python commands in forks of itself.

An import takes about nine seconds, and a server makes three or more. A forked command is as near
to a fresh interpreter as we can make it: it is a child of the process that asked for it, it loads
the plugins itself, and what it starts with `multiprocessing` is forked from an untouched copy and
gets its arguments by pickle.

This file runs as a script, also beside earlier releases of this package.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import multiprocessing.util
import os
import pickle
import runpy
import socket
import sys
import threading
import time
from typing import NamedTuple

import setproctitle

_PR_SET_CHILD_SUBREAPER = 36
_MESSAGE_BYTES, _MOST_FDS = 1 << 17, 64
_HIGH_FD = 512  # above any that a command is given
_SCHEDULER_NAP_S = 0.01
_NIXL_NAP_US = 10_000
# Settings that SGLang reads at import, and the constants below `sglang.srt` that hold each.
_CONSTANTS = {
    "SGLANG_TEST_RETRACT": ["managers.scheduler:TEST_RETRACT"],
    "SGLANG_TEST_RETRACT_INTERVAL": ["managers.scheduler:TEST_RETRACT_INTERVAL"],
    "SGLANG_OPT_USE_ONLINE_COMPRESS": ["mem_cache.deepseek_v4_memory_pool:ONLINE_C128"],
    "SGLANG_LOG_FORWARD_ITERS": [
        "managers.scheduler_components.metrics_reporter:LOG_FORWARD_ITERS"
    ],
    "SGLANG_REQUEST_STATE_WAIT_TIMEOUT": ["managers.tokenizer_manager:_REQUEST_STATE_WAIT_TIMEOUT"],
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": [
        "disaggregation.decode:CLIP_MAX_NEW_TOKEN",
        "managers.scheduler_components.prefill_admission:CLIP_MAX_NEW_TOKENS",
    ],
}


class Command(NamedTuple):
    arguments: list[str]  # the interpreter's: `-m MODULE ...` or `-c CODE ...`
    environment: dict[str, str]
    fds: dict[int, int]  # the child's descriptors, each with the one that it is a copy of
    new_session: bool


class ForkServer:
    """The asking side. The server must be a child of this process, and ends with it."""

    def __init__(self, connection):
        self._connection, self._lock = connection, threading.Lock()

    def fork(self, command):
        """The child's process id, or None if its settings need an import of their own."""
        # The server forks twice, and we adopt the orphan: SGLang's processes signal their parents.
        with self._lock, _adopting_orphans():
            message = pickle.dumps(tuple(command))
            socket.send_fds(self._connection, [message], list(command.fds.values()))
            if not (reply := self._connection.recv(_MESSAGE_BYTES)):
                raise ConnectionError("the fork server has exited")
            return pickle.loads(reply)


def connected_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _preload(modules):
    """Returns SGLang's settings that the imports have read, and that a fork cannot change."""
    names, mapping = set(), type(os.environ)
    look_up = mapping.__getitem__

    def note(environment, name):
        names.add(name)
        return look_up(environment, name)

    mapping.__getitem__ = note
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or a fork's first collection would copy every page
    gc.enable()
    mapping.__getitem__ = look_up
    fixed = {name for name in names if name.startswith("SGLANG_")} - set(_CONSTANTS)
    return {name: os.environ.get(name) for name in fixed}


def _nap_when_idle():
    """An idle scheduler and NIXL's progress thread each spin on a core, which other tests need."""
    from nixl._api import nixlBind
    from sglang.srt.managers.scheduler import Scheduler

    on_idle, make_agent = Scheduler.on_idle, nixlBind.nixlAgent

    @functools.wraps(on_idle)
    def nap_on_idle(scheduler):
        on_idle(scheduler)
        time.sleep(_SCHEDULER_NAP_S)

    def make_napping_agent(name, config):
        config.pthrDelay = _NIXL_NAP_US  # an event still wakes it at once
        return make_agent(name, config)

    Scheduler.on_idle, nixlBind.nixlAgent = nap_on_idle, make_napping_agent


def _hook_methods_quickly():
    """After each hook SGLang searches all modules for the old function, a second in all.

    No module imports a method by name, so that search can find nothing.
    """
    from sglang.srt.plugins import hook_registry

    search = hook_registry._propagate_patch

    def search_unless_method(original, wrapped, owner):
        return 0 if isinstance(owner, type) else search(original, wrapped, owner)

    hook_registry._propagate_patch = search_unless_method


def _serve(connection, fixed_settings):
    """Returns only in a child, with the command that it is to run."""
    while True:
        message, fds, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, _MOST_FDS)
        if not message:
            os._exit(0)
        command = Command(*pickle.loads(message))
        if differing := [n for n, v in fixed_settings.items() if command.environment.get(n) != v]:
            print(f"not forking, as SGLang reads {differing} at import", file=sys.stderr)
            connection.send(pickle.dumps(None))
        elif _fork_orphan():
            if command.new_session:
                os.setsid()
            connection.send(pickle.dumps(os.getpid()))
            connection.close()
            _renumber(dict(zip(command.fds, fds, strict=True)))
            return command
        for fd in fds:
            os.close(fd)


def _fork_orphan():
    """Whether this is the orphan, which by then has its new parent."""
    if between := os.fork():
        os.waitpid(between, 0)
        return False
    between = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == between:
        time.sleep(0.001)
    return True


def _renumber(fds):
    """By way of high numbers, as one descriptor may have the number that another is to get."""
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, _HIGH_FD) for number, fd in fds.items()}
    for fd in fds.values():
        os.close(fd)
    for number, fd in moved.items():
        os.dup2(fd, number)
        os.close(fd)


def _fork_instead_of_spawning(server):
    spawn = multiprocessing.util.spawnv_passfds

    def fork(path, arguments, fds):
        ours = arguments[arguments.index("-c") :]
        command = Command(ours, dict(os.environ), {fd: fd for fd in fds}, new_session=False)
        return server.fork(command) or spawn(path, arguments, fds)

    multiprocessing.util.spawnv_passfds = fork


def _set_environment(environment):
    """Also does again whatever the imports did with the server's own."""
    import zmq
    from sglang.srt.disaggregation.common.conn import CommonKVReceiver
    from sglang.srt.environ import envs

    os.environ.clear()
    os.environ.update(environment)
    for name in _CONSTANTS.keys() & environment.keys():
        for module, constant in (path.split(":") for path in _CONSTANTS[name]):
            setattr(sys.modules[f"sglang.srt.{module}"], constant, getattr(envs, name).get())
    if any(name.startswith("DSV4_WEIGHTLESS_") for name in environment):
        from sgl_dsv4_pools.testing.weightless.adaptations import requested_patches

        for module, patch in requested_patches().items():
            patch(importlib.import_module(module))
    CommonKVReceiver._ctx = zmq.Context()
    CommonKVReceiver._ctx.set(zmq.MAX_SOCKETS, envs.SGLANG_DISAGGREGATION_ZMQ_MAX_SOCKETS.get())


def _run(option, target, *arguments):
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def main(fd, *modules):
    connection = socket.socket(fileno=int(fd))
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    given = set(os.environ)
    fixed_settings = _preload(modules)
    defaults = {name: value for name, value in os.environ.items() if name not in given}
    setproctitle.getproctitle()  # it finds the title's memory only in an untouched environment
    _nap_when_idle()
    _hook_methods_quickly()
    while True:
        command = _serve(connection, fixed_settings)
        # Before the command changes anything, a copy stays behind to fork its children.
        ours, connection = connected_pair()
        if os.fork():
            break
        ours.close()
        for number in command.fds.keys() - {0, 1, 2}:
            os.close(number)
    connection.close()
    _fork_instead_of_spawning(ForkServer(ours))
    _set_environment(defaults | command.environment)
    _run(*command.arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
