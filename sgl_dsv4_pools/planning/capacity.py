"""What a launch would hold on its GPUs and hosts, beside stock SGLang."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sgl_dsv4_pools.config.features import GATHER, HANDOFF, HOST_EXCHANGE, HOST_SHARING, SWA_TRIM
from sgl_dsv4_pools.config.hicache import (
    ENCODER_REPLAY,
    why_stock_path,
    why_stock_pools,
    why_unmappable,
    why_untrimmed,
)
from sgl_dsv4_pools.config.quantities import show_bytes
from sgl_dsv4_pools.config.releases import FULL_RELEASE, gets_every_feature
from sgl_dsv4_pools.geometry.device_budget import DevicePlan, DeviceRank
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import (
    DEFAULT_RATIO,
    HostPlan,
    HostRank,
    HostRequest,
    pinning_bytes,
    plan_host,
)
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.request_windows import RequestWindows
from sgl_dsv4_pools.launchfiles.launch import HOPPER, Launch
from sgl_dsv4_pools.planning.models import with_draft

MAX_RANKS = 1024
HOST_COPY_BYTES = 1 << 20  # our copies keep only addresses and page ids on the GPU
_STOCK_STAGING_PAGES = 64


class Pool(NamedTuple):
    name: str
    entries: int
    entry_page_bytes: int
    pages: int  # that one entry addresses: pages, SWA pages or request slots
    per: str  # what one of those is
    allocated_bytes: int  # over all pipeline stages


@dataclass(frozen=True)
class Capacity:
    """For one attention-DP group. Give `tokens`, a KV budget for each GPU, or both."""

    launch: Launch
    shape: ModelShape
    tokens: int | None = None
    budget_bytes: int | None = None
    gpu: str = HOPPER
    host_request: HostRequest | None = None  # pinning it comes out of the budget
    release: str = FULL_RELEASE

    @cached_property
    def layout(self) -> Layout:
        return self.launch.layout(with_draft(self.shape, self.launch), self.gpu)

    @cached_property
    def stages(self) -> list[DeviceRank]:
        launch = self.launch
        stages = launch.stages(with_draft(self.shape, launch), self.gpu)
        if not launch[ENCODER_REPLAY]:
            return stages
        windows = RequestWindows(
            stages[0].request_slots, launch["--chunked-prefill-size"] // launch.attn_dp
        )
        return [replace(stage, swa_page_cap=0, request_windows=windows) for stage in stages]

    @cached_property
    def device(self) -> DevicePlan:
        staging = self.gather_bytes if self.launch.role == "prefill" else 0
        return self._device(self.stages, staging + self._pinning_bytes(staging))

    @cached_property
    def stock_device(self) -> DevicePlan:
        return self._device([replace(s, shards=1, exchange_bytes=0) for s in self.stages], 0)

    @property
    def gather_bytes(self) -> int:
        plugin = self.launch.plugin
        is_off = {GATHER, HANDOFF} & plugin.disabled or not gets_every_feature(self.release)
        return 0 if is_off else plugin.staging_bytes

    def pools(self) -> list[Pool]:
        counts: Counter[tuple[str, int, str]] = Counter()
        sizes: Counter[str] = Counter()
        for stage in self.stages:
            for entry in (*stage.layout.kv_entries, *stage.layout.state_entries):
                counts[entry.name, entry.page_bytes, entry.component] += 1
                sizes[entry.name] += stage.entry_bytes(entry, self.device)
        requests = (self.stages[0].request_slots, "request")
        swa_pages = (self.device.swa_pages + 1, "window") if self.device.swa_pages else requests
        held = {
            "kv": (self.device.pages + 1, "page"),
            "window": swa_pages,
            "draft": swa_pages,
            "request": requests,
        }
        rows = sorted(counts.items(), key=lambda item: list(held).index(item[0][2]))
        return [Pool(name, n, size, *held[part], sizes[name]) for (name, size, part), n in rows]

    def host_ranks(self, ours: bool, node_bytes: int | None = None) -> list[HostRank]:
        launch, device = self.launch, self.device if ours else self.stock_device
        width, tp = self._sharing_width if ours else 1, launch["--tp-size"]
        places = [(n // self.launch.ranks_a_node, n // width) for n in range(tp * len(self.stages))]
        sharers = Counter(places)
        sizes = [
            HostRank.of(stage.layout, device_pages=device.pages, device_swa_pages=device.swa_pages)
            for stage in self.stages
        ]
        if not (ours and self.trims_swa_pages):
            sizes = [each.untrimmed for each in sizes]
        common = {"replicas": launch.replicas, "limit_bytes": node_bytes}
        return [
            replace(sizes[rank // tp], node=place[0], sharers=sharers[place], **common)
            for rank, place in enumerate(places)
        ]

    def host(self, request: HostRequest, node_bytes: int | None = None) -> HostPlan:
        launch, share = self.launch, self.launch.plugin.host_window_fraction
        has_own_order = (
            launch["--enable-session-radix-cache"]
            or launch["--radix-eviction-policy"].lower() != "lru"
        )
        stock_pools = bool(self.why_stock_pools or has_own_order)
        request = replace(request, swa_fraction=share, stock_pools=stock_pools)
        return plan_host(request, self.host_ranks(True, node_bytes))

    def stock_host(self, size_gb: float) -> HostPlan:
        """What stock holds in as many bytes, with the ratio found by trial."""
        if not size_gb:
            return HostPlan(0, 0)
        try:
            return plan_host(HostRequest(size_gb=size_gb, stock_pools=True), self.host_ranks(False))
        except ConfigError:
            return HostPlan(0, 0)

    def stock_host_as_asked(self) -> HostPlan:
        """By the same ratio, or in as many GB."""
        request = self.host_request
        if request is None or request.size_gb:
            return self.stock_host(request.size_gb if request else 0)
        ratio = request.ratio or DEFAULT_RATIO
        return HostPlan(*(int(count * ratio) for count in self.stock_device))

    def host_rank_bytes(self, plan: HostPlan, ours: bool) -> list[int]:
        """Each rank's share of the memory behind `plan`."""
        ranks = self.host_ranks(ours)
        return [rank.region_bytes(plan) // rank.sharers if plan.pages else 0 for rank in ranks]

    def host_node_bytes(self, plan: HostPlan, ours: bool) -> int:
        each, count = self.host_rank_bytes(plan, ours), self.launch.ranks_a_node
        by_node = (sum(each[at : at + count]) for at in range(0, len(each), count))
        return max(by_node) * self.launch.replicas

    def stock_staging_bytes(self, plan: HostPlan) -> int:
        backend, layout = self.launch["--hicache-io-backend"], self.launch["--hicache-mem-layout"]
        if backend != "kernel" or layout != "page_first":
            return 0
        staged = HostPlan(*(min(count, _STOCK_STAGING_PAGES) for count in plan[:2]))
        return max(rank.pool_bytes(staged) for rank in self.host_ranks(False))

    @property
    def why_stock_path(self) -> str | None:
        return why_stock_path(self.launch.value, self.release)

    @property
    def why_stock_pools(self) -> str | None:
        """Then each rank has SGLang's own host pools."""
        setting = self.launch.value
        if setting("--hicache-storage-backend") and not gets_every_feature(self.release):
            return f"a storage backend before SGLang {FULL_RELEASE}"
        return self.why_stock_path or why_stock_pools(setting)

    @property
    def trims_swa_pages(self) -> bool:
        launch = self.launch
        is_for_it = gets_every_feature(self.release) and not launch.lookup(
            "--enable-pd-role-switch"
        )
        is_ruled_out = self.why_stock_pools or why_untrimmed(launch.lookup)
        return is_for_it and not is_ruled_out and SWA_TRIM not in launch.plugin.disabled

    def _pinning_bytes(self, staging_bytes: int) -> int:
        if self.host_request is None or self.budget_bytes is None:
            return 0
        request = replace(self.host_request, swa_fraction=self.launch.plugin.host_window_fraction)
        sharers = min(self._sharing_width, self.launch.ranks_a_node)
        return pinning_bytes(request, sharers, self.budget_bytes - staging_bytes, self.exchanges)

    @property
    def exchanges(self) -> bool:
        """Whether each rank pins only its share. The GPUs are taken to have NVLink."""
        launch = self.launch
        return not (HOST_EXCHANGE in launch.plugin.disabled or why_unmappable(launch.value))

    @property
    def _sharing_width(self) -> int:
        is_alone = HOST_SHARING in self.launch.plugin.disabled or self.why_stock_pools
        return 1 if is_alone else self.launch.attn_tp

    def _device(self, stages: list[DeviceRank], staging_bytes: int) -> DevicePlan:
        if self.budget_bytes is None:
            return stages[0].plan(self.tokens or 0)
        fit = min(stage.tokens_in(self.budget_bytes - staging_bytes) for stage in stages)
        if not fit:
            state = max(s.allocated_bytes(DevicePlan(0, s.swa_page_cap)) for s in stages)
            raise ConfigError(
                f"{show_bytes(self.budget_bytes)} holds no token beside {show_bytes(state)} of "
                "state for the running requests. Raise it, or lower --max-running-requests."
            )
        return stages[0].plan(min(fit, self.tokens or fit))
