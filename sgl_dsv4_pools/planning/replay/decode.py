"""What a decode that keeps prefixes is sent, beside one that does not."""

from collections.abc import Sequence
from typing import NamedTuple

from sgl_dsv4_pools.config.features import AFFINITY
from sgl_dsv4_pools.planning.replay.curve import Workers, caches_with_host
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.ranks import sampled
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.planning.replay.traffic import Traffic
from sgl_dsv4_pools.routing.prefix_router import STEP_PAGES, PrefixRouter


class Saving(NamedTuple):
    whole_bytes: int
    sent_bytes: int
    saved_percent: float
    busiest_rank: float  # its prompt tokens, over the mean


def by_prefix(turns: Sequence[Turn], num_ranks: int) -> list[list[Turn]]:
    """Each DP rank's turns, as decode's controller deals them."""
    if num_ranks == 1:
        return [list(turns)]
    router, ranks = PrefixRouter(), range(num_ranks)
    dealt: list[list[Turn]] = [[] for _ in ranks]
    for turn in turns:
        prefixes = [
            (branch, step)
            for branch, stop in turn.path()
            for step in range(branch.start // STEP_PAGES, stop // STEP_PAGES)
        ]
        dealt[router.pick(prefixes, turn.prompt_tokens, ranks)].append(turn)
    return dealt


def busiest(dealt: Sequence[Sequence[Turn]]) -> float:
    tokens = [sum(turn.prompt_tokens for turn in turns) for turns in dealt]
    return round(max(tokens) * len(tokens) / sum(tokens), 3)


def decode_saving(workers: Workers, traffic: Traffic) -> Saving:
    """With several workers, the router is taken to keep a conversation on one of them."""
    capacity, turns = workers[0][0], traffic.turns
    caches = sampled(caches_with_host(workers, 0, ours=True), traffic.share)
    if AFFINITY in capacity.launch.plugin.disabled:
        dealt = [turns[at :: len(caches)] for at in range(len(caches))]
    else:
        dealt = by_prefix(turns, len(caches))
    whole = sum(capacity.layout.transfer_bytes(turn.prompt_tokens) for turn in turns)
    ranks = zip(dealt, caches, strict=True)
    pages = sum(Replay(some, 1).unsent_pages(c.device.pages) for some, c in ranks if c.reuses)
    unsent = pages * capacity.layout.page_bytes
    return Saving(whole, whole - unsent, round(100 * unsent / whole, 2), busiest(dealt))
