import random
from array import array
from collections import Counter

import pytest
from support.queueing import METHODS, STEP_S, TRAFFICS, backed_up_rank, request, serve

from sgl_dsv4_pools.planning.replay import made_up
from sgl_dsv4_pools.planning.replay.dealing import by_prefill_router, over_mean
from sgl_dsv4_pools.routing.load import Backlog
from sgl_dsv4_pools.routing.prefill_router import PrefillRouter
from sgl_dsv4_pools.routing.prefixes import prefix_hashes

IDLE = dict.fromkeys(range(4), Backlog())
DECODE_S = 10


def pick(router, *parts, proposed=0, **backlogs):
    prompt = request(0, *parts)
    loads = IDLE | {int(name[-1]): backlog for name, backlog in backlogs.items()}
    return router.pick(prompt.prefixes, prompt.tokens, loads, proposed)


@pytest.mark.parametrize("decodes", [False, True], ids=["prefill", "single"])
@pytest.mark.parametrize("traffic", TRAFFICS)
def test_clients_wait_no_longer_than_under_sglangs_method(traffic, decodes):
    requests, decode_s = traffic(random.Random(1)), DECODE_S * decodes
    for method in METHODS:
        stock = serve(requests, method, None, decode_s)
        ours = serve(requests, method, PrefillRouter(decodes), decode_s)
        assert ours.mean_wait_s <= 1.05 * stock.mean_wait_s, method
        assert ours.longest_wait_s <= 1.1 * stock.longest_wait_s + STEP_S, method
        assert ours.computed_tokens <= 1.01 * stock.computed_tokens, method


@pytest.mark.parametrize("traffic", TRAFFICS)
def test_and_without_snapshots_as_across_nodes(traffic):
    requests = traffic(random.Random(1))
    ours = serve(requests, "round_robin", PrefillRouter(), has_snapshots=False)
    assert ours.mean_wait_s <= 1.08 * serve(requests, "round_robin").mean_wait_s


def test_ranks_that_read_each_others_caches_wait_less_still():
    requests = backed_up_rank(random.Random(1))
    apart, unaware, aware = (
        serve(requests, "round_robin", PrefillRouter(reads_neighbours=knows), shares=shares)
        for shares, knows in ((False, False), (True, False), (True, True))
    )
    assert aware.mean_wait_s < min(apart.mean_wait_s, unaware.mean_wait_s)


@pytest.mark.parametrize(
    ("reads_neighbours", "waiting", "stays"),
    [(False, 50_000, True), (False, 200_000, False), (True, 5000, False)],
)
def test_a_turn_moves_once_that_costs_less_than_waiting(reads_neighbours, waiting, stays):
    router = PrefillRouter(reads_neighbours=reads_neighbours)
    for rank in IDLE:
        assert pick(router, (rank, 131_072), proposed=rank).rank == rank
    busy = dict.fromkeys(("rank0", "rank1", "rank3"), Backlog(0, 1))
    assert pick(router, ("other", waiting + 2048), proposed=2, **busy).rank == 2
    chosen = pick(router, (2, 131_072), ("more", 500), rank2=Backlog(waiting))
    assert (chosen.rank == 2) == stays
    assert (chosen.uncached_tokens < 2000) == (stays or reads_neighbours)


def test_a_neighbour_cannot_read_what_is_yet_to_be_computed():
    router = PrefillRouter(reads_neighbours=True)
    pick(router, ("talk", 131_072))
    assert pick(router, ("talk", 131_072), ("more", 500), rank0=Backlog(50_000)) == (0, 500)


def test_a_prompt_without_a_match_goes_to_no_rank_that_is_busier_than_sglangs_choice():
    router, busy = PrefillRouter(), Backlog(0, 1, 10)
    others = {f"rank{rank}": busy for rank in (0, 1, 2)}
    assert {pick(router, (n, 8000), proposed=3, **others).rank for n in range(20)} == {3}
    assert {pick(router, (n, 2000), proposed=3).rank for n in range(20)} == {3}
    assert pick(router, ("long", 8000), proposed=3).rank != 3


def test_a_single_server_spreads_requests_that_compute_little_but_decode():
    for decodes, rank in ((False, 0), (True, 1)):
        router = PrefillRouter(decodes)
        pick(router, ("document", 131_072))
        assert pick(router, ("document", 131_072), ("?", 9), rank0=Backlog(0, 8)).rank == rank


def test_a_rank_that_has_left_gets_none():
    router, prompt = PrefillRouter(), request(0, ("talk", 9000))
    pick(router, ("talk", 9000))
    assert router.pick(prompt.prefixes, 9000, {1: Backlog()}, 1) == (1, 9000)


def test_conversations_stay_on_their_ranks_and_the_ranks_stay_even():
    dealt = by_prefill_router(made_up.agentic(32), 8)
    longest = [{turn.branch: turn.prompt_tokens for turn in turns} for turns in dealt]
    homes = Counter(branch for rank in longest for branch in rank)
    assert homes.total() < 1.1 * len(homes)
    assert over_mean([sum(rank.values()) for rank in longest]) < 1.25


def test_prefixes_differ_where_sglangs_cache_keys_do():
    tokens, plain = list(range(5000)), (None, None, None)
    hashes = prefix_hashes(tokens, plain)
    assert len(hashes) == 2
    assert prefix_hashes(array("q", tokens[:4096]), ("", None, None)) == hashes
    assert prefix_hashes([*tokens[:3000], *tokens], plain)[0] == hashes[0]
    for namespace in (("salt\ud800", None, None), (None, "key", None), (None, None, "adapter")):
        assert set(prefix_hashes(tokens, namespace)).isdisjoint(hashes)
