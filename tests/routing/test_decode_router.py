import random
from collections import Counter

from sgl_dsv4_pools.routing.decode_router import DecodeRouter


def prefixes(talk, steps, shared=2):
    return [("system" if step < shared else talk, step) for step in range(steps)]


def test_conversations_return_though_they_share_a_system_prompt():
    router, rng, last, moves, loads = DecodeRouter(), random.Random(0), {}, 0, Counter()
    for _ in range(4000):
        rank = router.pick(prefixes(talk := rng.randrange(64), 20), 40_000, range(8))
        moves += last.setdefault(talk, rank) != rank
        last[talk] = rank
        loads[rank] += 1
    assert moves < 200
    assert max(loads.values()) < 1.25 * 500


def test_one_hot_prompt_is_spread_and_a_rank_that_leaves_gets_none():
    router = DecodeRouter()
    loads = Counter(router.pick(prefixes("hot", 20), 40_000, range(4)) for _ in range(2000))
    assert max(loads.values()) < 1.25 * 500
    assert {router.pick(prefixes("hot", 20), 40_000, [0, 2]) for _ in range(200)} == {0, 2}
