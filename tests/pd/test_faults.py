import signal
import time
from dataclasses import replace

import pytest
from support import SMALL
from support.connectors import (
    DEVICE,
    RELEASE_TIMEOUT,
    eventually,
    hand_over,
    on_all,
    stalled_mid_write,
)
from support.links import is_retransmitting, lost_payloads, outage, slow_link

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.protocol.description import LIMIT_BYTES
from sgl_dsv4_pools.protocol.messages import TAG
from sgl_dsv4_pools.testing.network import free_port

pytestmark = pytest.mark.connectors
AS_IN_RECIPES = {"SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "100000"}
OVER_TCP = {"MC_TRANSFER_TIMEOUT": "5", "UCX_TLS": "tcp,self"}
over_a_link = pytest.mark.skipif(DEVICE == "cuda", reason="there the writes do not cross the link")


@pytest.fixture
def pair(cluster):
    return cluster.prefill(), cluster.decode(plugin=True)


def has_failed(peer, request):
    return lambda: peer.call("has_failed", request.room)


def may_reuse_pages(decode, request):
    return lambda: decode.call("may_reuse_pages", request.room)


def assert_still_serving(cluster, prefill, decode):
    decode.call("clear")
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    assert on_all([prefill, decode], "lost_threads") == [[], []]


@over_a_link
def test_a_dead_prefills_kernel_delivers_nothing_once_the_pages_are_free(cluster):
    """A second prefill on the same host keeps its connections."""
    prefill = cluster.prefill(variables=OVER_TCP)
    other = cluster.prefill(port=(port := free_port()), variables=OVER_TCP)
    decode = cluster.decode(plugin=True, variables=OVER_TCP | {RELEASE_TIMEOUT: "3"})
    assert hand_over([other], [decode], replace(cluster.request(), port=port)) == [True]
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    on_all([prefill, decode], "open", request := cluster.request(60, 1, 1))
    with lost_payloads():
        prefill.call("send", request)
        assert eventually(is_retransmitting)
        prefill.stop()
        assert eventually(has_failed(decode, request))
        assert not eventually(may_reuse_pages(decode, request), within_s=2.5)
        assert eventually(may_reuse_pages(decode, request), within_s=20)
        decode.call("clear")
    assert eventually(lambda: not is_retransmitting(), within_s=60)
    assert decode.call("verify", [])
    assert hand_over([other], [decode], replace(cluster.request(), port=port)) == [True]


@over_a_link
@pytest.mark.slow
def test_a_live_prefill_stops_writing_to_a_decode_that_it_cannot_reach(cluster):
    variables = OVER_TCP | AS_IN_RECIPES | {RELEASE_TIMEOUT: "20"}
    prefill = cluster.prefill(variables=variables)
    decode = cluster.decode(plugin=True, variables=variables)
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    on_all([prefill, decode], "open", request := cluster.request(60, 1, 1))
    with outage():
        prefill.call("send", request)
        decode.call("abort", request.room)
        assert eventually(may_reuse_pages(decode, request), within_s=40)
        decode.call("clear")
    time.sleep(30)
    assert decode.call("verify", [])


@over_a_link
@pytest.mark.slow
def test_a_control_socket_that_was_opened_in_an_outage_works_after_it(cluster):
    prefill = cluster.prefill(variables=OVER_TCP | {RELEASE_TIMEOUT: "5"})
    decode = cluster.decode(plugin=True, variables=OVER_TCP)
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    on_all([prefill, decode], "open", request := cluster.request())
    with outage():
        prefill.call("fail_over_new_socket", request.room)
        time.sleep(22)  # keepalive takes 11 s to find the host silent
    assert eventually(has_failed(decode, request), within_s=30)
    decode.call("clear")
    (outcome,) = hand_over([prefill], [decode], cluster.request())
    # UCX may have closed its endpoint, as on stock. Decode must hear of that too.
    assert outcome is True or "NIXL_ERR_REMOTE_DISCONNECT" in outcome


def test_decode_is_killed_mid_write(cluster, pair):
    prefill, decode = pair
    other = cluster.decode(plugin=True)
    request = stalled_mid_write(cluster, prefill, decode)
    decode.stop()
    assert eventually(has_failed(prefill, request))
    prefill.call("resume_write")
    assert_still_serving(cluster, prefill, other)
    assert eventually(lambda: prefill.call("peers_kept") == (1, 1))


def test_a_stock_decode_that_was_given_up_is_served_when_it_returns(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    assert_still_serving(cluster, prefill, decode)
    prefill.call("take_decodes_for_lost")
    assert eventually(lambda: prefill.call("peers_kept") == (0, 0))
    assert_still_serving(cluster, prefill, decode)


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
    assert prefill.call("staging_is_free")


@pytest.mark.parametrize("plugin", [True, False], ids=["ours", "stock"])
def test_a_failed_write_fails_its_request_and_frees_its_pages_once_it_has_ended(cluster, plugin):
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
    assert eventually(may_reuse_pages(decode, request))


@over_a_link
def test_a_write_that_goes_on_after_its_failure_keeps_its_pages_but_no_staging(cluster):
    variables = OVER_TCP | {RELEASE_TIMEOUT: "1"}
    prefill = cluster.prefill(variables=variables)
    decode = cluster.decode(plugin=True, variables=variables)
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    on_all([prefill, decode], "open", request := cluster.request(60, 60, 1))
    if cluster.spec.backend == "nixl":  # Mooncake gives up by itself
        prefill.call("give_up_next_write")
    with slow_link():
        prefill.call("send", request)
        assert eventually(has_failed(decode, request), within_s=20)
        assert not eventually(may_reuse_pages(decode, request), within_s=12)
        assert decode.call("held_pages") == 60
        assert prefill.call("staging_is_free")
    assert eventually(may_reuse_pages(decode, request), within_s=90)
    assert decode.call("stays_clear", 2)
    assert (decode.call("held_pages"), prefill.call("staging_is_free")) == (0, True)


@over_a_link
@pytest.mark.parametrize("cluster", ["nixl"], indirect=True)
def test_an_abort_takes_the_staging_back_from_a_stalled_write(cluster):
    prefill = cluster.prefill(variables=OVER_TCP)
    decode = cluster.decode(plugin=True, variables=OVER_TCP)
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    on_all([prefill, decode], "open", request := cluster.request(60, 60, 1))
    with lost_payloads():
        prefill.call("send", request)
        assert eventually(is_retransmitting)
        assert not prefill.call("staging_is_free")
        decode.call("abort", request.room)
        assert eventually(lambda: prefill.call("staging_is_free"))
        assert not decode.call("may_reuse_pages", request.room)
    assert eventually(may_reuse_pages(decode, request), within_s=60)


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_a_submit_that_may_have_posted_a_part_keeps_the_pages_for_the_whole_hold(cluster):
    prefill = cluster.prefill(variables={RELEASE_TIMEOUT: "4"})
    decode = cluster.decode(plugin=True)
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    on_all([prefill, decode], "open", request := cluster.request(60, 1, 1, num_chunks=2))
    prefill.call("refuse_submits", True)
    prefill.call("send", request)
    assert eventually(has_failed(decode, request))
    assert not eventually(may_reuse_pages(decode, request), within_s=2.5)
    assert eventually(may_reuse_pages(decode, request))
    assert decode.call("stays_clear", 1)


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_a_submit_to_a_segment_that_does_not_open_holds_nothing(cluster, pair):
    on_all(pair, "open", request := cluster.request(8, 4, 2))
    pair[0].call("refuse_submits", False)
    pair[0].call("send", request)
    assert eventually(has_failed(pair[1], request))
    assert eventually(may_reuse_pages(pair[1], request))


@pytest.mark.parametrize("cluster", ["nixl"], indirect=True)
@pytest.mark.parametrize("error", ["nixlBackendError", "nixlRemoteDisconnectError"])
def test_a_write_of_which_nixl_says_no_more_is_held_for_a_bounded_time(cluster, error):
    """A closed endpoint says nothing of the others that NIXL's threads spread the batch over."""
    prefill = cluster.prefill(variables=AS_IN_RECIPES | {RELEASE_TIMEOUT: "4"})
    decode = cluster.decode(plugin=True)
    on_all([prefill, decode], "open", request := cluster.request(8, 4, 2))
    prefill.call("lose_sight_of_next_write", error)
    prefill.call("send", request)
    assert eventually(has_failed(decode, request))
    assert not eventually(may_reuse_pages(decode, request), within_s=2.5)
    assert eventually(may_reuse_pages(decode, request))


@pytest.mark.parametrize("cluster", ["nixl"], indirect=True)
def test_a_write_that_nixl_would_not_post_holds_nothing(cluster, pair):
    prefill, decode = pair
    on_all(pair, "open", request := cluster.request(8, 4, 2))
    prefill.call("forget_decode_before_next_post")
    prefill.call("send", request)
    assert eventually(has_failed(decode, request))
    assert eventually(may_reuse_pages(decode, request))
    assert eventually(lambda: prefill.call("staging_is_free"))
    assert_still_serving(cluster, prefill, decode)


def test_a_frozen_prefill_keeps_the_pages_past_every_timeout(cluster):
    timeouts = ("DEFERRED_DECODE_KV_RELEASE_TIMEOUT", "WAITING_TIMEOUT")
    variables = {f"SGLANG_DISAGGREGATION_{name}": "2" for name in timeouts}
    prefill, decode = cluster.prefill(), cluster.decode(plugin=True, variables=variables)
    prefill.call("staging_is_free")  # it has started
    request = stalled_mid_write(cluster, prefill, decode)
    prefill.send_signal(signal.SIGSTOP)
    decode.call("abort", request.room)
    assert not eventually(may_reuse_pages(decode, request), within_s=6)
    prefill.send_signal(signal.SIGCONT)
    prefill.call("resume_write")
    assert eventually(may_reuse_pages(decode, request))
    assert decode.call("stays_clear", 1)


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_a_stock_prefill_that_never_acknowledges_gets_sglangs_short_hold(cluster):
    variables = {RELEASE_TIMEOUT: "1"}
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


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_a_refused_prefill_costs_the_scheduler_no_further_http_call(cluster):
    cluster.prefill(variables={"SGLANG_DSV4_COMPRESS_STATE_DTYPE": "bf16"}).call("staging_is_free")
    decode = cluster.decode(plugin=True)
    first, *later = (decode.call("http_calls_to_refuse", cluster.request()) for _ in range(4))
    assert first[0] > 0
    assert later == [(0, first[1].replace("room=3", f"room={room}")) for room in (4, 5, 6)]


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_sglangs_limit_on_a_batchs_pages_holds(cluster):
    prefill = cluster.prefill(variables={"SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES": "20"})
    prefill.call("note_batches")
    assert hand_over([prefill], [cluster.decode()], cluster.request(100, 1, 1)) == [True]
    assert max(prefill.call("batches")) == 20 * Layout(SMALL).page_bytes


def test_a_dead_transfer_thread_is_fatal(cluster):
    prefill = cluster.prefill()
    prefill.begin("poison_the_worker")
    assert eventually(lambda: not prefill.is_running, within_s=60)
    assert "a PD transfer thread died" in prefill.log
