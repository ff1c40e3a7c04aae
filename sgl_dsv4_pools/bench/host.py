"""The host tier beside stock SGLang's: capacity, hit rate and copies."""

import itertools
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.bench.host_replay import (
    DEFAULTS,
    RECIPES,
    TRACE,
    both_plans,
    hit_rates,
    replaying_spec,
)
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.host_budget import GB, HostRank, HostRequest, plan_host
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.host_spec import RANK, HostSpec
from sgl_dsv4_pools.testing.rigs.process_object import on_all, peers

GROUPS = ("tokens-per-gb", "hit-rate", "copies", "exchange")
BUDGETS_GB = (8, 16, 32)
CONCURRENCY = 32
_COPIES = "sgl_dsv4_pools.bench.host_copies:CopyBench"
_SPLITS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.6)
_TP = 8
_SHARERS, _SHARE_GB = 4, 16
_REPLAY_PAGES, _REPLAY_SWA_PAGES = 4096, 409
_PROMPT_PAGES = 512  # 128k tokens
_RECIPE_SWA_PAGES = 81  # at their SWA ratio of 0.02
_STORE = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
_STORING = (
    *("--hicache-storage-backend", "fast_file"),
    *("--hicache-storage-prefetch-policy", "wait_complete"),
)
_PRODUCTION = (
    *("--hicache-ratio", "1", "--hicache-write-policy", "write_back"),
    *("--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct"),
    *("--speculative-algorithm", "EAGLE", "--speculative-num-steps", "3"),
    *("--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"),
)


