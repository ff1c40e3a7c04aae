"""The ways in which turns are dealt to DP ranks. Each gives every rank's turns, in order."""

import random
from collections.abc import Callable, Sequence
from itertools import cycle

from sgl_dsv4_pools.planning.replay.traces import Branch, Turn
from sgl_dsv4_pools.routing.decode_router import DecodeRouter
from sgl_dsv4_pools.routing.load import Backlog
from sgl_dsv4_pools.routing.prefill_router import PrefillRouter
from sgl_dsv4_pools.routing.prefixes import STEP_PAGES, Prefixes

Dealt = list[list[Turn]]


def in_turn(turns: Sequence[Turn], num_ranks: int) -> Dealt:
    return [list(turns[at::num_ranks]) for at in range(num_ranks)]


def at_random(turns: Sequence[Turn], num_ranks: int) -> Dealt:
    """As `follow_bootstrap_room` does. SGLang's other methods are as blind to prefixes."""
    rng = random.Random(0)
    return _dealt(turns, num_ranks, lambda _: rng.randrange(num_ranks))


def to_home(turns: Sequence[Turn], num_ranks: int) -> Dealt:
    """As a sticky router does: to where most of a prompt is, or else to the next in turn."""
    homes: dict[Branch | None, int] = {}
    fresh = cycle(range(num_ranks))

    def home(turn: Turn) -> int:
        branch = turn.branch
        if branch not in homes:
            follows = branch and branch.parent in homes and 2 * branch.start > turn.pages
            homes[branch] = homes[branch.parent] if branch and follows else next(fresh)
        return homes[branch]

    return _dealt(turns, num_ranks, home)


def by_decode_router(turns: Sequence[Turn], num_ranks: int) -> Dealt:
    if num_ranks == 1:
        return [list(turns)]
    router, ranks = DecodeRouter(), range(num_ranks)
    return _dealt(turns, num_ranks, lambda t: router.pick(prefixes_of(t), t.prompt_tokens, ranks))


def by_prefill_router(turns: Sequence[Turn], num_ranks: int, are_neighbours: bool = False) -> Dealt:
    """Each turn has ended when the next one comes, so no rank has a backlog."""
    router, proposals = PrefillRouter(reads_neighbours=are_neighbours), cycle(range(num_ranks))
    idle = dict.fromkeys(range(num_ranks), Backlog())

    def pick(turn: Turn) -> int:
        return router.pick(prefixes_of(turn), turn.prompt_tokens, idle, next(proposals)).rank

    return _dealt(turns, num_ranks, pick)


def over_mean(loads: Sequence[int]) -> float:
    """The busiest rank's load."""
    return round(max(loads) * len(loads) / sum(loads), 3)


def prefixes_of(turn: Turn) -> Prefixes:
    return [
        (branch, step)
        for branch, stop in turn.path()
        for step in range(branch.start // STEP_PAGES, stop // STEP_PAGES)
    ]


def _dealt(turns: Sequence[Turn], num_ranks: int, rank_of: Callable[[Turn], int]) -> Dealt:
    dealt: Dealt = [[] for _ in range(num_ranks)]
    for turn in turns:
        dealt[rank_of(turn)].append(turn)
    return dealt
