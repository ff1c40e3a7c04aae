"""Pack scattered pages of many buffers into one contiguous stream.

The stream is entry-major: every page of entry 0 in the order asked, then entry 1, and
so on. With n pages, row `e * n + j` is page j of entry e. One call packs a span of rows.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.kernels.launch import DirectLaunch

ALIGNMENT_BYTES = 16
_WORD_BYTES = 8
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


class RowGather:
    """The same on a GPU, for fixed entries."""

    def __init__(self, entries: Sequence[torch.Tensor]) -> None:
        for entry in entries:
            if entry.data_ptr() % ALIGNMENT_BYTES or entry.shape[1] % ALIGNMENT_BYTES:
                raise ValueError(
                    f"pages must be aligned to {ALIGNMENT_BYTES} B, got {entry.shape[1]} B a page "
                    f"at {entry.data_ptr():#x}"
                )
        words = [entry.shape[1] // _WORD_BYTES for entry in entries]
        addresses = [entry.data_ptr() for entry in entries]
        # For each entry: its address, its words a page, and those of all entries before it.
        table = list(zip(addresses, words, accumulate(words, initial=0), strict=False))
        self._table = torch.tensor(table, dtype=torch.int64, device=entries[0].device)
        self._launch = DirectLaunch(_gather_rows)

    def __call__(
        self, pages: int, count: int, rows: range, out: int, stream: int | None = None
    ) -> None:
        """`pages` is the address of `count` checked int64 ids; `out` is an aligned address."""
        table = self._table.data_ptr()
        self._launch(len(rows), table, pages, out, count, rows.start, stream=stream)


# Unspecialised, so that the one build serves every call.
@triton.jit(do_not_specialize=["table_at", "pages_at", "out_at", "count", "first_row"])
def _gather_rows(
    table_at: tl.uint64,
    pages_at: tl.uint64,
    out_at: tl.uint64,
    count: tl.int32,
    first_row: tl.int32,
) -> None:
    table, pages = table_at.to(tl.pointer_type(tl.int64)), pages_at.to(tl.pointer_type(tl.int64))
    first = table + first_row // count * 3
    origin = tl.load(first + 2) * count + first_row % count * tl.load(first + 1)

    row = first_row + tl.program_id(0)
    entry, slot = table + row // count * 3, row % count
    words = tl.multiple_of(tl.load(entry + 1), 2)
    position = tl.load(entry + 2) * count + slot * words - origin
    source = tl.load(entry).to(tl.pointer_type(tl.int64)) + tl.load(pages + slot) * words
    target = out_at.to(tl.pointer_type(tl.int64)) + position
    source, target = tl.multiple_of(source, 16), tl.multiple_of(target, 16)
    for start in range(0, words, _BLOCK_WORDS):
        at = start + tl.arange(0, _BLOCK_WORDS)
        # Read once: leave the cache to the model.
        values = tl.load(source + at, mask=at < words, eviction_policy="evict_first")
        tl.store(target + at, values, mask=at < words)
