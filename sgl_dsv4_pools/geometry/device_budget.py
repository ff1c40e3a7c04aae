"""How many tokens SGLang gives a KV budget, and what its pools then allocate."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import Entry, Layout
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div, physical_page_count
from sgl_dsv4_pools.geometry.request_windows import RequestWindows
from sgl_dsv4_pools.geometry.sharding import MAP_BYTES_A_TOKEN, SHARDED_ENTRIES

DEFAULT_SWA_RATIO = 0.1  # SGLang's for V4
MIN_SWA_PAGES = 2  # SGLang admits no request with fewer
MIN_PREFILL_SWA_PAGES = 3  # the last chunk's, the next chunk's, and one that SGLang spares
_INDEXER_PAGE_KEYS = 64


class DevicePlan(NamedTuple):
    pages: int
    swa_pages: int

    @property
    def tokens(self) -> int:
        return self.pages * LOGICAL_PAGE_TOKENS


@dataclass(frozen=True)
class DeviceRank:
    layout: Layout
    request_slots: int
    swa_ratio: float = DEFAULT_SWA_RATIO
    swa_page_cap: int = 0  # a number of SWA pages that SGLang sets aside, in place of the ratio
    shards: int = 1  # of the c4 pages
    exchange_bytes: int = 0  # that those need
    request_windows: RequestWindows | None = None  # in place of any SWA pages

    def plan(self, tokens: int) -> DevicePlan:
        pages = tokens // LOGICAL_PAGE_TOKENS
        swa_pages = int(pages * LOGICAL_PAGE_TOKENS * self.swa_ratio) // LOGICAL_PAGE_TOKENS
        if self.request_windows and pages:
            return DevicePlan(pages, 0)
        if self.swa_page_cap and pages:
            return DevicePlan(pages, self.swa_page_cap)
        if swa_pages < MIN_SWA_PAGES:
            raise ConfigError(
                f"{tokens:,} tokens at --swa-full-tokens-ratio {self.swa_ratio:g} leave fewer "
                f"than the {MIN_SWA_PAGES} window pages that one request needs. Raise either."
            )
        return DevicePlan(pages, swa_pages)

    def tokens_in(self, budget_bytes: int) -> int:
        """SGLang's estimate. It prices fp4 keys as fp8, and a draft as one average layer."""
        layout = self.layout
        options = replace(
            layout.options, indexer_format="fp8", window_page_size=LOGICAL_PAGE_TOKENS
        )
        priced = Layout(layout.model, options)
        swa_page_bytes = sum(e.page_bytes for e in priced.state_entries if e.component == "window")
        ratio = 0 if self.swa_page_cap or self.request_windows else self.swa_ratio
        page_bytes = sum(e.page_bytes / self._shards_of(e) for e in priced.kv_entries)
        token_bytes = (ratio * swa_page_bytes + page_bytes) / LOGICAL_PAGE_TOKENS
        if self.shards > 1:
            token_bytes += MAP_BYTES_A_TOKEN
        num_layers = len(layout.layers)
        with_draft = (num_layers + 1) / num_layers if options.draft_tokens else 1.0
        if self.request_windows:
            with_draft = 1.0
            budget_bytes -= self.request_windows.budget_bytes(layout)
        token_bytes *= with_draft
        budget_bytes -= int(self.swa_page_cap * swa_page_bytes * with_draft) + self.exchange_bytes
        empty = DevicePlan(0, 0)
        set_aside = [e for e in layout.state_entries if e.component == "request"]
        set_aside += [e for e in layout.kv_entries if _ratio(e) in (1, 2)]  # their spare rows
        room = max(budget_bytes - sum(self.entry_bytes(entry, empty) for entry in set_aside), 0)
        return int(room / token_bytes) // LOGICAL_PAGE_TOKENS * LOGICAL_PAGE_TOKENS

    def allocated_bytes(self, plan: DevicePlan) -> int:
        entries = (*self.layout.kv_entries, *self.layout.state_entries)
        workspace = self.request_windows.workspace_bytes(self.layout) if self.request_windows else 0
        return workspace + sum(self.entry_bytes(entry, plan) for entry in entries)

    def entry_bytes(self, entry: Entry, plan: DevicePlan) -> int:
        """With the reserved page and spare rows."""
        if entry.name.endswith("window"):
            windows = self.request_windows
            return (windows.pages(entry) if windows else plan.swa_pages + 1) * entry.page_bytes
        ratio, options = _ratio(entry), self.layout.options
        if entry.component == "kv":
            slots = LOGICAL_PAGE_TOKENS // ratio
            if ratio in (1, 2) and entry.name.endswith("indexer"):
                return ((plan.pages + 1) * slots + _INDEXER_PAGE_KEYS) * entry.page_bytes // slots
            pages = ceil_div(plan.pages, self._shards_of(entry))
            rows = physical_page_count(pages * slots, slots, LOGICAL_PAGE_TOKENS)
            return rows * entry.page_bytes
        ring = self.layout.ring_rows(ratio)
        rows = ((plan.swa_pages if ratio == 4 else self.request_slots) + 1) * ring + 1
        if ratio == 128 and options.online_c128:
            return rows * (1 + options.draft_tokens) * entry.page_bytes
        return ceil_div(rows, ratio) * ratio * entry.page_bytes // (128 if ratio == 128 else ring)

    def _shards_of(self, entry: Entry) -> int:
        return self.shards if entry.name in SHARDED_ENTRIES else 1


def swa_pages_to_serve(
    chunk_tokens: int | None, context_tokens: int | None, frees_late: bool, overlaps: bool = True
) -> int:
    """The SWA pages with fewer of which a server that prefills waits for good on some prompt.

    `frees_late` is stock SGLang without its radix cache, which under its overlap scheduler keeps
    the SWA pages of two chunks until it has admitted the next.
    """
    needed = MIN_PREFILL_SWA_PAGES
    if frees_late and chunk_tokens:
        chunk = ceil_div(chunk_tokens, LOGICAL_PAGE_TOKENS)
        needed = max(2 * chunk + 2, chunk + 4) if overlaps else needed + 1
    if context_tokens:
        return min(needed, ceil_div(context_tokens, LOGICAL_PAGE_TOKENS) + 2)
    return needed


def swa_shortfall(swa_pages: int, needed: int) -> str | None:
    if swa_pages >= needed:
        return None
    return (
        f"the window pool has {swa_pages * LOGICAL_PAGE_TOKENS:,} tokens, and with fewer than "
        f"{needed * LOGICAL_PAGE_TOKENS:,} a long prompt would hang the server. Raise "
        "--swa-full-tokens-ratio or --max-total-tokens"
        + (", or lower --chunked-prefill-size." if needed > MIN_PREFILL_SWA_PAGES else ".")
    )


def longest_unchunked_prompt(swa_tokens: int) -> int:
    """SGLang admits one only with more than a page to spare."""
    return swa_tokens - 2 * LOGICAL_PAGE_TOKENS


def stage_layers(num_layers: int, stages: int) -> list[range]:
    """SGLang's even split over pipeline stages, in which the last ones take the remainder."""
    size, extra = divmod(num_layers, stages)
    starts = [at * size + max(at - (stages - extra), 0) for at in range(stages + 1)]
    return [range(starts[at], starts[at + 1]) for at in range(stages)]


def _ratio(entry: Entry) -> int:
    return int(entry.name[1:].partition("_")[0])
