"""What a decode that keeps prefixes is sent, beside one that does not."""

from collections.abc import Sequence
from typing import NamedTuple

from sgl_dsv4_pools.config.features import AFFINITY
from sgl_dsv4_pools.planning.replay.curve import Workers, caches_with_host
from sgl_dsv4_pools.planning.replay.dealing import by_decode_router, in_turn, over_mean
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.ranks import sampled
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.planning.replay.traffic import Traffic


class Saving(NamedTuple):
    whole_bytes: int
    sent_bytes: int
    saved_percent: float
    busiest_rank: float  # its prompt tokens, over the mean


def busiest(dealt: Sequence[Sequence[Turn]]) -> float:
    return over_mean([sum(turn.prompt_tokens for turn in turns) for turns in dealt])


def decode_saving(workers: Workers, traffic: Traffic) -> Saving:
    """With several workers, the router is taken to keep a conversation on one of them."""
    capacity, turns = workers[0][0], traffic.turns
    caches = sampled(caches_with_host(workers, 0, ours=True), traffic.share)
    if AFFINITY in capacity.launch.plugin.disabled:
        dealt = in_turn(turns, len(caches))
    else:
        dealt = by_decode_router(turns, len(caches))
    whole = sum(capacity.layout.transfer_bytes(turn.prompt_tokens) for turn in turns)
    ranks = zip(dealt, caches, strict=True)
    pages = sum(Replay(some, 1).unsent_pages(c.device.pages) for some, c in ranks if c.reuses)
    unsent = pages * capacity.layout.page_bytes
    return Saving(whole, whole - unsent, round(100 * unsent / whole, 2), busiest(dealt))
