"""How many tokens SGLang gives a KV budget, and what its pools then allocate."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import Entry, Layout
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div, physical_page_count
from sgl_dsv4_pools.geometry.sharding import MAP_BYTES_A_TOKEN, SHARDED_ENTRIES

DEFAULT_WINDOW_RATIO = 0.1  # SGLang's for V4
MIN_WINDOWS = 2  # SGLang admits no request with fewer
MIN_PREFILL_WINDOWS = 3  # the last chunk's window, the next chunk, and a page that SGLang spares


class DevicePlan(NamedTuple):
    pages: int
    windows: int

    @property
    def tokens(self) -> int:
        return self.pages * LOGICAL_PAGE_TOKENS


@dataclass(frozen=True)
class DeviceRank:
    layout: Layout
    request_slots: int
    window_ratio: float = DEFAULT_WINDOW_RATIO
    window_cap: int = 0  # a number of windows that SGLang sets aside, in place of the ratio
    shards: int = 1  # of the c4 pages
    exchange_bytes: int = 0  # that those need

    def plan(self, tokens: int) -> DevicePlan:
        pages = tokens // LOGICAL_PAGE_TOKENS
        windows = int(pages * LOGICAL_PAGE_TOKENS * self.window_ratio) // LOGICAL_PAGE_TOKENS
        if self.window_cap and pages:
            return DevicePlan(pages, self.window_cap)
        if windows < MIN_WINDOWS:
            raise ConfigError(
                f"{tokens:,} tokens at --swa-full-tokens-ratio {self.window_ratio:g} leave fewer "
                f"than the {MIN_WINDOWS} window pages that one request needs. Raise either."
            )
        return DevicePlan(pages, windows)

    def tokens_in(self, budget_bytes: int) -> int:
        """SGLang's estimate. It prices fp4 keys as fp8, and a draft as one average layer."""
        layout = self.layout
        options = replace(layout.options, indexer_format="fp8", window_page_size=256)
        priced = Layout(layout.model, options)
        window_bytes = sum(e.page_bytes for e in priced.state_entries if e.component == "window")
        ratio = 0 if self.window_cap else self.window_ratio
        page_bytes = sum(e.page_bytes / self._shards_of(e) for e in priced.kv_entries)
        token_bytes = (ratio * window_bytes + page_bytes) / LOGICAL_PAGE_TOKENS
        token_bytes += MAP_BYTES_A_TOKEN * (self.shards > 1)
        with_draft = (len(layout.layers) + bool(options.draft_tokens)) / len(layout.layers)
        token_bytes *= with_draft
        budget_bytes -= int(self.window_cap * window_bytes * with_draft) + self.exchange_bytes
        empty = DevicePlan(0, 0)
        set_aside = [e for e in layout.state_entries if e.component == "request"]
        set_aside += [e for e in layout.kv_entries if _ratio(e) in (1, 2)]  # their spare rows
        room = max(budget_bytes - sum(self.entry_bytes(entry, empty) for entry in set_aside), 0)
        return int(room / token_bytes) // LOGICAL_PAGE_TOKENS * LOGICAL_PAGE_TOKENS

    def allocated_bytes(self, plan: DevicePlan) -> int:
        entries = (*self.layout.kv_entries, *self.layout.state_entries)
        return sum(self.entry_bytes(entry, plan) for entry in entries)

    def entry_bytes(self, entry: Entry, plan: DevicePlan) -> int:
        """With the reserved page and spare rows."""
        if entry.name.endswith("window"):
            return (plan.windows + 1) * entry.page_bytes
        ratio, options = _ratio(entry), self.layout.options
        if entry.component == "kv":
            slots = LOGICAL_PAGE_TOKENS // ratio
            if ratio in (1, 2) and entry.name.endswith("indexer"):  # in pages of 64 keys
                return ((plan.pages + 1) * slots + 64) * entry.page_bytes // slots
            pages = ceil_div(plan.pages, self._shards_of(entry))
            rows = physical_page_count(pages * slots, slots, LOGICAL_PAGE_TOKENS)
            return rows * entry.page_bytes
        ring = self.layout.ring_rows(ratio)
        rows = ((plan.windows if ratio == 4 else self.request_slots) + 1) * ring + 1
        if ratio == 128 and options.online_c128:
            return rows * (1 + options.draft_tokens) * entry.page_bytes
        return ceil_div(rows, ratio) * ratio * entry.page_bytes // (128 if ratio == 128 else ring)

    def _shards_of(self, entry: Entry) -> int:
        return self.shards if entry.name in SHARDED_ENTRIES else 1


def windows_to_serve(
    chunk_tokens: int | None, context_tokens: int | None, frees_late: bool, overlaps: bool = True
) -> int:
    """The window pages with fewer of which a server that prefills waits for good on some prompt.

    `frees_late` is stock SGLang without its radix cache, which under its overlap scheduler keeps
    the windows of two chunks until it has admitted the next.
    """
    needed = MIN_PREFILL_WINDOWS
    if frees_late and chunk_tokens:
        chunk = ceil_div(chunk_tokens, LOGICAL_PAGE_TOKENS)
        needed = max(2 * chunk + 2, chunk + 4) if overlaps else needed + 1
    return min(needed, ceil_div(context_tokens or 1 << 40, LOGICAL_PAGE_TOKENS) + 2)


def window_shortfall(windows: int, needed: int) -> str | None:
    if windows >= needed:
        return None
    return (
        f"the window pool has {windows * LOGICAL_PAGE_TOKENS:,} tokens, and with fewer than "
        f"{needed * LOGICAL_PAGE_TOKENS:,} a long prompt would hang the server. Raise "
        "--swa-full-tokens-ratio or --max-total-tokens"
        + (", or lower --chunked-prefill-size." if needed > MIN_PREFILL_WINDOWS else ".")
    )


def longest_unchunked_prompt(window_tokens: int) -> int:
    """SGLang admits one only with more than a page to spare."""
    return window_tokens - 2 * LOGICAL_PAGE_TOKENS


def stage_layers(num_layers: int, stages: int) -> list[range]:
    """SGLang's even split over pipeline stages, in which the last ones take the remainder."""
    size, extra = divmod(num_layers, stages)
    starts = [at * size + max(at - (stages - extra), 0) for at in range(stages + 1)]
    return [range(starts[at], starts[at + 1]) for at in range(stages)]


def _ratio(entry: Entry) -> int:
    return int(entry.name[1:].partition("_")[0])
