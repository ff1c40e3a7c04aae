"""How many KV pages and SWA pages a host budget buys, and whether it fits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div

GB = 10**9
HUGE_PAGE_BYTES = 2 << 20
PROGRESS_BYTES = 4096  # a sharing rank's counters, kept in the region
DEFAULT_RATIO = 2.0  # SGLang's
DEFAULT_MEMORY_FRACTION = 0.8  # SGLang's
# One pool has no split. Its capacity is stated for prompts of 128k tokens, each with two SWA pages.
PAGES_AN_SWA_PAGE = 256
MAX_SWA_PAGE_BLOCKS = 32
PINNED_BYTES_A_GPU_BYTE = 512  # for the GPU's page tables, in every process that pins
_BLOCK_MULTIPLE = 64
MAX_SWA_FRACTION = 0.9
MIN_PAGES = 32
MIN_SWA_PAGES = 4
_SGLANG_RESERVE_BYTES = 10 << 30
_RATIO_STEPS = 1000  # a ratio that an error offers has three decimals


@dataclass(frozen=True, kw_only=True)
class HostRequest:
    """What the operator asked for. None or 0 is a flag that was not given."""

    size_gb: float = 0
    ratio: float | None = None
    memory_fraction: float | None = None
    swa_fraction: float | None = None
    stock_pools: bool = False  # two pools, as SGLang has, in the device's proportion


class HostPlan(NamedTuple):
    """Counts that the tier can hold at once."""

    pages: int
    swa_pages: int
    swa_page_blocks: int = 0  # that an SWA page takes in a shared pool, where a KV page takes one
    reserved_swa_pages: int = 0  # in one pool, those that never make way for pages

    @property
    def blocks(self) -> int:
        return self.pages + self.swa_pages * (self.swa_page_blocks or 1)

    @property
    def tokens(self) -> int:
        return self.pages * LOGICAL_PAGE_TOKENS


class Area(NamedTuple):
    """Blocks of one size, in a copy's memory."""

    start: int
    blocks: int
    block_bytes: int