@dataclass(frozen=True)
class HostBench:
    shape: ModelShape
    folder: Path
    progress: Callable[[str], None]
    swa_fraction: float | None = None

    def tokens_per_gb(self) -> list[Case]:
        """Eight real ranks, with the memory that they gain measured by the kernel."""
        # TP ranks hold the same tokens, and DP ranks each their own.
        tp, dp, (stock, _) = self._capacities("capacity", [], (True, True), (True, False))
        store = ["--hicache-storage-backend", "file", "--file-storage-path", str(self.folder)]
        stored, (stock_stored, _) = self._capacities("storage", store, (True, True))
        return [
            Case("tokens-per-gb/tp8", "tokens/GB", stock, *tp),
            Case("tokens-per-gb/dp", "tokens/GB", stock * _TP, dp[0] * _TP, dp[1]),
            Case("tokens-per-gb/tp8-storage", "tokens/GB", stock_stored, *stored),
        ]

    def _capacities(
        self, name: str, flags: Sequence[str], *ours: tuple[bool, bool]
    ) -> list[tuple[float, bool]]:
        """Each of `ours`, and then stock's."""
        spec = self._spec(name, self.shape, 160, 16, flags=("--hicache-ratio", "3", *flags))
        specs = [replace(spec, rank=rank, world_size=_TP) for rank in range(_TP)]
        request = HostRequest(size_gb=1, swa_fraction=self.swa_fraction)
        self.progress(f"Allocating host tiers on {_TP} ranks")
        with peers(RANK, specs, self.folder) as ranks:

            def node(ours: bool, shared: bool) -> tuple[float, bool]:
                """One rank's tokens a GB of the node, and whether the budget held."""
                on_all(ranks, "stop")
                before = sum(on_all(ranks, "memory_bytes"))
                for index, rank in enumerate(ranks):
                    rank.begin("start", ours, request if ours else None, 0 if shared else index)
                (plan,) = {rank.result() for rank in ranks}
                used = sum(on_all(ranks, "touched_memory_bytes")) - before
                return plan.tokens / (used / GB), abs(used / (_TP * GB) - 1) < 0.01

            node(True, True)  # the first cache brings imports with it
            return [node(*how) for how in (*ours, (False, False))]

    def hit_rate(
        self, traffic: Mapping[str, Sequence[Turn]], budgets_gb: Sequence[float], splits: bool
    ) -> list[Case]:
        """Written through, in as many bytes as stock SGLang."""
        sizes, specs = self._replaying(_REPLAY_SWA_PAGES, ("stock", "tp", "dp"))
        cases = []
        with peers(RANK, specs, self.folder) as ranks:
            for (name, turns), budget in itertools.product(traffic.items(), budgets_gb):
                self.progress(f"Replaying {len(turns):,} requests at {budget:g} GB a rank: {name}")
                request = HostRequest(size_gb=budget, swa_fraction=self.swa_fraction)
                plans = both_plans(request, sizes)[:1]
                plans += [(True, plan_host(request, [replace(sizes, sharers=n)])) for n in (_TP, 1)]
                for share in _SPLITS if splits else ():
                    split = replace(request, swa_fraction=share, stock_pools=True)
                    plans.append((True, plan_host(split, [sizes])))
                rates = hit_rates(name, turns, ranks, plans, DEFAULTS.chunk_tokens)
                for part, (stock, tp, dp, *fixed) in rates.items():
                    ending = f"{budget:g}gb{part}"
                    cases.append(Case(f"hit-rate/tp8/{ending}", "%", stock, tp, None))
                    cases.append(Case(f"hit-rate/dp/{ending}", "%", stock, dp, None))
                    if fixed:
                        best = max(fixed)
                        cases.append(Case(f"hit-rate/best-split/{ending}", "%", best, dp, None))
        return sorted(cases, key=lambda case: case.name.split("/")[1], reverse=True)

    def recipe_hit_rate(self, traffic: Mapping[str, Sequence[Turn]]) -> list[Case]:
        """One DP rank of the public agentic recipes' prefill, at their `--hicache-ratio`."""
        names = ("recipe-stock", "recipe-ours")
        sizes, specs = self._replaying(_RECIPE_SWA_PAGES, names, RECIPES.flags)
        plans, cases = both_plans(HostRequest(ratio=1, swa_fraction=self.swa_fraction), sizes), []
        with peers(RANK, specs, self.folder) as ranks:
            for name, turns in traffic.items():
                self.progress(f"Replaying {len(turns):,} requests as the recipes would: {name}")
                rates = hit_rates(name, turns, ranks, plans, RECIPES.chunk_tokens)
                for part, (stock, ours) in rates.items():
                    cases.append(Case(f"hit-rate/recipe{part}", "%", stock, ours, None))
        return cases

    def storage(self, traffic: Mapping[str, Sequence[Turn]], recipe: bool) -> list[Case]:
        """The bytes written to files, and the hits of all tiers, behind a small host tier."""
        flags, chunk_tokens = RECIPES if recipe else DEFAULTS
        swa_pages = _RECIPE_SWA_PAGES if recipe else _REPLAY_SWA_PAGES
        sizes, specs = self._replaying(swa_pages, ("store-stock", "store-ours"), flags + _STORING)
        # Written through, a tier no larger than the GPU's cache would have no room to prefetch.
        request = HostRequest(ratio=1 if recipe else 2, swa_fraction=self.swa_fraction)
        sizes = sizes.untrimmed
        plans, cases = both_plans(request, sizes), []
        stores = [self.folder / side for side in ("stock-files", "our-files")]
        specs = [
            replace(spec, uses_storage=True, hashes_pairs=recipe, variables={_STORE: str(store)})
            for spec, store in zip(specs, stores, strict=True)
        ]
        with peers(RANK, specs, self.folder) as ranks:
            for name, turns in traffic.items():
                self.progress(f"Replaying {len(turns):,} requests over a store: {name}")
                rates = hit_rates(name, turns, ranks, plans, chunk_tokens)
                stock, ours = (_stored_bytes(store, sizes) / GB for store in stores)
                ending = "" if name == TRACE else f"/{name}"
                cases.append(Case(f"storage/written{ending}", "GB", stock, ours, None))
                for part, (stock, ours) in rates.items():
                    cases.append(Case(f"storage/hit-rate{part}", "%", stock, ours, None))
                for store in stores:
                    shutil.rmtree(store)
        return cases

    def _replaying(
        self, swa_pages: int, names: Sequence[str], flags: Sequence[str] = ()
    ) -> tuple[HostRank, list[HostSpec]]:
        sizes = HostRank.of(
            Layout(self.shape), device_pages=_REPLAY_PAGES, device_swa_pages=swa_pages
        )
        files = (self.folder / name for name in names)
        return sizes, [replaying_spec(file, _REPLAY_PAGES, swa_pages, flags) for file in files]

    def copies(self) -> tuple[str, list[Case]]:
        pages = 2 * _PROMPT_PAGES + 2
        default = self._spec("default", self.shape, pages, 102, flags=("--hicache-ratio", "1"))
        production = self._spec("production", PRESETS["pro"], pages, 20, flags=_PRODUCTION)
        request = HostRequest(ratio=1, swa_fraction=self.swa_fraction)
        specs = [replace(spec, device="cuda") for spec in (default, production)]
        with peers(_COPIES, specs, self.folder) as ranks:
            self.progress("Building both sides' kernels")
            for ours in (True, False):
                on_all(ranks, "start", ours, request if ours else None)
            runs = []
            for peer, ours in itertools.product(ranks, (False, True)):
                self.progress(f"Copying 128k tokens: {peer.name}, {'ours' if ours else 'stock'}")
                started = peer.call("measured_start", ours, request if ours else None)
                runs.append(started | peer.call("copies", _PROMPT_PAGES))
            link = ranks[0].call("memcpy", runs[1]["bytes"])
            return ranks[0].call("device_name"), _copy_cases(link, *runs)

    def exchange(self) -> tuple[str, list[Case]]:
        """Ranks on one GPU that each pin and load all of a shared copy, and then their shares."""
        spec = self._spec("exchange", self.shape, 2 * _PROMPT_PAGES + 2, 102, device="cuda")
        specs = [replace(spec, rank=rank, world_size=_SHARERS) for rank in range(_SHARERS)]
        runs = []
        with peers(_COPIES, specs, self.folder) as ranks:
            on_all(ranks, "pinned_start", HostRequest(size_gb=1), True)  # builds the kernels
            for exchanges in (False, True):
                self.progress(f"Pinning {_SHARERS * _SHARE_GB} GB for {_SHARERS} ranks")
                request = HostRequest(size_gb=_SHARE_GB)
                taken, planned = on_all(ranks, "pinned_start", request, exchanges)[0]
                intact = all(run["ok"] for run in on_all(ranks, "copies", _PROMPT_PAGES))
                sizes = taken / _SHARERS, planned, max(on_all(ranks, "loaded_bytes"))
                runs.append((*(size / (1 << 20) for size in sizes), intact))
            taken, planned, loaded, intact = zip(*runs, strict=True)
            return ranks[0].call("device_name"), [
                Case("pinned-gpu-memory", "MiB", taken[0], taken[1], None),
                Case("pinned-gpu-memory/planned", "MiB", planned[0], planned[1], None),
                Case("load-bytes-per-rank", "MiB", loaded[0], loaded[1], all(intact)),
            ]

    def _spec(self, name: str, shape: ModelShape, *pages: int, **more: Any) -> HostSpec:
        return HostSpec(shape, pages[0], pages[1], self.folder / name, **more)


