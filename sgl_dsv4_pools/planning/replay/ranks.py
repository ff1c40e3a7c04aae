"""Traffic dealt to the DP ranks of a role's workers, each of which has a cache of its own."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from sgl_dsv4_pools.geometry.device_budget import DevicePlan
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.launchfiles.launch import DEFAULT_CHUNK_TOKENS, Launch
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.plan_settings import FORCE_MISS
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn
from sgl_dsv4_pools.planning.replay.traffic import Traffic

_UNCHUNKED_TOKENS = 1 << 30


class RankCache(NamedTuple):
    device: DevicePlan
    host: HostPlan
    chunk_tokens: int
    write_back: bool
    reuses: bool

    def scaled(self, share: float) -> "RankCache":
        def part(count: int) -> int:
            return count and max(round(count * share), 1)

        counts = ("pages", "swa_pages", "reserved_swa_pages")
        host = self.host._replace(**{name: part(getattr(self.host, name)) for name in counts})
        return self._replace(device=DevicePlan(*map(part, self.device)), host=host)


def why_no_reuse(launch: Launch) -> str | None:
    # Decode's own flag for its cache overrides the second.
    settings = (FORCE_MISS,) if launch.role == "decode" else (FORCE_MISS, "--disable-radix-cache")
    return next(filter(launch.lookup, settings), None)


def rank_caches(capacity: Capacity, workers: int, host: HostPlan, ours: bool) -> list[RankCache]:
    launch = capacity.launch
    chunk = (launch["--chunked-prefill-size"] or DEFAULT_CHUNK_TOKENS) // launch.attn_dp
    cache = RankCache(
        device=capacity.device if ours else capacity.stock_device,
        host=host,
        chunk_tokens=chunk if chunk > 0 else _UNCHUNKED_TOKENS,
        write_back=launch["--hicache-write-policy"] == "write_back",
        reuses=not why_no_reuse(launch),
    )
    return [cache] * (workers * launch.attn_dp * launch.replicas)


def sampled(caches: Sequence[RankCache], share: float) -> list[RankCache]:
    """Fewer or smaller caches, that a `share` of the traffic fills as all of it would fill all."""
    count = max(round(len(caches) * share), 1)
    size = len(caches) * share / count
    return [caches[at * len(caches) // count].scaled(size) for at in range(count)]


class PrefillRanks:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self._replays: dict[tuple[int, ...], list[Replay]] = {}

    def hit_tokens(self, caches: Sequence[RankCache]) -> int:
        ranks = self._reusing(sampled(caches, self.traffic.share))
        return sum(replay.hit_tokens(c.device, c.host, c.write_back) for c, replay in ranks)

    def restart_tokens(self, caches: Sequence[RankCache]) -> int:
        """Those that are computed again if all the ranks lose their caches."""
        ranks = self._reusing(sampled(caches, self.traffic.share))
        return round(sum(replay.restart_tokens() for _, replay in ranks) / self.traffic.share)

    def _reusing(self, caches: Sequence[RankCache]) -> list[tuple[RankCache, Replay]]:
        chunks = tuple(cache.chunk_tokens for cache in caches)
        if chunks not in self._replays:
            dealt = _routed(self.traffic.turns, len(chunks))
            self._replays[chunks] = list(map(Replay, dealt, chunks))
        ranks = zip(caches, self._replays[chunks], strict=True)
        return [(cache, replay) for cache, replay in ranks if cache.reuses]


def _routed(turns: Sequence[Turn], num_ranks: int) -> list[list[Turn]]:
    """To the rank that has most of a prompt, or else to the next in turn.

    This is a sticky router in front of prefill. `PrefixRouter` runs only on decode, and moves
    conversations off a busy rank, which would take about 4 points off the curve.
    """
    routed: list[list[Turn]] = [[] for _ in range(num_ranks)]
    homes: dict[Branch | None, int] = {}
    fresh = cycle(range(num_ranks))
    for turn in turns:
        branch = turn.branch
        if branch not in homes:
            follows = branch and branch.parent in homes and 2 * branch.start > turn.pages
            homes[branch] = homes[branch.parent] if branch and follows else next(fresh)
        routed[homes[branch]].append(turn)
    return routed
