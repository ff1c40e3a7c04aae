"""Hit rate against host memory, ours beside stock."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import HostPlan, HostRequest
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.replay.ranks import PrefillRanks, RankCache, rank_caches

KNEE_POINTS = 1.0  # of hit rate, below the best that any size gives
_MAX_SIZES = 12
_SIZES_GB = (0, *(1 << n for n in range(21)))
_UNLIMITED = HostPlan(1 << 40, 1 << 40)

Workers = Sequence[tuple[Capacity, int]]  # each kind, with its number


class Sample(NamedTuple):
    host_gb: int  # a rank
    hit_percent: float
    recomputed_tokens: int
    stock_hit_percent: float
    stock_recomputed_tokens: int


class Curve(NamedTuple):
    requests: int
    prompt_tokens: int
    concurrency: int
    best_hit_percent: float
    knee_gb: int  # the least that comes within `KNEE_POINTS` of the best
    stock_knee_gb: int
    curve: list[Sample]


def hit_curve(
    workers: Workers, ranks: PrefillRanks, planned_gb: int, say: Callable[[str], None]
) -> Curve:
    traffic = ranks.traffic
    tokens = traffic.prompt_tokens

    @cache
    def hits(size_gb: int | None, ours: bool) -> int:
        size = (
            "an unlimited host tier" if size_gb is None else f"{size_gb:,} GB of host memory a rank"
        )
        say(f"Replaying {len(traffic.turns):,} requests with {size}")
        return ranks.hit_tokens(caches_with_host(workers, size_gb, ours))

    def knee(ours: bool) -> int:
        enough = min(best - tokens * KNEE_POINTS / 100, hits(None, ours))
        high = next((size for size in _SIZES_GB if hits(size, ours) >= enough), _SIZES_GB[-1])
        low = high // 2
        while high - low > max(high // 16, 1):
            middle = (low + high) // 2
            low, high = (low, middle) if hits(middle, ours) >= enough else (middle, high)
        return high

    def sample(size_gb: int) -> Sample:
        ours, stock = hits(size_gb, True), hits(size_gb, False)
        return Sample(size_gb, percent(ours), tokens - ours, percent(stock), tokens - stock)

    def percent(part: int) -> float:
        return round(100 * part / tokens, 2)

    best = max(hits(None, True), hits(None, False))
    knees = knee(True), knee(False)
    doublings = [1 << n for n in range(max(*knees, 4).bit_length() + 1)][-_MAX_SIZES:]
    samples = [sample(size) for size in sorted({0, *doublings, *knees, planned_gb})]
    return Curve(len(traffic.turns), tokens, traffic.concurrency, percent(best), *knees, samples)


def caches_with_host(workers: Workers, size_gb: int | None, ours: bool) -> list[RankCache]:
    """`size_gb` is None for a host tier that never fills."""
    caches = []
    for capacity, count in workers:
        host = _UNLIMITED if size_gb is None else _host(capacity, size_gb, ours)
        caches += rank_caches(capacity, count, host, ours)
    return caches


def _host(capacity: Capacity, size_gb: int, ours: bool) -> HostPlan:
    if not ours:
        return capacity.stock_host(size_gb)
    try:
        return capacity.host(HostRequest(size_gb=size_gb)) if size_gb else HostPlan(0, 0)
    except ConfigError:  # too small to be of use
        return HostPlan(0, 0)
