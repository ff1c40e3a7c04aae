"""Traffic dealt to the DP ranks of a role's workers, each of which has a cache of its own."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from sgl_dsv4_pools.config.features import FEATURES, HOST_DIR, NEIGHBOURS, PREFILL_AFFINITY
from sgl_dsv4_pools.geometry.device_budget import DevicePlan
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.launchfiles.launch import DEFAULT_CHUNK_TOKENS
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.features import features_off, why_no_reuse
from sgl_dsv4_pools.planning.replay.dealing import at_random, by_prefill_router, to_home
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.planning.replay.traffic import Traffic

_UNCHUNKED_TOKENS = 1 << 30


class RankCache(NamedTuple):
    device: DevicePlan
    host: HostPlan
    chunk_tokens: int
    write_back: bool
    reuses: bool
    dp_ranks: int = 1  # of its worker
    by_prefix: bool = False  # its worker routes a request that names no rank
    neighbours: int = 0  # the other DP ranks of its worker whose caches it reads
    outlives: bool = False  # its host tier, over a restart

    def scaled(self, share: float) -> "RankCache":
        def part(count: int) -> int:
            return count and max(round(count * share), 1)

        counts = ("pages", "swa_pages", "reserved_swa_pages")
        host = self.host._replace(**{name: part(getattr(self.host, name)) for name in counts})
        return self._replace(device=DevicePlan(*map(part, self.device)), host=host)


def rank_caches(capacity: Capacity, workers: int, host: HostPlan, ours: bool) -> list[RankCache]:
    launch = capacity.launch
    chunk = (launch["--chunked-prefill-size"] or DEFAULT_CHUNK_TOKENS) // launch.attn_dp
    dp_ranks = launch.attn_dp * launch.replicas
    on = FEATURES.keys() - features_off(capacity) if ours else set()
    cache = RankCache(
        device=capacity.device if ours else capacity.stock_device,
        host=host,
        chunk_tokens=chunk if chunk > 0 else _UNCHUNKED_TOKENS,
        write_back=launch["--hicache-write-policy"] == "write_back",
        reuses=not why_no_reuse(launch),
        dp_ranks=dp_ranks,
        by_prefix=PREFILL_AFFINITY in on,
        neighbours=max(dp_ranks // launch["--nnodes"] - 1, 0) if NEIGHBOURS in on else 0,
        outlives=HOST_DIR in on,
    )
    return [cache] * (workers * dp_ranks)


def sampled(caches: Sequence[RankCache], share: float) -> list[RankCache]:
    """Fewer or smaller caches, that a `share` of the traffic fills as all of it would fill all."""
    count = max(round(len(caches) * share), 1)
    size = len(caches) * share / count
    return [caches[at * len(caches) // count].scaled(size) for at in range(count)]


class PrefillRanks:
    """The router is taken to keep a conversation on one worker, or with `is_named` on one rank."""

    def __init__(self, traffic: Traffic, is_named: bool = False) -> None:
        self.traffic, self.is_named = traffic, is_named
        self._replays: dict[tuple[object, ...], list[list[Replay]]] = {}

    def hit_tokens(self, caches: Sequence[RankCache]) -> int:
        ranks = self._reusing(caches)
        return sum(replay.hit_tokens(c.device, c.host, c.write_back) for c, replay in ranks)

    def restart_tokens(self, caches: Sequence[RankCache]) -> int:
        """Those that are computed again if all the ranks restart."""
        lost = 0.0
        for cache, replay in self._reusing(caches):
            kept_share = 0.0
            if cache.outlives:  # what the host tier holds alone, as it does under write-through
                hits = partial(replay.hit_tokens, cache.device, cache.host)
                kept_share = min(hits(False) / max(hits(cache.write_back), 1), 1)
            lost += replay.restart_tokens() * (1 - kept_share)
        return round(lost / self.traffic.share)

    def _reusing(self, caches: Sequence[RankCache]) -> list[tuple[RankCache, Replay]]:
        """A turn that stays on its rank gains little from a neighbour, so that is left out."""
        targets = sampled(self._targets(caches), self.traffic.share)
        key = tuple((t.chunk_tokens, t.dp_ranks, t.by_prefix) for t in targets)
        if key not in self._replays:
            dealt = to_home(self.traffic.turns, len(targets))
            self._replays[key] = list(map(_replays, targets, dealt))
        return [
            (target, replay)
            for target, replays in zip(targets, self._replays[key], strict=True)
            for replay in replays
            if target.reuses
        ]

    def _targets(self, caches: Sequence[RankCache]) -> list[RankCache]:
        """One for each place that the router chooses, with the `dp_ranks` behind that place."""
        targets, at = [], 0
        while at < len(caches):
            cache = caches[at]
            if self.is_named:
                cache = cache._replace(dp_ranks=1, by_prefix=False)
            targets.append(cache)
            at += cache.dp_ranks
        return targets


def _replays(target: RankCache, turns: Sequence[Turn]) -> list[Replay]:
    if target.dp_ranks == 1:
        dealt = [list(turns)]
    else:
        deal = by_prefill_router if target.by_prefix else at_random
        dealt = deal(turns, target.dp_ranks)
    return [Replay(some, target.chunk_tokens) for some in dealt]
