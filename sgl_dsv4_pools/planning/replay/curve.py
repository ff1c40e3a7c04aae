"""Hit rate against host memory, ours beside stock."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import HostPlan, HostRequest
from sgl_dsv4_pools.launchfiles.launch import DEFAULT_CHUNK_TOKENS
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn, interleave

KNEE_POINTS = 1.0  # of hit rate, below the best that any size gives
_MAX_SIZES = 12
_SIZES_GB = (0, *(1 << n for n in range(21)))
_UNCHUNKED_TOKENS = 1 << 30
_UNLIMITED = HostPlan(1 << 40, 1 << 40)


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
    capacity: Capacity, conversations: list[list[Turn]], concurrency: int, planned_gb: int
) -> Curve:
    launch = capacity.launch
    groups = launch.attn_dp * launch.replicas
    chunk = (launch["--chunked-prefill-size"] or DEFAULT_CHUNK_TOKENS) // launch.attn_dp
    turns = _routed(interleave(conversations, concurrency), groups)
    replays = [Replay(some, chunk if chunk > 0 else _UNCHUNKED_TOKENS) for some in turns]
    tokens = sum(replay.tokens for replay in replays)
    write_back = launch["--hicache-write-policy"] == "write_back"
    if not tokens:
        raise ConfigError("the trace's prompts are all empty")
    known: dict[tuple[HostPlan, bool], int] = {}

    def hits(size_gb: int | None, ours: bool) -> int:
        host = _UNLIMITED if size_gb is None else _host(capacity, size_gb, ours)
        if (host, ours) not in known:
            device = capacity.device if ours else capacity.stock_device
            known[host, ours] = sum(r.hit_tokens(device, host, write_back) for r in replays)
        return known[host, ours]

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
    requests = sum(map(len, turns))
    return Curve(
        requests, tokens, min(concurrency, len(conversations)), percent(best), *knees, samples
    )


def _host(capacity: Capacity, size_gb: int, ours: bool) -> HostPlan:
    if not ours:
        return capacity.stock_host(size_gb)
    try:
        return capacity.host(HostRequest(size_gb=size_gb)) if size_gb else HostPlan(0, 0)
    except ConfigError:  # too small to be of use
        return HostPlan(0, 0)


def _routed(turns: Sequence[Turn], groups: int) -> list[list[Turn]]:
    """To the data-parallel group that has most of a prompt, or else to the next in turn.

    This is a sticky router in front of prefill. `PrefixRouter` runs only on decode, and moves
    conversations off a busy rank, which would take about 4 points off the curve.
    """
    routed: defaultdict[int, list[Turn]] = defaultdict(list)
    homes: dict[Branch | None, int] = {}
    fresh = cycle(range(groups))
    for turn in turns:
        branch = turn.branch
        if branch not in homes:
            follows = branch and branch.parent in homes and 2 * branch.start > turn.pages
            homes[branch] = homes[branch.parent] if branch and follows else next(fresh)
        routed[homes[branch]].append(turn)
    return list(routed.values())
