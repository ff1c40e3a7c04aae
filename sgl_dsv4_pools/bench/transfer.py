"""The KV transfer through SGLang's real connectors: stock and ours in turn, every byte checked."""

import itertools
import random
import signal
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.bench.results import BenchReport, Case
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.rigs.page_maps import PageMap, PageMaps, in_runs, squeezed
from sgl_dsv4_pools.testing.rigs.process_object import DECODE, PREFILL, Peer, PeerSpec, Request

# For how long at a time another thread of prefill keeps the GIL.
_BUSY_S = {"busy": 200e-6, "busy-both": 200e-6, "busy-long": 5e-3}
_AGED = ("aged", "aged-both", *_BUSY_S)
CPU_CASES = ("aged", "aged-both", "scattered", "contiguous", "one-page")
# A busy thread needs a core to itself, and a million tokens take 12 GB.
CASES = (*CPU_CASES, *_BUSY_S, "100k", "1m")
REPLAY = "sgl_dsv4_pools.bench.allocation:AllocatorReplay"
_PAGES_128K, _PAGES_100K, _PAGES_1M = 512, 391, 3907
_CPU_AGED_REQUESTS = 6


class Trial(NamedTuple):
    stock: PageMap
    ours: PageMap


class Workload(NamedTuple):
    shape: ModelShape
    device: str
    maps: PageMaps
    cases: Sequence[str]
    staging_mb: int
    rdma_device: str | None = None
    mapped: bool = True
    custom_pool: bool = False


def measure_transfer(
    backends: Sequence[str], load: Workload, folder: Path, progress: Callable[[str], None]
) -> BenchReport:
    spec = PeerSpec(backends[0], load.device, load.shape, 0, 0, staging_mb=load.staging_mb)
    spec = replace(spec, mapped=load.mapped and load.device == "cuda", custom_pool=load.custom_pool)
    progress("Laying out the requests")
    allocated = cache(partial(_allocated, load.maps, spec, folder))
    trials = {name: _trials(name, load, allocated) for name in load.cases}
    spec = spec.over_rdma(load.rdma_device) if load.rdma_device else spec
    every = [page_map for case in trials.values() for trial in case for page_map in trial]
    device, cases = load.device, []
    for backend in backends:
        progress(f"Starting a stock prefill, ours, and their decodes on {backend}")
        with ExitStack() as cleanup:
            rig = _Rig(
                cleanup, replace(spec, backend=backend), every, folder, any(map(_is_both, trials))
            )
            device = rig.device
            for name, case_trials in trials.items():
                progress(f"  {backend}/{name}: {len(case_trials)} requests each way")
                cases.append(rig.measure(name, case_trials))
                if name == "contiguous":
                    cases.append(rig.beside_raw_write(cases[-1]))
    return BenchReport(device, cases)


def _is_both(name: str) -> bool:
    """Whether our prefill sends to our decode."""
    return name.endswith("-both")