def _stored_bytes(store: Path, sizes: HostRank) -> int:
    """At the real model's page sizes. Nothing is evicted, so each file was written once."""
    num_pages, num_swa_pages = (
        sum(1 for _ in store.rglob(f"*.{pool}*.bin")) for pool in ("deepseek_v4_c128", "swa")
    )
    return num_pages * sizes.page_bytes + num_swa_pages * sizes.swa_page_bytes


def _copy_cases(link: Any, stock: Any, ours: Any, stock_pro: Any, ours_pro: Any) -> list[Case]:
    def rate(run: Any, way: str, size: int | None = None) -> float:
        return (size or run["bytes"]) / run[way][0] / 1e6

    def both(name: str, unit: Any, runs: tuple[Any, Any], value: Callable[[Any], float]) -> Case:
        return Case(name, unit, value(runs[0]), value(runs[1]), runs[0]["ok"] and runs[1]["ok"])

    flash, pro, size = (stock, ours), (stock_pro, ours_pro), ours["bytes"]
    return [
        Case("load", "GB/s", rate(link, "load", size), rate(ours, "load"), ours["ok"]),
        Case("backup", "GB/s", rate(link, "backup", size), rate(ours, "backup"), ours["ok"]),
        both("load/default", "GB/s", flash, lambda run: rate(run, "load")),
        both("backup/default", "GB/s", flash, lambda run: rate(run, "backup")),
        both("load/production", "GB/s", pro, lambda run: rate(run, "load")),
        both("backup/production", "GB/s", pro, lambda run: rate(run, "backup")),
        both("tokens-per-gb/production", "tokens/GB", pro, _tokens_per_gb),
        both("load-blocking", "ms", flash, lambda run: run["load"][1]),
        both("load-blocking/production", "ms", pro, lambda run: run["load"][1]),
        both("gpu-staging", "MiB", flash, lambda run: run["staging_bytes"] / (1 << 20)),
        both("pin-a-gb", "ms", flash, lambda run: run["seconds"] * 1e3 * GB / run["host_bytes"]),
    ]


def _tokens_per_gb(run: Any) -> float:
    return run["tokens"] * GB / run["host_bytes"]
