"""Where every byte of the cache lives: the entries that a server registers, in wire order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import SHARED_RATIOS, ModelShape, ModelSource, load_model
from sgl_dsv4_pools.geometry.pages import (
    LOGICAL_PAGE_TOKENS,
    WINDOW_TOKENS,
    ceil_div,
    pages_before_window,
)

Component = Literal["kv", "window", "request", "draft"]


class _RecordFormat(NamedTuple):
    record_bytes: int
    # From one record's values to the next one's. Scales that lie apart follow the page's values.
    # Attention kernels need a page stride that is a multiple of this.
    stride_bytes: int


_RECORD_FORMATS = {
    "v4": _RecordFormat(584, 576),
    "v41": _RecordFormat(528, 512),
    "v41_fp4": _RecordFormat(288, 256),
    "v41_new": _RecordFormat(528, 528),
    "v41_fp4_new": _RecordFormat(288, 288),
    "uniform_fp8": _RecordFormat(512, 512),
}
_FP4_FORMAT_OF = {"v41": "v41_fp4", "v41_new": "v41_fp4_new"}
_STATE_VALUE_BYTES = {"float32": 4, "bfloat16": 2}
_BLOCK_TOKENS_OF = {"c128_state": 128, "c2_state": 2}  # the state that is kept by request
_C4_OVERLAP_ROWS = 4  # a c4 record covers its own block and the one before
_CHOICES: dict[str, tuple[object, ...]] = {
    "indexer_format": ("fp8", "fp4"),
    "kv_layout": ("v4", "v41", "v41_new", "uniform_fp8"),
    "compressed_kv_layout": ("auto", "fp8", "fp4"),
    "state_dtype": tuple(_STATE_VALUE_BYTES),
    "window_page_size": (LOGICAL_PAGE_TOKENS, 64),
}


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """The server settings that change an entry. The defaults are SGLang's on Hopper."""

    indexer_format: str = "fp8"
    kv_layout: str = "v4"
    compressed_kv_layout: str = "auto"
    state_dtype: str = "float32"
    online_c128: bool = False
    draft_tokens: int = 0  # 0 without speculation
    window_page_size: int = LOGICAL_PAGE_TOKENS  # tokens in a physical page of the SWA pool
    layers: range | None = None  # one pipeline stage; None for the whole model

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ConfigError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        if self.draft_tokens < 0:
            raise ConfigError(f"draft_tokens must be 0 or more, got {self.draft_tokens}")
        if self.compressed_kv_layout == "fp4" and self.kv_layout not in _FP4_FORMAT_OF:
            raise ConfigError(
                f"fp4 compressed records need kv_layout v41 or v41_new, got {self.kv_layout}"
            )


@dataclass(frozen=True)
class Entry:
    """One registered buffer.

    `component` says what indexes it: "kv" a logical page id, "window" and "draft" a
    SWA page id, "request" a request's slot. `page_bytes` is what one index addresses.
    """

    name: str
    layer: int
    page_bytes: int
    component: Component


