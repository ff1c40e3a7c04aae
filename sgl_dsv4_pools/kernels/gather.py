"""Pack scattered pages of many buffers into one contiguous stream.

The stream is entry-major: every page of entry 0 in the order asked, then entry 1, and
so on. With n pages, row `e * n + j` is page j of entry e. One call packs a span of rows.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

ALIGNMENT_BYTES = 16
_WORD_BYTES = 8
_BLOCK_WORDS = 1024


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


def entry_table(entries: Sequence[torch.Tensor]) -> torch.Tensor:
    """[entries, 3] int64 on their device: address, words a page, words a page of earlier ones."""
    for entry in entries:
        if entry.data_ptr() % ALIGNMENT_BYTES or entry.shape[1] % ALIGNMENT_BYTES:
            raise ValueError(
                f"pages must be aligned to {ALIGNMENT_BYTES} B, got {entry.shape[1]} B a page "
                f"at {entry.data_ptr():#x}"
            )
    words = [entry.shape[1] // _WORD_BYTES for entry in entries]
    addresses = [entry.data_ptr() for entry in entries]
    table = list(zip(addresses, words, accumulate(words, initial=0), strict=False))
    return torch.tensor(table, dtype=torch.int64, device=entries[0].device)


def gather_rows(table: torch.Tensor, pages: torch.Tensor, rows: range, out: torch.Tensor) -> None:
    """As the reference, on the current stream. The caller has checked the page ids."""
    _gather_rows[(len(rows),)](table, pages, out, len(pages), rows.start, _BLOCK_WORDS)


# Unspecialised, so that the one build at start-up serves every request.
@triton.jit(do_not_specialize=["count", "first_row"])
def _gather_rows(table, pages, out, count, first_row, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    first = table + first_row // count * 3
    origin = tl.load(first + 2) * count + first_row % count * tl.load(first + 1)

    row = first_row + tl.program_id(0)
    entry, slot = table + row // count * 3, row % count
    words = tl.multiple_of(tl.load(entry + 1), 2)
    position = tl.load(entry + 2) * count + slot * words - origin
    source = tl.load(entry).to(tl.pointer_type(tl.int64)) + tl.load(pages + slot) * words
    target = out.to(tl.pointer_type(tl.int64)) + position
    source, target = tl.multiple_of(source, 16), tl.multiple_of(target, 16)
    for start in range(0, words, BLOCK):
        at = start + tl.arange(0, BLOCK)
        # Read once: leave the cache to the model.
        values = tl.load(source + at, mask=at < words, eviction_policy="evict_first")
        tl.store(target + at, values, mask=at < words)
