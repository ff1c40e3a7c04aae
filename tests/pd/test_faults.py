import signal
from dataclasses import replace

import pytest
from sglang.srt.disaggregation.base.conn import KVPoll
from support.connectors import eventually, hand_over, on_all

from sgl_dsv4_pools.protocol.description import LIMIT_BYTES
from sgl_dsv4_pools.protocol.messages import TAG
from sgl_dsv4_pools.testing.network import free_port

pytestmark = pytest.mark.connectors


@pytest.fixture
def pair(cluster):
    return cluster.prefill(), cluster.decode(plugin=True)


def stalled_mid_write(cluster, prefill, decode):
    on_all([prefill, decode], "open", request := cluster.request())
    prefill.call("stall_next_write")
    prefill.call("send", request)
    assert prefill.call("wait_until_stalled")
    return request


def has_failed(peer, request):
    return lambda: peer.call("poll", request.room) == KVPoll.Failed


def may_reuse_pages(decode, request):
    return lambda: decode.call("may_reuse_pages", request.room)


def assert_still_serving(cluster, prefill, decode):
    decode.call("clear")
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    assert on_all([prefill, decode], "lost_threads") == [[], []]


def test_prefill_is_killed_mid_write(cluster, pair):
    prefill, decode = pair
    other = cluster.prefill(port=(port := free_port()))
    request = stalled_mid_write(cluster, prefill, decode)
    prefill.stop()
    assert eventually(has_failed(decode, request))
    assert eventually(may_reuse_pages(decode, request))
    assert hand_over([other], [decode], replace(cluster.request(), port=port)) == [True]


def test_decode_is_killed_mid_write(cluster, pair):
    prefill, decode = pair
    other = cluster.decode(plugin=True)
    request = stalled_mid_write(cluster, prefill, decode)
    decode.stop()
    assert eventually(has_failed(prefill, request))
    prefill.call("resume_write")
    assert_still_serving(cluster, prefill, other)


@pytest.mark.parametrize("frozen", [0, 1], ids=["prefill", "decode"])
def test_a_frozen_peer_is_not_taken_for_dead(cluster, pair, frozen):
    request = stalled_mid_write(cluster, *pair)
    pair[frozen].send_signal(signal.SIGSTOP)
    assert not eventually(has_failed(pair[1 - frozen], request), within_s=3.5)
    pair[frozen].send_signal(signal.SIGCONT)
    pair[0].call("resume_write")
    assert [error for _, error in on_all(pair, "wait", request.room)] == [None, None]
    assert pair[1].call("verify", [request])


def test_an_aborted_requests_pages_are_held_until_its_write_has_landed(cluster, pair):
    prefill, decode = pair
    request = stalled_mid_write(cluster, prefill, decode)
    decode.call("abort", request.room)
    assert not eventually(may_reuse_pages(decode, request), within_s=2.5)
    prefill.call("resume_write")
    assert eventually(may_reuse_pages(decode, request))
    assert_still_serving(cluster, prefill, decode)
    assert prefill.call("free_slots") == 2


@pytest.mark.parametrize("plugin", [True, False], ids=["ours", "stock"])
def test_a_failed_write_fails_its_request_and_frees_its_pages_once_settled(cluster, plugin):
    prefill, decode = cluster.prefill(plugin=plugin), cluster.decode(plugin=plugin)
    on_all([prefill, decode], "open", request := cluster.request(8, 4, 2))
    prefill.call("fail_next_write")
    prefill.call("send", request)
    if not plugin:  # decode is left to its timeouts: for the failure on NIXL, the pages on both
        on_nixl = cluster.spec.backend == "nixl"
        # Asking for the pages aborts the request, which must not come before the write.
        assert on_nixl or eventually(has_failed(decode, request))
        assert not eventually((has_failed if on_nixl else may_reuse_pages)(decode, request), 4)
        return
    assert eventually(has_failed(decode, request))
    if cluster.spec.backend == "nixl":
        assert not prefill.call("scheduler_would_wait", request.room)
    assert not decode.call("may_reuse_pages", request.room)
    assert eventually(may_reuse_pages(decode, request))


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_a_stock_prefill_that_never_acknowledges_gets_sglangs_short_hold(cluster):
    variables = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "1"}
    prefill, decode = (
        cluster.prefill(plugin=False),
        cluster.decode(plugin=True, variables=variables),
    )
    on_all([prefill, decode], "open", request := cluster.request(8, 4, 2))
    prefill.call("fail_next_write")
    prefill.call("send", request)
    assert eventually(has_failed(decode, request))
    assert eventually(may_reuse_pages(decode, request))


@pytest.mark.parametrize(
    ("body", "message"),
    [(b'{"version": 1, "fie', "cut short"), (b" " * (LIMIT_BYTES + 1), "limit of 16 KiB")],
    ids=["truncated", "oversized"],
)
def test_a_broken_hello_is_refused(cluster, pair, body, message):
    prefill, decode = pair
    other = cluster.decode(plugin=True)
    decode.call("garble_hello", body)
    (error,) = hand_over([prefill], [decode], cluster.request())
    assert message in error
    assert decode.call("verify", [])
    assert_still_serving(cluster, prefill, other)


def test_junk_messages_and_page_ids_out_of_range_harm_no_other_request(cluster, pair):
    prefill, decode = pair
    on_all(pair, "open", request := cluster.request())
    for junk in ([TAG], [TAG, b"hello", b"\xff"], [b""], [b"None", b"x"], [b"7", b"x", b"y"]):
        decode.call("tell_prefill", request.room, junk)
    request = cluster.request(2, 1, 1)
    for change, message in (
        ({"target": [1, 160]}, "decode named KV page 160, outside its pool of 160"),
        ({"target": [-1, 0]}, "decode named KV page -1"),
        ({"source": [3, 10**6]}, "prefill named KV page 1,000,000"),
    ):
        (error,) = hand_over(
            [prefill], [decode], replace(request, room=next(cluster.rooms), **change)
        )
        assert message in error
        assert decode.call("verify", [])
    assert_still_serving(cluster, prefill, decode)


def test_a_dead_transfer_thread_is_fatal(cluster):
    prefill = cluster.prefill()
    prefill.begin("poison_the_worker")
    assert eventually(lambda: not prefill.is_running, within_s=60)
    assert "a PD transfer thread died" in prefill.log