@dataclass(frozen=True, kw_only=True)
class HostRank:
    """What one rank brings to the plan."""

    page_bytes: int
    swa_page_bytes: int  # what the tier keeps of an SWA page, its compressor rings and drafts
    device_pages: int
    device_swa_pages: int  # 0 under encoder replay, where the tier has KV pages alone
    trimmed_bytes: int = 0  # what it leaves out of an SWA page, and stock SGLang keeps
    sharers: int = 1  # ranks that map this rank's copy, itself included
    node: int = 0
    replicas: int = 1  # data-parallel servers of one launch, which plan apart but share the node
    limit_bytes: int | None = None  # what the machine and its cgroup allow
    free_bytes: int | None = None

    @classmethod
    def of(cls, layout: Layout, device_swa_pages: int, **facts: int) -> HostRank:
        """With trimmed SWA pages."""
        entries = [e for e in layout.state_entries if e.component != "request" and device_swa_pages]
        trimmed_bytes = sum(map(layout.unread_bytes, entries))
        return cls(
            page_bytes=layout.page_bytes,
            swa_page_bytes=sum(entry.page_bytes for entry in entries) - trimmed_bytes,
            device_swa_pages=device_swa_pages,
            trimmed_bytes=trimmed_bytes,
            **facts,
        )

    @property
    def untrimmed(self) -> HostRank:
        whole_bytes = self.swa_page_bytes + self.trimmed_bytes
        return replace(self, swa_page_bytes=whole_bytes, trimmed_bytes=0)

    @property
    def progress_bytes(self) -> int:
        return PROGRESS_BYTES * self.sharers if self.sharers > 1 else 0

    def block_bytes(self, swa_page_blocks: int) -> int:
        part = ceil_div(self.swa_page_bytes, swa_page_blocks * _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE
        return max(self.page_bytes, part)

    def item_bytes(self, plan: HostPlan) -> tuple[int, int]:
        """What a KV page and an SWA page each take."""
        if not plan.swa_page_blocks:
            return self.page_bytes, self.swa_page_bytes
        block = self.block_bytes(plan.swa_page_blocks)
        return block, block * plan.swa_page_blocks

    def pool_bytes(self, plan: HostPlan) -> int:
        page, swa_page = self.item_bytes(plan)
        return plan.pages * page + plan.swa_pages * swa_page

    def region_bytes(self, plan: HostPlan) -> int:
        """The memory behind one copy: whole huge pages."""
        used = self.progress_bytes + self.pool_bytes(plan)
        return ceil_div(used, HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES

    def areas(self, plan: HostPlan) -> list[Area]:
        """One for pages and SWA pages alike, or one for each."""
        page, swa_page = self.item_bytes(plan)
        if plan.swa_page_blocks:
            return [Area(self.progress_bytes, plan.blocks, page)]
        pages = Area(self.progress_bytes, plan.pages, page)
        if not swa_page:
            return [pages]
        return [pages, Area(pages.start + plan.pages * page, plan.swa_pages, swa_page)]

    def share_of(self, plan: HostPlan, share: int) -> list[range]:
        """The bytes that one sharer's GPU touches, in whole huge pages and without overlap."""
        spans = [range(ceil_div(self.progress_bytes, HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES)]
        for start, blocks, size in self.areas(plan):
            stretch = ceil_div(blocks, self.sharers)
            first, stop = (start + min(at * stretch, blocks) * size for at in (share, share + 1))
            first = max(first - first % HUGE_PAGE_BYTES, spans[-1].stop)
            spans.append(range(first, max(stop + -stop % HUGE_PAGE_BYTES, first)))
        return [span for span in spans if span]


class _Bound(NamedTuple):
    rank_bytes: int
    why: str


def plan_host(request: HostRequest, ranks: Sequence[HostRank]) -> HostPlan:
    """The one plan for all of a server's ranks. Raises if it does not fit or is of no use."""
    if request.size_gb < 0:
        raise ConfigError(f"--hicache-size must be 0 or more, got {request.size_gb:g}")
    if request.ratio is not None and not request.size_gb and not 0 < request.ratio < 1e6:
        raise ConfigError(f"--hicache-ratio must be above 0 and below 1e6, got {request.ratio:g}")
    bound = _tightest_bound(request, ranks)
    if request.size_gb:
        plan, rank_bytes = _by_bytes(request, ranks, request.size_gb * GB), request.size_gb * GB
    else:
        plan = _by_ratio(request, ranks, request.ratio or DEFAULT_RATIO)
        rank_bytes = _rank_bytes(plan, ranks)
    if bound is not None and rank_bytes > bound.rank_bytes:
        plan = _by_bytes(request, ranks, bound.rank_bytes)
        if plan.pages < _min_pages(ranks):
            raise ConfigError(
                f"the smallest useful host tier takes {_gb(_min_rank_bytes(request, ranks))} a "
                f"rank, but {bound.why}. Allow more memory, or drop --enable-hierarchical-cache."
            )
        if request.size_gb or request.ratio:
            raise ConfigError(
                f"{_asked(request)} takes {_gb(rank_bytes)} a rank, but {bound.why}. "
                f"Use {_largest(request, ranks, bound.rank_bytes)}."
            )
    if plan.pages < _min_pages(ranks):
        raise ConfigError(
            f"{_asked(request)} holds {plan.tokens:,} tokens beside {plan.swa_pages:,} windows of "
            f"{ranks[0].swa_page_bytes:,} B; a useful host tier holds at least "
            f"{_min_pages(ranks) * LOGICAL_PAGE_TOKENS:,}. Use {_smallest(request, ranks)}."
        )
    return plan


def usable_bytes(available_bytes: int, limit_bytes: int) -> int:
    """Free memory less SGLang's reserve, or less a tenth in a container too small to spare it."""
    return max(available_bytes - min(_SGLANG_RESERVE_BYTES, limit_bytes // 10), 0)


def pinning_bytes(
    request: HostRequest, sharers: int, device_bytes: int, exchanges: bool = False
) -> int:
    """The GPU memory that pinning takes from one rank whose pools have `device_bytes`."""
    if request.size_gb:
        pinned = request.size_gb * GB * sharers
    else:  # SWA pages may be asked for beyond the device's proportion
        pinned = (request.ratio or DEFAULT_RATIO) * device_bytes
        pinned /= 1 - (request.swa_fraction or 0)
    return ceil_div(max(int(pinned), 0), PINNED_BYTES_A_GPU_BYTE * (sharers if exchanges else 1))


def _by_ratio(request: HostRequest, ranks: Sequence[HostRank], ratio: float) -> HostPlan:
    """No fewer pages or SWA pages than SGLang would have, unless a split is asked for."""
    plan = _beside(request, ranks, min(int(rank.device_pages * ratio) for rank in ranks))
    if request.swa_fraction is not None or not plan.swa_pages:
        return plan._replace(reserved_swa_pages=plan.swa_pages)
    stocks = min(max(int(rank.device_swa_pages * ratio), 1) for rank in ranks)
    if request.stock_pools:
        return plan._replace(swa_pages=stocks, reserved_swa_pages=stocks)
    reserved = max(plan.swa_pages, stocks)
    # What trimming saves of stock's bytes stays in the pool, where either kind can use it.
    fitting = min(
        _swa_pages_in(rank, plan, rank.untrimmed.pool_bytes(HostPlan(plan.pages, stocks)))
        for rank in ranks
    )
    return plan._replace(swa_pages=max(reserved, fitting), reserved_swa_pages=reserved)


def _swa_pages_in(rank: HostRank, plan: HostPlan, pool_bytes: int) -> int:
    """Beside the plan's KV pages."""
    page_bytes, swa_page_bytes = rank.item_bytes(plan)
    return (pool_bytes - plan.pages * page_bytes) // swa_page_bytes


def _by_bytes(request: HostRequest, ranks: Sequence[HostRank], rank_bytes: float) -> HostPlan:
    """The most pages that fit beside their SWA pages."""
    low, high = 0, 1 << 40
    while high - low > 1:
        middle = (low + high) // 2
        fits = _rank_bytes(_beside(request, ranks, middle), ranks) <= rank_bytes
        low, high = (middle, high) if fits else (low, middle)
    # The next page may need one more SWA page than fits: spend what is left on pages alone.
    plan = _beside(request, ranks, low)
    room = min(
        (
            int(rank_bytes * rank.sharers) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
            - rank.progress_bytes
            - plan.swa_pages * rank.item_bytes(plan)[1]
        )
        // max(rank.item_bytes(plan)[0], 1)
        for rank in ranks
    )
    reserved = plan.swa_pages
    if not request.stock_pools:  # no fewer than SGLang would have in as many bytes a rank
        alone = [replace(rank.untrimmed, sharers=1) for rank in ranks]
        stock = _by_bytes(replace(request, stock_pools=True), alone, rank_bytes)
        reserved = max(reserved, stock.swa_pages)
    return plan._replace(pages=min(max(room, 0), 2 * low), reserved_swa_pages=reserved)


def _beside(request: HostRequest, ranks: Sequence[HostRank], pages: int) -> HostPlan:
    """`pages`, with their SWA pages."""
    if not ranks[0].device_swa_pages:
        return HostPlan(pages, 0)
    if _follows_device(request):
        swa_pages = min(pages * rank.device_swa_pages // rank.device_pages for rank in ranks)
        return HostPlan(pages, max(swa_pages, 1))
    page_bytes = max(rank.page_bytes for rank in ranks)
    swa_page_bytes = max(rank.swa_page_bytes for rank in ranks)
    width = _swa_page_blocks(page_bytes, swa_page_bytes)
    if (share := request.swa_fraction) is None:
        swa_pages = pages // PAGES_AN_SWA_PAGE
    elif request.stock_pools:
        swa_pages, width = int(pages * page_bytes * share / (1 - share) / swa_page_bytes), 0
    else:
        swa_pages = int(pages * share / (1 - share) / width)
    # An SWA page is of no use without its KV page.
    return HostPlan(pages, min(max(swa_pages, MIN_SWA_PAGES), max(pages, 1)), width)


def _swa_page_blocks(page_bytes: int, swa_page_bytes: int) -> int:
    """Fewer blocks pad each page, and more pad each SWA page."""
    ratio = min(max(swa_page_bytes / max(page_bytes, 1), 1), MAX_SWA_PAGE_BLOCKS)
    fewer, more = math.floor(ratio), math.ceil(ratio)
    return fewer if ratio / fewer <= more / ratio else more


def _follows_device(request: HostRequest) -> bool:
    return request.stock_pools and request.swa_fraction is None


def _rank_bytes(plan: HostPlan, ranks: Sequence[HostRank]) -> int:
    return max(ceil_div(rank.region_bytes(plan), rank.sharers) for rank in ranks)


def _min_pages(ranks: Sequence[HostRank]) -> int:
    return min(MIN_PAGES, *(rank.device_pages for rank in ranks))


def _min_rank_bytes(request: HostRequest, ranks: Sequence[HostRank]) -> int:
    return _rank_bytes(_beside(request, ranks, _min_pages(ranks)), ranks)


def _tightest_bound(request: HostRequest, ranks: Sequence[HostRank]) -> _Bound | None:
    sized = bool(request.size_gb or request.ratio)
    fraction = request.memory_fraction or (None if sized else DEFAULT_MEMORY_FRACTION)
    bounds = []
    for rank in ranks:
        count = sum(other.node == rank.node for other in ranks)
        if fraction is not None and rank.limit_bytes is not None:
            share = int(rank.limit_bytes * fraction) // (count * rank.replicas)
            why = (
                f"--hicache-host-memory-fraction {fraction:g} of {_gb(rank.limit_bytes)} over "
                f"{_ranks(count * rank.replicas)} allows {_gb(share)}"
            )
            bounds.append(_Bound(share, why))
        if rank.replicas > 1 and rank.limit_bytes is not None:
            # Replicas start side by side, and each may find the same memory free.
            usable, every = usable_bytes(rank.limit_bytes, rank.limit_bytes), count * rank.replicas
            why = f"{_gb(usable)} of memory over {_ranks(every)} allows {_gb(usable // every)}"
            bounds.append(_Bound(usable // every, why))
        if rank.free_bytes is not None:
            # Unasked, leave some of what is free to the rest of the server.
            part = 1.0 if sized else max(fraction or 0, DEFAULT_MEMORY_FRACTION)
            share = int(rank.free_bytes * part) // count
            why = f"{_gb(rank.free_bytes)} of free memory over {_ranks(count)} allows {_gb(share)}"
            bounds.append(_Bound(share, why))
    return min(bounds, default=None)


def _largest(request: HostRequest, ranks: Sequence[HostRank], rank_bytes: int) -> str:
    if request.size_gb and rank_bytes >= max(GB, _min_rank_bytes(request, ranks)):
        return f"--hicache-size {rank_bytes // GB} or less"
    device_pages = min(rank.device_pages for rank in ranks)
    steps = _by_bytes(request, ranks, rank_bytes).pages * _RATIO_STEPS // device_pages
    while steps > 1:
        if _rank_bytes(_by_ratio(request, ranks, steps / _RATIO_STEPS), ranks) <= rank_bytes:
            break
        steps -= max(steps // _RATIO_STEPS, 1)
    offer = f"--hicache-ratio {steps / _RATIO_STEPS} or less"
    return f"{offer} in its place" if request.size_gb else offer


def _smallest(request: HostRequest, ranks: Sequence[HostRank]) -> str:
    if request.size_gb:
        return f"--hicache-size {ceil_div(_min_rank_bytes(request, ranks), GB)} or more"
    device_pages = min(rank.device_pages for rank in ranks)
    steps = math.ceil(_min_pages(ranks) * _RATIO_STEPS / device_pages)
    if _by_ratio(request, ranks, steps / _RATIO_STEPS).pages < _min_pages(ranks):
        steps += 1
    return f"--hicache-ratio {steps / _RATIO_STEPS} or more"


def _asked(request: HostRequest) -> str:
    if request.size_gb:
        return f"--hicache-size {request.size_gb:g}"
    return f"--hicache-ratio {request.ratio or DEFAULT_RATIO:g}"


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / GB:,.2f} GB" if size_bytes >= GB / 10 else f"{size_bytes / 1e6:,.1f} MB"


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