@dataclass(frozen=True)
class Layout:
    """Every KV and state entry of one rank, in the order that SGLang sends them."""

    model: ModelShape
    options: CacheOptions = field(default_factory=CacheOptions)

    def __post_init__(self) -> None:
        layers, count = self.layers, len(self.model.ratios)
        if layers.step != 1 or not 0 <= layers.start < layers.stop <= count:
            raise ConfigError(f"layers must be a run within range(0, {count}), got {layers}")

    @classmethod
    def from_config(cls, config: ModelSource, options: CacheOptions | None = None) -> Layout:
        """`config` is a `config.json`, its folder, its parsed contents, "flash" or "pro"."""
        return cls(load_model(config), options or CacheOptions())

    @property
    def layers(self) -> range:
        stage = self.options.layers
        return range(len(self.model.ratios)) if stage is None else stage

    @cached_property
    def kv_entries(self) -> tuple[Entry, ...]:
        return tuple(entry for ratio in (4, 128, 1, 2) for entry in self._compressed(ratio))

    @cached_property
    def state_entries(self) -> tuple[Entry, ...]:
        return (*self._swa_state(), *self._request_state(), *self._draft_state())

    @cached_property
    def page_bytes(self) -> int:
        """Bytes of one logical page over all KV entries."""
        return sum(entry.page_bytes for entry in self.kv_entries)

    def transfer_bytes(self, tokens: int) -> int:
        """What one decode rank receives for a prompt, besides a row of metadata."""
        pages = ceil_div(tokens, LOGICAL_PAGE_TOKENS)
        swa_pages = pages - pages_before_window(tokens)
        total = pages * self.page_bytes
        for name, size in self._state_bytes.items():
            if name not in _BLOCK_TOKENS_OF:
                total += swa_pages * size
            elif tokens % _BLOCK_TOKENS_OF[name]:  # the prompt ends inside a block
                total += size
        return total

    @cached_property
    def _state_bytes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for entry in self.state_entries:
            sizes[entry.name] += entry.page_bytes
        return sizes

    def summary(self) -> str:
        kinds = Counter((entry.name, entry.page_bytes) for entry in self.kv_entries)
        parts = ", ".join(f"{count} {name} x {size:,} B" for (name, size), count in kinds.items())
        return (
            f"{len(self.kv_entries)} KV entries ({parts or 'window only'}), "
            f"{self.page_bytes:,} B a page, {len(self.state_entries)} state entries"
        )

    def record_format(self, ratio: int) -> str:
        main, asked = self.options.kv_layout, self.options.compressed_kv_layout
        fp4 = asked == "fp4" or (asked == "auto" and ratio in SHARED_RATIOS)
        return _FP4_FORMAT_OF.get(main, main) if fp4 else main

    def ring_rows(self, ratio: int) -> int:
        """Rows in a ring of compressor state. Speculation needs room for its draft tokens."""
        drafts = self.options.draft_tokens
        if ratio == 2:
            return 1 << (drafts + 1).bit_length()
        if ratio == 128 and self.options.online_c128:
            return 1
        return (8 if ratio == 4 else 128) * (2 if drafts else 1)

    def unread_bytes(self, entry: Entry) -> int:
        """How much of an SWA page's `entry`, from its start, a prefix hit never reads.

        A hit ends at a page's edge. Attention then reaches back one window, and the c4
        compressor one block, which is the last in its ring.
        """
        if not entry.name.endswith("window"):
            ring_rows = self.ring_rows(4)
            return entry.page_bytes // ring_rows * (ring_rows - _C4_OVERLAP_ROWS)
        record_format, slots = self.options.kv_layout, self.options.window_page_size
        physical_pages, rows = divmod(LOGICAL_PAGE_TOKENS - WINDOW_TOKENS, slots)
        stride_bytes = _RECORD_FORMATS[record_format].stride_bytes
        return physical_pages * _padded_bytes(record_format, slots) + rows * stride_bytes

    def _entries(self, name: str, ratio: int, size: int, component: Component) -> Iterator[Entry]:
        return (Entry(name, at, size, component) for at in self.model.owners(ratio, self.layers))

    def _compressed(self, ratio: int) -> Iterator[Entry]:
        slots, shared = LOGICAL_PAGE_TOKENS // ratio, ratio in SHARED_RATIOS
        record_format = self.record_format(ratio)
        yield from self._entries(f"c{ratio}", ratio, _padded_bytes(record_format, slots), "kv")
        if ratio != 128:
            dim, fp4 = self.model.index_head_dim, shared or self.options.indexer_format == "fp4"
            key_bytes = dim // 2 + dim // 32 if fp4 else dim + 4 * (dim // 128)  # values + scales
            yield from self._entries(f"c{ratio}_indexer", ratio, slots * key_bytes, "kv")

    @property
    def _swa_page_bytes(self) -> int:
        slots = self.options.window_page_size
        return _padded_bytes(self.options.kv_layout, slots) * (LOGICAL_PAGE_TOKENS // slots)

    def _swa_state(self) -> Iterator[Entry]:
        yield from (Entry("window", at, self._swa_page_bytes, "window") for at in self.layers)
        # A c4 row holds values and scores for two overlapping blocks.
        bytes_a_dim = self.ring_rows(4) * 4 * _STATE_VALUE_BYTES[self.options.state_dtype]
        yield from self._entries("c4_state", 4, bytes_a_dim * self.model.head_dim, "window")
        yield from self._entries(
            "c4_indexer_state", 4, bytes_a_dim * self.model.index_head_dim, "window"
        )

    def _request_state(self) -> list[Entry]:
        dim, options = self.model.head_dim, self.options
        # Online c128 keeps a running (max, sum, value) in place of 128 (value, score) rows.
        c128_values = 3 * dim if options.online_c128 else 128 * 2 * dim
        c128_bytes = c128_values * _STATE_VALUE_BYTES[options.state_dtype]
        pair_bytes = self.ring_rows(2) * 2 * dim * _STATE_VALUE_BYTES["float32"]
        entries = [
            *self._entries("c128_state", 128, c128_bytes, "request"),
            *self._entries("c2_state", 2, pair_bytes, "request"),
        ]
        return sorted(entries, key=lambda entry: entry.layer)

    def _draft_state(self) -> Iterator[Entry]:
        first = len(self.model.ratios)
        if self.options.draft_tokens and self.layers.stop == first:  # the last stage drafts
            for layer in range(first, first + self.model.draft_layers):
                yield Entry("draft_window", layer, self._swa_page_bytes, "draft")


def _padded_bytes(record_format: str, slots: int) -> int:
    record_bytes, multiple = _RECORD_FORMATS[record_format]
    return ceil_div(slots * record_bytes, multiple) * multiple
