"""Other loopback addresses stand for other hosts."""

import select
import socket
import time

import pytest
from support.connectors import eventually
from support.links import outage

from sgl_dsv4_pools.pd import deferred_release as timeouts
from sgl_dsv4_pools.pd.failure_detector import Probes
from sgl_dsv4_pools.pd.fence import ExitedPrefills, SilentDecodes, starting_transport
from sgl_dsv4_pools.testing.network import free_port

HOST, OTHER_HOST = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def connect(cleanup):
    """Returns both ends of a connection from a host: that host's, and decode's."""
    other_service = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    with starting_transport():
        transport = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def from_host(host, to_transport=True):
        listener = transport if to_transport else other_service
        theirs = socket.create_connection(listener.getsockname(), 5, (host, 0))
        return cleanup.enter_context(theirs), cleanup.enter_context(listener.accept()[0])

    return from_host


@pytest.fixture
def exited(cleanup):
    cleanup.callback((probes := Probes()).close)
    return ExitedPrefills(probes)


def meet(exited, host, port=None):
    exited.meet(rank := (host, port or free_port()))
    return rank


def carries_bytes(theirs, ours):
    try:
        theirs.sendall(b"x")
        return ours.recv(1) == b"x"
    except OSError:
        return False


def test_only_the_dead_hosts_connections_to_the_transport_are_closed(exited, connect):
    subscriber = connect(HOST, to_transport=False)
    dead, _ = meet(exited, HOST), meet(exited, OTHER_HOST)
    lingering, healthy, local = connect(HOST), connect(OTHER_HOST), connect("127.0.0.1")
    exited.note_exits([dead])
    successors = connect(HOST)
    assert not exited.fence(dead)
    assert eventually(lambda: exited.fence(dead))
    assert not carries_bytes(*lingering)
    assert all(carries_bytes(*ends) for ends in (subscriber, healthy, local, successors))


def test_beside_a_live_prefill_a_connection_must_close_by_itself(exited, connect, cleanup):
    neighbour = cleanup.enter_context(socket.create_server((HOST, 0)))
    dead, _ = meet(exited, HOST), meet(exited, *neighbour.getsockname())
    ends = connect(HOST)
    exited.note_exits([dead])
    assert not any(exited.fence(dead) for _ in range(3))
    assert carries_bytes(*ends)
    ends[0].close()
    assert eventually(lambda: exited.fence(dead))


def test_bytes_for_a_silent_host_are_dropped_and_idle_connections_kept(connect):
    (stuck, ours), idle = connect(HOST), connect(HOST)
    with outage():
        stuck.sendall(b"late")
        for _ in range(30):
            SilentDecodes(lambda _: False).fence(["127.0.0.1"], 0.5)
            time.sleep(0.1)
    assert stuck.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    ours.setblocking(False)
    with pytest.raises((BlockingIOError, ConnectionResetError)):
        ours.recv(4)
    assert carries_bytes(*idle)


@pytest.mark.parametrize(
    ("limit_s", "is_control", "is_ended"),
    [(0.5, False, True), (0.5, True, False), (60, False, False)],
    ids=["data", "control", "short-outage"],
)
def test_a_try_to_connect_to_a_long_silent_host_is_ended(cleanup, limit_s, is_control, is_ended):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    trying = cleanup.enter_context(socket.socket())
    trying.setblocking(False)
    silent = SilentDecodes(lambda address: is_control and address == listener.getsockname())

    def has_failed():
        silent.fence(["127.0.0.1"], limit_s)
        return bool(select.select([], [trying], [], 0)[1])

    with outage():
        trying.connect_ex(listener.getsockname())
        assert not has_failed()
        assert eventually(has_failed, within_s=2.5) == is_ended
    assert bool(trying.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)) == is_ended


def test_the_recipes_waiting_timeout_is_no_hold_time(monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "100000")
    assert timeouts.release_timeout_s() < timeouts.hold_limit_s() <= 600
    assert timeouts.retransmission_limit_s() < timeouts.hold_limit_s() / 2
