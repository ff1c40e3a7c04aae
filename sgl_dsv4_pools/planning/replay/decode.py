"""What a decode that keeps prefixes is sent, beside one that does not."""

from collections.abc import Sequence
from typing import NamedTuple

from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.traces import Turn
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


def decode_saving(capacity: Capacity, turns: Sequence[Turn]) -> Saving:
    dealt = by_prefix(turns, capacity.launch.attn_dp * capacity.launch.replicas)
    whole = sum(capacity.layout.transfer_bytes(turn.prompt_tokens) for turn in turns)
    pages = sum(Replay(some, 1).unsent_pages(capacity.device.pages) for some in dealt)
    unsent = pages * capacity.layout.page_bytes
    return Saving(whole, whole - unsent, round(100 * unsent / whole, 2), busiest(dealt))
