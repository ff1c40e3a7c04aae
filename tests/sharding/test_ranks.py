"""Real processes over gloo. On a CPU, shared host memory stands in for CUDA IPC."""

from contextlib import contextmanager

import pytest
from support.connectors import DEVICE, WITH_TESTS

from sgl_dsv4_pools.bench.sharding import ShardSpec
from sgl_dsv4_pools.testing.rigs.process_object import Peer, on_all

pytestmark = pytest.mark.connectors
TRANSPORTS = ("distributed", "direct", "copy-engine")
IPC = TRANSPORTS[1:]


@contextmanager
def started(count, folder):
    specs = [ShardSpec(DEVICE, folder / "rendezvous", n, count, WITH_TESTS) for n in range(count)]
    peers = [Peer(f"shard{s.rank}", "support.shard_ranks:CheckedShard", s, folder) for s in specs]
    try:
        yield peers
    finally:
        for peer in peers:
            peer.stop()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with started(8, tmp_path_factory.mktemp("shards")) as peers:
        yield peers


def assert_selects_as_replicated(ranks, *args):
    (keys, wanted), *others = on_all(ranks, "select", *args)
    assert keys == wanted
    assert all(theirs == keys for theirs, _ in others)


@pytest.mark.parametrize(("world", "block"), [(2, 64), (4, 1), (8, 64), (8, 16)])
def test_a_ragged_verify_batch_by_both_routes(ranks, world, block):
    ranks, k = ranks[:world], 512 if DEVICE == "cuda" else 32
    firsts = [0, 62, 1021] if DEVICE == "cpu" else [0, 62, 510, 1021, 40_000]
    on_all(ranks, "start", world, block, len(firsts), (firsts[-1] + 3) // (64 * world) + 1)
    assert_selects_as_replicated(ranks, [n + row for n in firsts for row in range(4)], 4, k)
    for transport in TRANSPORTS:
        assert on_all(ranks, "fetch_selected", transport) == [(True, True)] * world
    own = 8 // world
    for layers, heads in (
        ((), [own] * 5),
        ([3], [own, own, own, 8, own]),
        ("all", [8, own, own, 8, own]),
    ):
        for results in on_all(ranks, "attention_errors", layers, "auto"):
            assert [count for count, _ in results] == heads
            assert all(error < 6e-3 for _, error in results)  # the kernels' output is bf16


def test_equal_scores_go_to_the_earlier_key_across_ranks(ranks):
    on_all(ranks[:4], "start", 4, 4, 1, 1)
    assert_selects_as_replicated(ranks[:4], [200], 1, 32, True)


@pytest.mark.parametrize("block", [64, 8])
def test_a_stride_scores_the_recent_pages_and_every_nth_before(ranks, block):
    on_all(ranks[:2], "start", 2, block, 2, 11)
    (keys, wanted), (theirs, _) = on_all(ranks[:2], "select_strided", [90, 91, 1279, 1280], 3, 200)
    assert keys == wanted == theirs


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("widths", [(584,), (1032, 8, 4), (3, 5)])
def test_each_rank_selects_its_own_records_from_up_to_three_planes(ranks, transport, widths):
    on_all(ranks[:4], "start", 4, 16, 1, 1)
    assert all(on_all(ranks[:4], "fetch_planes", transport, widths))


@pytest.mark.gpu
@pytest.mark.parametrize("transport", IPC)
@pytest.mark.parametrize("world", [2, 4])
def test_graph_replay_with_offsets_past_4_gib(ranks, world, transport):
    on_all(ranks[:world], "start", world, 64, 1, 1)
    first_page = (1 << 32) // (64 * 576) + 1
    assert all(on_all(ranks[:world], "fetch_planes", transport, (576, 8, 128), first_page, True))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_bad_selections_are_refused_and_the_exchange_goes_on(ranks, transport):
    on_all(ranks[:2], "start", 2, 64, 1, 1)
    causes = ("past the capacity of 100", "layer 1 is not", "outside", "outside", "closed")
    for messages in on_all(ranks[:2], "refusals", transport):
        assert all(cause in message for cause, message in zip(causes, messages, strict=True))


def test_bad_set_ups_are_refused_on_every_rank(ranks):
    on_all(ranks[:2], "start", 2, 64, 1, 1)
    causes = ("disagree on the capacity", "do not fit", "1 to 3", '"distributed"', "whole stripes")
    causes += ("disagree on rows, k", "q must be", "index_pages must be", "outside the pool")
    for messages in on_all(ranks[:2], "set_up_refusals"):
        assert all(cause in message for cause, message in zip(causes, messages, strict=True))


@pytest.mark.parametrize(
    "transport", ["distributed", *(pytest.param(name, marks=pytest.mark.gpu) for name in IPC)]
)
def test_a_peer_that_strays_stalls_or_dies_gives_an_error(tmp_path, transport):
    with started(2, tmp_path) as (first, second):

        def reopen():
            on_all([first, second], "renew_group", 2)
            on_all([first, second], "start", 2, 64, 1, 1)
            on_all([first, second], "open", transport, 1)

        reopen()
        first.begin("fetch_or_fail", 0)
        assert "layer" in second.call("fetch_or_fail", 3)
        assert first.result().startswith("PeerError")
        reopen()
        for _ in range(2):
            assert "within 1 s" in first.call("fetch_or_fail", 0)
        reopen()
        second.stop()
        assert first.call("fetch_or_fail", 0).startswith("PeerError")
        first.call("close")
