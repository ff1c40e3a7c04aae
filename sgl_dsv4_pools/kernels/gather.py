"""Pack scattered pages of many buffers into one contiguous stream, or copy them page to page.

The stream is entry-major: every page of entry 0 in the order asked, then entry 1, and
so on. With n pages, row `e * n + j` is page j of entry e. One call packs a span of rows.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

ALIGNMENT_BYTES = 16
WORD_BYTES = 8
_BLOCK_WORDS = tl.constexpr(1024)


def gather_rows_reference(
    entries: Sequence[torch.Tensor], pages: torch.Tensor, rows: range, out: torch.Tensor
) -> None:
    """entries: [pages held, bytes a page] uint8 each; pages: [n] int64; out: flat uint8."""
    count, offset = len(pages), 0
    for index in range(rows.start // count, (rows.stop - 1) // count + 1):
        wanted = pages[max(rows.start - index * count, 0) : rows.stop - index * count]
        entry = entries[index]
        size = len(wanted) * entry.shape[1]
        torch.index_select(entry, 0, wanted, out=out[offset : offset + size].view(len(wanted), -1))
        offset += size


def copy_rows_reference(
    entries: Sequence[torch.Tensor],
    pages: torch.Tensor,
    targets: Sequence[torch.Tensor],
    target_pages: torch.Tensor,
) -> None:
    """All rows, each to its own page of `targets`."""
    for entry, target in zip(entries, targets, strict=True):
        target[target_pages] = entry[pages]


def row_table(
    sources: Sequence[int], page_bytes: Sequence[int], targets: Sequence[int] = ()
) -> torch.Tensor:
    """For each entry: its address, its words a page, those of all before it, and its target."""
    targets = targets or [0] * len(sources)
    for source, size, target in zip(sources, page_bytes, targets, strict=True):
        if (source | size | target) % ALIGNMENT_BYTES:
            raise ValueError(
                f"pages must be aligned to {ALIGNMENT_BYTES} B, got {size} B a page at {source:#x}"
            )
    words = [size // WORD_BYTES for size in page_bytes]
    rows = zip(sources, words, accumulate(words, initial=0), targets, strict=False)
    return torch.tensor(list(rows), dtype=torch.int64)


# Unspecialised, so that the one build serves every call.
@triton.jit(do_not_specialize=["table_at", "pages_at", "out_at", "count", "first_row"])
def copy_rows(
    table_at: tl.uint64,
    pages_at: tl.uint64,
    out_at: tl.uint64,
    count: tl.int32,
    first_row: tl.int32,
) -> None:
    """A program a row. `pages_at` has `count` checked int64 ids. With `out_at` 0, as many
    target ids follow them."""
    table, pages = table_at.to(tl.pointer_type(tl.int64)), pages_at.to(tl.pointer_type(tl.int64))
    row = first_row + tl.program_id(0)
    entry, slot = table + row // count * 4, row % count
    words = tl.multiple_of(tl.load(entry + 1), 2)
    if out_at == 0:
        base, position = tl.load(entry + 3), tl.load(pages + count + slot) * words
    else:
        first = table + first_row // count * 4
        origin = tl.load(first + 2) * count + first_row % count * tl.load(first + 1)
        base, position = out_at.to(tl.int64), tl.load(entry + 2) * count + slot * words - origin
    source = tl.load(entry).to(tl.pointer_type(tl.int64)) + tl.load(pages + slot) * words
    target = base.to(tl.pointer_type(tl.int64)) + position
    source, target = tl.multiple_of(source, 16), tl.multiple_of(target, 16)
    for start in range(0, words, _BLOCK_WORDS):
        at = start + tl.arange(0, _BLOCK_WORDS)
        # Read once: leave the cache to the model.
        values = tl.load(source + at, mask=at < words, eviction_policy="evict_first")
        tl.store(target + at, values, mask=at < words)
