"""Keeping test servers off the network: some of their ports listen on every address."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from itertools import chain
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# Nothing else takes one of these meanwhile: they lie below the ephemeral range, and beside those
# from which Mooncake (12300 to 17000) and SGLang (22000 to 29999) draw theirs at random.
_RANGES = ((2000, 12000), (17100, 21700))
# Spaced out, because SGLang derives further ports from the one that it is given.
_ports = chain(*(range(first + os.getpid() % 20, stop, 20) for first, stop in _RANGES))


def enter_loopback_namespace() -> str | None:
    """Move this process into a network that has only loopback; or return why it cannot.

    Call it before any thread starts: an unprivileged process may not, once it has one.
    """
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return None
    return enter_new_namespace()


def enter_new_namespace(as_root: bool = False) -> str | None:
    """As `enter_loopback_namespace`, but also leaves a network that has only loopback.

    With `as_root`, an unprivileged user is root in there. So the programs that this process runs
    can make and shape networks too, also once they have threads.
    """
    if (child := os.fork()) == 0:  # a failure half-way would leave us with no network at all
        try:
            _unshare(as_root)
        except OSError as error:
            os._exit(error.errno or 1)
        os._exit(0)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        return os.strerror(code)
    try:
        _unshare(as_root)
    except OSError as error:
        return error.strerror
    return None


def free_port() -> int:
    """Never the same one twice, whichever threads ask."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"no free port is left in the ranges {_RANGES}")


def _unshare(as_root: bool) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    user, group = os.getuid(), os.getgid()
    if libc.unshare(_CLONE_NEWNET) != 0:
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{0 if as_root else user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{0 if as_root else group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
