"""Closing the TCP connections over which a peer's writes could still arrive.

A kernel goes on retransmitting what a process gave it, long after that process has exited or has
given the write up. So a quiet connection proves nothing. A closed one does.
"""

import contextlib
import ctypes
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import psutil

from sgl_dsv4_pools.pd.failure_detector import PeerState, Probes
from sgl_dsv4_pools.protocol.messages import Address

_RETRANSMITS = struct.Struct("2xB")  # in the kernel's tcp_info
_libc = ctypes.CDLL(None)
_transport_ports: set[int] = set()  # on which this process takes its peers' writes


class Connection(NamedTuple):
    descriptor: int
    local: Address
    remote: Address
    is_connecting: bool = False

    def reset(self) -> None:
        """The kernel drops what it holds of this connection, and refuses all that follows."""
        with self._borrowed() as copy:
            if copy:  # Connecting to no address disconnects. Python's own call cannot say that.
                _libc.connect(copy.fileno(), nowhere := bytes(16), len(nowhere))

    def limit_retransmission(self, seconds: float) -> None:
        with self._borrowed() as copy:
            if copy:
                copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1e3))

    def is_retransmitting(self) -> bool:
        with self._borrowed() as copy:
            if not copy:
                return False
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RETRANSMITS.size)
            return _RETRANSMITS.unpack(info)[0] > 0

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[socket.socket | None]:
        """None if its owner has closed it, and the descriptor may be another file's by now."""
        with contextlib.ExitStack() as stack:
            try:
                # Only the address's size depends on the family, and IPv6's is the larger.
                copy = socket.fromfd(self.descriptor, socket.AF_INET6, socket.SOCK_STREAM)
                stack.enter_context(copy)
                is_same = _plain(copy.getsockname()) == self.local and (
                    self.is_connecting or _plain(copy.getpeername()) == self.remote
                )
            except OSError:
                is_same = False
            yield copy if is_same else None


def connections(*more_states: str) -> set[Connection]:
    """This process's established ones, and those in `more_states`."""
    return _in_state(psutil.Process().net_connections("tcp"), psutil.CONN_ESTABLISHED, *more_states)


@contextlib.contextmanager
def starting_transport() -> Iterator[None]:
    """Neither transport names its ports, so they are those that open meanwhile."""

    def listening() -> set[int]:
        table = psutil.Process().net_connections("tcp")
        return {row.laddr.port for row in table if row.status == psutil.CONN_LISTEN}

    before = listening()
    yield
    _transport_ports.update(listening() - before)


class SilentDecodes:
    """On prefill: bytes that a silent host leaves unacknowledged for too long are dropped.

    Mooncake then connects again for its queued writes. It drops those only once a try has failed
    for each of its connections, and the kernel would keep up each try for two minutes.
    """

    def __init__(self, is_control: Callable[[Address], bool]) -> None:
        """SGLang never replaces a control socket that has failed to connect, so those may try."""
        self._is_control = is_control
        self._since: dict[str, float] = {}

    def fence(self, hosts: Collection[str], limit_s: float) -> None:
        """`hosts` are all that are silent now."""
        now = time.monotonic()
        self._since = {host: self._since.get(host, now) for host in hosts}
        for each in connections(psutil.CONN_SYN_SENT) if hosts else ():
            since = self._since.get(each.remote[0])
            if since is None or not each.is_retransmitting():
                continue
            if not each.is_connecting:
                each.limit_retransmission(limit_s)
            elif now > since + limit_s and not self._is_control(each.remote):
                each.reset()


class ExitedPrefills:
    """On decode: whether any connection of a prefill rank that has exited is still open."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._ranks: set[Address] = set()  # of all the prefills that we have met
        self._suspects: dict[Address, set[Connection]] = {}

    def meet(self, rank: Address) -> None:
        self._ranks.add(rank)

    def note_exits(self, ranks: Collection[Address]) -> None:
        """`ranks` are all that a request still waits for. Later connections cannot be theirs."""
        self._suspects = {rank: s for rank, s in self._suspects.items() if rank in ranks}
        if new := [rank for rank in ranks if rank not in self._suspects]:
            writing = {each for each in connections() if each.local[1] in _transport_ports}
            self._suspects |= {rank: self._maybe_of(rank, writing) for rank in new}

    def fence(self, rank: Address) -> bool:
        """Close what is surely its own. True from the call after the last has closed.

        The transport has that long to store what it had already read.
        """
        if not self._suspects[rank]:
            return True
        suspects = self._suspects[rank] & connections()
        local = {each for each in suspects if each.local[0] == each.remote[0]}
        if local:  # our own kernel knows whether a process holds the other end
            on_this_host = _in_state(psutil.net_connections("tcp"), psutil.CONN_ESTABLISHED)
            held = {(each.local, each.remote) for each in on_this_host}
            suspects -= {each for each in local if (each.remote, each.local) in held}
        is_alone = bool(suspects - local) and not self._has_neighbour(rank)
        for each in suspects:
            if each in local or (is_alone and each.remote[0] == rank[0]):
                each.reset()
        self._suspects[rank] = suspects
        return False

    def _maybe_of(self, rank: Address, candidates: set[Connection]) -> set[Connection]:
        """An address that is no prefill's may be another network card of this one's host."""
        other_hosts = {host for host, _ in set(self._ranks)} - {rank[0]}
        return {each for each in candidates if each.remote[0] not in other_hosts}

    def _has_neighbour(self, rank: Address) -> bool:
        """Its connections look the same, and closing one would fail a healthy request."""
        states = self._probes.look(other for other in set(self._ranks) if other[0] == rank[0])
        return any(state is not PeerState.EXITED for state in states.values())


def _in_state(table: list[Any], *states: str) -> set[Connection]:
    return {
        Connection(row.fd, _plain(row.laddr), _plain(row.raddr), row.status == psutil.CONN_SYN_SENT)
        for row in table
        if row.status in states
    }


def _plain(address: tuple[str, int]) -> Address:
    return address[0].removeprefix("::ffff:"), address[1]
