"""V4.1 with DSpark: the host tier beside stock SGLang's at its best `--swa-prefix-tails`.

That flag divides stock's GPU memory between KV pages and SWA pages, and with it its host memory.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.bench.host_replay import TRACE, Settings, hit_rates, replaying_spec
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import GB, HostPlan, HostRequest
from sgl_dsv4_pools.geometry.model import V41_FLASH
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.plan_settings import launch_of
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.host_spec import RANK, HostSpec
from sgl_dsv4_pools.testing.rigs.process_object import Peer, peers

_GPU_BYTES, _RUNNING_REQUESTS = 4 * GB, 8
_DEFAULT_TAILS = 4 * _RUNNING_REQUESTS
_STOCK_TAILS = (0, _DEFAULT_TAILS, 96, 192, 288)  # SWA pages then get from a tenth to nine tenths
_DSPARK = {"--speculative-algorithm": "DSPARK"}
_SIZES_GB = [4 * 2 ** (step / 8) for step in range(49)]  # up to 256
_AMPLE_GB = 1024
_NEAR_POINTS = 1.0


class _Side(NamedTuple):
    is_ours: bool
    tails: int
    capacity: Capacity

    def plan(self, size_gb: float) -> HostPlan:
        if self.is_ours:
            return self.capacity.host(HostRequest(size_gb=size_gb))
        return self.capacity.stock_host(size_gb)


def measure_swa_pages(folder: Path) -> Case:
    """That a real tier of 1 GB has room for, whole and trimmed."""
    flags = tuple(word for pair in _DSPARK.items() for word in pair)
    spec = HostSpec(V41_FLASH, 32, 4, folder / "swa-pages", flags=flags)
    with peers(RANK, [spec], folder) as (rank,):
        whole, trimmed = (
            rank.call("swa_page_room", HostRequest(size_gb=1), trims) for trims in (False, True)
        )
    return Case("swa-pages-per-gb", "pages", whole, trimmed, None)


def measure_tails(
    traffic: Mapping[str, Sequence[Turn]],
    budgets_gb: Sequence[float],
    settings: Settings,
    folder: Path,
    say: Callable[[str], None],
) -> list[Case]:
    longest = max(turn.pages for turns in traffic.values() for turn in turns)
    sides = [_side(True, _DEFAULT_TAILS, settings)]
    sides += [_side(False, tails, settings) for tails in _STOCK_TAILS]
    sides = [side for side in sides if side.capacity.stock_device.pages > longest]
    if not sides or not sides[0].is_ours:
        raise ConfigError(
            f"a prompt of {longest:,} pages does not fit. Give a trace of shorter ones."
        )
    specs = [
        replaying_spec(folder / f"tails-{at}", *side.capacity.stock_device, settings.flags)
        for at, side in enumerate(sides)
    ]
    cases = []
    with peers(RANK, specs, folder) as ranks:
        for name, turns in traffic.items():
            for size_gb in budgets_gb:
                say(f"Replaying {len(turns):,} requests at {size_gb:g} GB: {name}")
                plans = [(side.is_ours, side.plan(size_gb)) for side in sides]
                rates = hit_rates(name, turns, ranks, plans, settings.chunk_tokens)
                for part, (ours, *stocks) in rates.items():
                    best = max(stocks)
                    say(f"  stock is best with {sides[1 + stocks.index(best)].tails} tails")
                    cases.append(Case(f"tails/{size_gb:g}gb{part}", "%", best, ours, None))
        if TRACE in traffic:
            say("Looking for the sizes at which the trace comes within a point of its best")
            cases += _near_best(traffic[TRACE], sides, ranks, settings)
    return cases


def _side(is_ours: bool, tails: int, settings: Settings) -> _Side:
    typed = {
        "--max-running-requests": str(_RUNNING_REQUESTS),
        "--chunked-prefill-size": str(settings.chunk_tokens),
        "--swa-prefix-tails": str(tails),
    }
    capacity = Capacity(launch_of(typed | _DSPARK), V41_FLASH, budget_bytes=_GPU_BYTES)
    return _Side(is_ours, tails, capacity)


def _near_best(
    turns: Sequence[Turn], sides: Sequence[_Side], ranks: Sequence[Peer], settings: Settings
) -> list[Case]:
    def hit_rate(at: int, size_gb: float) -> float:
        plan = sides[at].is_ours, sides[at].plan(size_gb)
        return hit_rates(TRACE, turns, [ranks[at]], [plan], settings.chunk_tokens)[""][0]

    def least_gb(at: int) -> float | None:
        step = bisect_left(_SIZES_GB, wanted, key=lambda size_gb: hit_rate(at, size_gb))
        return _SIZES_GB[step] if step < len(_SIZES_GB) else None

    wanted = hit_rate(0, _AMPLE_GB) - _NEAR_POINTS
    with ThreadPoolExecutor(len(sides)) as threads:
        ours, *stocks = threads.map(least_gb, range(len(sides)))
    if ours is None:
        raise ConfigError(f"this trace needs over {_SIZES_GB[-1]:g} GB. Lower --concurrency.")
    at_default = stocks[[side.tails for side in sides[1:]].index(_DEFAULT_TAILS)]
    return [
        Case("tails/near-best", "GB", min(filter(None, stocks), default=None), ours, None),
        Case("tails/near-best/default-tails", "GB", at_default, ours, None),
    ]
