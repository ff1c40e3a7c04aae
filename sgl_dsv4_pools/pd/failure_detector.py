"""Telling a peer that has exited from one that is frozen, and both from a lost host."""

import contextlib
import errno
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

import torch
from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import KVManager
from sgl_dsv4_pools.protocol.messages import Address

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_S, _CONNECT_TIMEOUT_S = 1.0, 0.5
_KEEPALIVE = ((socket.TCP_KEEPIDLE, 5), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 3))


class PeerState(Enum):
    ALIVE = auto()  # its host holds a connection for it, also while it is frozen
    EXITED = auto()  # its host refuses one
    SILENT = auto()


class Probes:
    """A connection to each peer's control port, for one thread.

    They are kept between looks: new ones would fill a frozen peer's backlog, and silence it.
    """

    def __init__(self) -> None:
        self._lines: dict[Address, socket.socket] = {}
        self._used: set[Address] = set()

    def look(self, addresses: Iterable[Address]) -> dict[Address, PeerState]:
        states = dict.fromkeys(addresses, PeerState.ALIVE)
        self._used.update(states)
        for address in states.keys() & self._lines.keys():
            if not _is_connected(self._lines[address]):
                self._lines.pop(address).close()
        return states | self._connect(states.keys() - self._lines.keys())

    def exited(self, addresses: Iterable[Address]) -> set[Address]:
        return {peer for peer, state in self.look(addresses).items() if state is PeerState.EXITED}

    def close_unused(self) -> None:
        """Those not looked at since the last call."""
        for address in self._lines.keys() - self._used:
            self._lines.pop(address).close()
        self._used.clear()

    def close(self) -> None:
        self._used.clear()
        self.close_unused()

    def _connect(self, addresses: set[Address]) -> dict[Address, PeerState]:
        states = dict.fromkeys(addresses, PeerState.SILENT)
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as tries:
            for address in addresses:
                line = tries.enter_context(_socket_for(address))
                try:
                    line.connect(address)
                except ConnectionRefusedError:
                    states[address] = PeerState.EXITED
                except BlockingIOError:
                    selector.register(line, selectors.EVENT_WRITE, (address, line))
                except (OSError, OverflowError, UnicodeError):
                    pass
            deadline = time.monotonic() + _CONNECT_TIMEOUT_S
            while selector.get_map() and (left_s := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left_s):
                    address, line = key.data
                    selector.unregister(line)
                    error = line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                    if error == errno.ECONNREFUSED:
                        states[address] = PeerState.EXITED
                    elif not error:
                        states[address], self._lines[address] = PeerState.ALIVE, line.dup()
        return states


class OlderRooms:
    """Most requests end within a round of the watch, so only older ones' peers are probed."""

    def __init__(self) -> None:
        self._last_round: set[int] = set()

    def __call__(self, rooms: set[int]) -> set[int]:
        older, self._last_round = rooms & self._last_round, rooms
        return older


def is_open(manager: KVManager, room: int) -> bool:
    return manager.request_status.get(room) not in (None, KVPoll.Success, KVPoll.Failed)


def watch(
    checks: Sequence[Callable[[], None]],
    has_stopped: Callable[[], bool],
    on_stop: Callable[[], None],
) -> None:
    """Start the thread that checks on a rank's peers."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        if gpu is not None:  # or a check's first CUDA call would take memory on GPU 0
            torch.cuda.set_device(gpu)
        while not has_stopped():
            time.sleep(_WATCH_INTERVAL_S)
            for check in checks:
                try:
                    check()
                except Exception:  # out of sockets, say; the next round tries again
                    logger.exception("dsv4-pools: could not check on the PD peers")
        on_stop()

    threading.Thread(target=run, name="dsv4-pools-watch", daemon=True).start()


def _socket_for(address: Address) -> socket.socket:
    line = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    line.setblocking(False)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE:
        line.setsockopt(socket.IPPROTO_TCP, option, value)
    return line


def _is_connected(line: socket.socket) -> bool:
    try:
        while line.recv(4096):  # ZeroMQ's greeting
            pass
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
