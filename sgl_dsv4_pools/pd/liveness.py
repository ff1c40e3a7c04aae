"""Telling a peer that has exited from one that is frozen, and both from a lost host."""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Iterable
from enum import Enum, auto

from sgl_dsv4_pools.protocol.messages import Address

_CONNECT_TIMEOUT_S = 0.5
_KEEPALIVE = ((socket.TCP_KEEPIDLE, 5), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 3))


class Life(Enum):
    ALIVE = auto()  # its host holds a connection for it, also while it is frozen
    EXITED = auto()  # its host refuses one
    SILENT = auto()


class Lifelines:
    """A connection to each peer's control port, for one thread.

    They are kept between looks: new ones would fill a frozen peer's backlog, and silence it.
    """

    def __init__(self) -> None:
        self._lines: dict[Address, socket.socket] = {}
        self._used: set[Address] = set()

    def look(self, addresses: Iterable[Address]) -> dict[Address, Life]:
        lives = dict.fromkeys(addresses, Life.ALIVE)
        self._used.update(lives)
        for address in lives.keys() & self._lines.keys():
            if not _is_open(self._lines[address]):
                self._lines.pop(address).close()
        return lives | self._connect(lives.keys() - self._lines.keys())

    def close_unused(self) -> None:
        """Those not looked at since the last call."""
        for address in self._lines.keys() - self._used:
            self._lines.pop(address).close()
        self._used.clear()

    def close(self) -> None:
        self._used.clear()
        self.close_unused()

    def _connect(self, addresses: set[Address]) -> dict[Address, Life]:
        lives = dict.fromkeys(addresses, Life.SILENT)
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as tries:
            for address in addresses:
                line = tries.enter_context(_socket_for(address))
                try:
                    line.connect(address)
                except ConnectionRefusedError:
                    lives[address] = Life.EXITED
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
                        lives[address] = Life.EXITED
                    elif not error:
                        lives[address], self._lines[address] = Life.ALIVE, line.dup()
        return lives


def _socket_for(address: Address) -> socket.socket:
    line = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    line.setblocking(False)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE:
        line.setsockopt(socket.IPPROTO_TCP, option, value)
    return line


def _is_open(line: socket.socket) -> bool:
    try:
        while line.recv(4096):  # ZeroMQ's greeting
            pass
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
