"""Which pages go zero-copy and which are gathered, and the writes that follow. Pure numpy."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]
Writes = npt.NDArray[np.int64]  # [n, 3]: source address, target address, bytes


class CostModel(NamedTuple):
    """What a link charges for a chunk, in microseconds."""

    write_us: float
    gather_us: float  # if it gathers at all
    pack_us_per_mb: float  # beyond moving the bytes
    wire_us_per_mb: float = 5.0
    chunk_us: float = 200.0


class PagePairs(NamedTuple):
    """Page `source[i]` of prefill goes to page `target[i]` of decode."""

    source: Ints
    target: Ints


class WritePlan(NamedTuple):
    direct: PagePairs
    gathered: PagePairs
    saving_us: float


class Entries(NamedTuple):
    """The address of each entry's page 0 on either side, and its bytes a page."""

    sources: Ints
    targets: Ints
    page_bytes: Ints


class Staged(NamedTuple):
    """The gathered stream in batches, a slot's worth each. Both lists end with the total."""

    first_rows: list[int]
    first_writes: list[int]
    writes: Writes


NO_PAGES = PagePairs(np.empty(0, np.int64), np.empty(0, np.int64))


def plan_pages(pages: PagePairs, page_bytes: Ints, cost: CostModel) -> WritePlan:
    """Gather the runs whose writes cost more than packing them would.

    A run is contiguous on both sides and costs one write an entry. Packing joins runs
    only where they are neighbours on decode, so a lone run is never gathered.
    """
    all_direct = WritePlan(pages, NO_PAGES, 0.0)
    if len(pages.source) < 2:
        return all_direct
    target_breaks = _breaks(pages.target)
    starts = (_breaks(pages.source) | target_breaks).nonzero()[0]
    run_us = cost.write_us * len(page_bytes)
    if (len(starts) - 1) * run_us <= cost.gather_us:
        return all_direct
    page_us = int(page_bytes.sum()) * cost.pack_us_per_mb / 1e6
    lengths = _lengths(starts, len(pages.source))
    joins_previous = np.zeros(len(starts) + 1, bool)
    joins_previous[:-1] = ~target_breaks[starts]
    joins = joins_previous[:-1].astype(np.int64) + joins_previous[1:]
    worth_packing = lengths * page_us < joins * run_us

    # Neighbours worth packing form a group, which goes as one write an entry.
    continues = np.zeros(len(starts), bool)
    continues[1:] = worth_packing[1:] & worth_packing[:-1] & joins_previous[1:-1]
    group = (~continues).cumsum() - 1
    group_saving_us = np.bincount(group, weights=continues * run_us - lengths * page_us)
    pays = group_saving_us > 0
    saving_us = float(group_saving_us[pays].sum()) - cost.gather_us
    if saving_us <= 0:
        return all_direct
    if pays.all():
        return WritePlan(NO_PAGES, pages, saving_us)
    chosen = pays[group].repeat(lengths)
    return WritePlan(
        direct=PagePairs(pages.source[~chosen], pages.target[~chosen]),
        gathered=PagePairs(pages.source[chosen], pages.target[chosen]),
        saving_us=saving_us,
    )


def direct_writes(pages: PagePairs, entries: Entries) -> Writes:
    """One zero-copy write a run and entry."""
    starts = _run_starts(pages)
    size = entries.page_bytes[:, None]
    writes = np.empty((len(size), len(starts), 3), np.int64)
    writes[..., 0] = entries.sources[:, None] + pages.source[starts] * size
    writes[..., 1] = entries.targets[:, None] + pages.target[starts] * size
    writes[..., 2] = _lengths(starts, len(pages.source)) * size
    return writes.reshape(-1, 3)


def count_writes(plan: WritePlan, num_entries: int) -> int:
    """But for the few that a slot's end adds."""
    runs = len(_run_starts(plan.direct)) + np.count_nonzero(_breaks(plan.gathered.target))
    return int(runs) * num_entries


def staged_batches(
    pages: PagePairs, entries: Entries, slots: Sequence[int], slot_bytes: int
) -> Staged:
    """The gathered stream (see `kernels.gather`), cut to take turns at the addresses `slots`.

    Entries go whole and in order, and only the one that crosses a slot's end is split.
    So a bounded buffer adds at most one write a batch to what an unbounded one needs.
    """
    count, size = len(pages.source), entries.page_bytes
    sizes = size.tolist()
    entry_starts = [before * count for before in accumulate(sizes, initial=0)]
    cuts = _batch_cuts(entry_starts, sizes, count, slot_bytes)
    target_runs = _breaks(pages.target).nonzero()[0]
    run_rows = (np.arange(len(size))[:, None] * count + target_runs).ravel()
    rows = np.concatenate((run_rows, cuts[:-1]))
    rows.sort()
    rows = rows[_lengths(rows, cuts[-1]) > 0]  # a cut may fall where a run starts anyway
    entry, page = np.divmod(rows, count)

    writes = np.empty((len(rows), 3), np.int64)
    writes[:, 0] = np.array(entry_starts)[entry] + page * size[entry]
    writes[:, 1] = entries.targets[entry] + pages.target[page] * size[entry]
    writes[:, 2] = _lengths(writes[:, 0], entry_starts[-1])
    bounds = rows.searchsorted(cuts)
    shifts = np.resize(slots, len(bounds) - 1) - writes[bounds[:-1], 0]
    writes[:, 0] += shifts.repeat(bounds[1:] - bounds[:-1])
    return Staged(cuts, bounds.tolist(), writes)


def _batch_cuts(entry_starts: list[int], size: list[int], count: int, slot: int) -> list[int]:
    """The first row of each batch, then the row past the last."""
    if max(size) > slot:
        raise ValueError(f"a page of {max(size):,} B does not fit a slot of {slot:,} B")
    cuts, position = [0], 0
    while position + slot < entry_starts[-1]:
        entry = bisect_right(entry_starts, position + slot) - 1
        page = (position + slot - entry_starts[entry]) // size[entry]
        cuts.append(entry * count + page)
        position = entry_starts[entry] + page * size[entry]
    return [*cuts, len(size) * count]


def _breaks(page_ids: Ints) -> npt.NDArray[np.bool_]:
    breaks = np.empty(len(page_ids), bool)
    breaks[:1], breaks[1:] = True, page_ids[1:] != page_ids[:-1] + 1
    return breaks


def _run_starts(pages: PagePairs) -> Ints:
    return (_breaks(pages.source) | _breaks(pages.target)).nonzero()[0]


def _lengths(starts: Ints, end: int) -> Ints:
    ends = np.empty_like(starts)
    ends[:-1], ends[-1:] = starts[1:], end
    return ends - starts