def _trials(name: str, load: Workload, allocated: Callable[[], list[list[PageMap]]]) -> list[Trial]:
    on_gpu, rng = load.device == "cuda", random.Random(0)
    if name in _AGED:
        sides = allocated() if _is_both(name) else [load.maps.requests] * 2
        trials = list(map(Trial, *sides))
        if not on_gpu:
            trials = trials[:: ceil_div(len(trials), _CPU_AGED_REQUESTS)]
    else:
        pages, runs, repeats = {
            "scattered": (_PAGES_128K, _PAGES_128K, 9),
            "contiguous": (_PAGES_128K, 1, 21),
            "one-page": (1, 1, 61),
            "100k": (_PAGES_100K, _PAGES_100K // 4, 9),
            "1m": (_PAGES_1M, _PAGES_1M // 4, 3),
        }[name]
        target = list(range(1, pages + 1))
        repeats = repeats if on_gpu or pages == 1 else repeats // 3
        page_maps = [PageMap(in_runs(pages, runs, 2 * pages, rng), target) for _ in range(repeats)]
        trials = [Trial(page_map, page_map) for page_map in page_maps]
    if on_gpu:
        return trials
    # Two whole pools would take 16 GB of a laptop.
    return [Trial(*(PageMap(*map(squeezed, page_map)) for page_map in trial)) for trial in trials]


def _allocated(maps: PageMaps, spec: PeerSpec, folder: Path) -> list[list[PageMap]]:
    """The requests with decode's pages from its real allocator, without best fit and with it,
    in a pool that has served them ten times over."""
    sources = [request.source for request in maps.requests]
    sizes = [(len(source), 0) for source in sources] * 11
    with Peer("allocator", REPLAY, replace(spec, num_pages=maps.pool_pages + 2), folder) as replay:
        runs = [replay.call("run", sizes, best_fit)[0] for best_fit in (False, True)]
    return [list(map(PageMap, sources, targets[-len(sources) :])) for targets in runs]


class _Rig:
    def __init__(
        self,
        cleanup: ExitStack,
        spec: PeerSpec,
        page_maps: Sequence[PageMap],
        folder: Path,
        has_our_decode: bool,
    ) -> None:
        self._cleanup, self._spec, self._folder = cleanup, spec, folder
        self._has_our_decode = has_our_decode
        self._rooms = itertools.count(1)
        self._pool_pages = [1 + max(map(max, side)) for side in zip(*page_maps, strict=True)]
        self._restart()

    def _restart(self) -> None:
        self._cleanup.close()
        self._ports = {stock: free_port() for stock in (True, False)}

        def start(name: str, class_path: str, **changes: Any) -> Peer:
            spec = replace(self._spec, **changes)
            peer = Peer(f"{spec.backend}-{name}", class_path, spec, self._folder)
            return self._cleanup.enter_context(peer)

        source_pages, target_pages = self._pool_pages
        self.prefills = {
            stock: start(name, PREFILL, num_pages=source_pages, port=port, plugin=not stock)
            for (stock, port), name in zip(self._ports.items(), ("stock", "ours"), strict=True)
        }
        self.decode = start("decode", DECODE, num_pages=target_pages, plugin=False)
        if self._has_our_decode:
            self._our_decode = start("our-decode", DECODE, num_pages=target_pages)
        for prefill in self.prefills.values():  # both must be up before either is paused
            self.device = prefill.call("device_name")

    def _turn_to(self, stock: bool) -> Peer:
        """An idle NIXL process spins, and would take a core from the one being timed."""
        if self._spec.device == "cpu":
            self.prefills[not stock].send_signal(signal.SIGSTOP)
            self.prefills[stock].send_signal(signal.SIGCONT)
        return self.prefills[stock]

    def measure(self, name: str, trials: Sequence[Trial], stock_works: bool = True) -> Case:
        times_ms: dict[bool, list[float]] = {True: [], False: []}
        verified = True
        for stock, page_map in _in_turn([trials[0], *trials]):
            if stock and not stock_works:
                continue
            elapsed_ms, error, intact = self._transfer(name, page_map, stock)
            if error and not stock:
                raise RunFailed(f"{self._spec.backend}/{name} failed with the plugin: {error}")
            if error:  # the failed batch leaves the engine and decode's pages in doubt
                self._restart()
                return self.measure(name, trials, stock_works=False)
            times_ms[stock].append(elapsed_ms)
            verified &= intact
        # Aged requests differ in size, so their mean; the others repeat, so their median.
        average = statistics.fmean if name in _AGED else statistics.median
        baseline = average(times_ms[True][1:]) if stock_works else None  # the first warmed up
        ours = average(times_ms[False][1:])
        return Case(f"{self._spec.backend}/{name}", "ms", baseline, ours, verified)

    def beside_raw_write(self, contiguous: Case) -> Case:
        prefill = self._turn_to(stock=True)
        rates = [prefill.call("raw_write_gb_per_s", min(self._pool_pages)) for _ in range(9)]
        self.decode.call("clear")
        layout = Layout(self._spec.shape)
        swa_page_bytes = sum(e.page_bytes for e in layout.state_entries if e.component == "window")
        ours = (_PAGES_128K * layout.page_bytes + swa_page_bytes) / contiguous.ours / 1e6
        name = f"{self._spec.backend}/raw-write"
        return Case(name, "GB/s", statistics.median(rates), ours, contiguous.verified)

    def _transfer(
        self, name: str, page_map: PageMap, stock: bool
    ) -> tuple[float, str | None, bool]:
        request = Request(next(self._rooms), self._ports[stock], *page_map)
        prefill = self._turn_to(stock)
        decode = self._our_decode if _is_both(name) and not stock else self.decode
        prefill.begin("open", request)
        decode.call("open", request)
        prefill.result()
        if name in _BUSY_S:
            prefill.call("start_computing", _BUSY_S[name])
        decode.begin("wait", request.room)
        began = prefill.call("send", request)
        ended, error = decode.result()
        if name in _BUSY_S:
            prefill.call("stop_computing")
        prefill.call("wait", request.room)
        intact = not error and decode.call("verify", [request])
        return (ended - began) * 1e3, error, intact


def _in_turn(trials: Sequence[Trial]) -> Iterator[tuple[bool, PageMap]]:
    """Stock goes first in every other trial, so neither gains from the order."""
    for number, trial in enumerate(trials):
        turns = [(True, trial.stock), (False, trial.ours)]
        yield from reversed(turns) if number % 2 else turns
