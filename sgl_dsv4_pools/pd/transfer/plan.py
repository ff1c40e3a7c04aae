"""Which pages go zero-copy and which are gathered.

Plain Python: numpy gives up the GIL for any work on more than 500 numbers.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple


class CostModel(NamedTuple):
    """What a link charges for a chunk, in microseconds."""

    write_us: float
    gather_us: float  # if it gathers at all
    pack_us_per_mb: float  # beyond moving the bytes
    wire_us_per_mb: float = 5.0
    chunk_us: float = 200.0


class PagePairs(NamedTuple):
    """Page `source[i]` of prefill goes to page `target[i]` of decode."""

    source: list[int]
    target: list[int]


class Entries(NamedTuple):
    """The address of each entry's page 0 on either side, and its bytes a page."""

    sources: Sequence[int]
    targets: Sequence[int]
    page_bytes: Sequence[int]


# Contiguous on both sides: its first page on prefill, its first on decode, and its length.
Run = tuple[int, int, int]


class WritePlan(NamedTuple):
    direct: list[Run]
    gathered: list[Run]
    saving_us: float = 0.0

    def page_counts(self) -> list[int]:
        return [sum([run[2] for run in runs]) for runs in (self.direct, self.gathered)]

    def writes_an_entry(self) -> int:
        """But for the few that the staging buffer's end adds."""
        return len(self.direct) + len(self.gathered) - sum(_joins(self.gathered))


def runs_of(pages: PagePairs) -> list[Run]:
    source, target = pages
    steps = enumerate(zip(source, source[1:], target, target[1:], strict=False), 1)
    starts = [at for at, (a, b, c, d) in steps if b - a != 1 or d - c != 1]
    spans = pairwise([0, *starts, len(source)] if source else ())
    return [(source[start], target[start], stop - start) for start, stop in spans]


def runs_of_pages(pages: list[int]) -> list[Run]:
    """From a buffer that holds them end to end."""
    return runs_of(PagePairs(list(range(len(pages))), pages))


def pages_of(runs: Iterable[Run]) -> PagePairs:
    sources: list[int] = []
    targets: list[int] = []
    for source, target, length in runs:
        sources += range(source, source + length)
        targets += range(target, target + length)
    return PagePairs(sources, targets)


def plan_runs(runs: list[Run], page_bytes: Sequence[int], cost: CostModel) -> WritePlan:
    """Gather the runs whose writes cost more than packing them would.

    A run costs one write an entry. Packing joins runs only where they are neighbours on decode,
    so a lone run is never gathered.
    """
    run_us, page_us = cost.write_us * len(page_bytes), sum(page_bytes) * cost.pack_us_per_mb / 1e6
    if (len(runs) - 1) * run_us <= cost.gather_us:
        return WritePlan(runs, [])
    groups: list[list[Run]] = []  # of neighbours worth packing, which go as one write an entry
    was_worth_packing = False
    for run, (joins, is_joined) in zip(runs, pairwise([False, *_joins(runs), False]), strict=True):
        writes_saved = (joins, is_joined).count(True)  # one for each neighbour that it touches
        is_worth_packing = run[2] * page_us < writes_saved * run_us
        if joins and is_worth_packing and was_worth_packing:
            groups[-1].append(run)
        else:
            groups.append([run])
        was_worth_packing = is_worth_packing
    direct: list[Run] = []
    gathered: list[Run] = []
    saving_us = -cost.gather_us
    for group in groups:
        gain_us = (len(group) - 1) * run_us - sum([run[2] for run in group]) * page_us
        (gathered if gain_us > 0 else direct).extend(group)
        saving_us += max(gain_us, 0)
    return WritePlan(direct, gathered, saving_us) if saving_us > 0 else WritePlan(runs, [])


def batch_cuts(page_bytes: Sequence[int], count: int, staging_bytes: int) -> list[int]:
    """The gathered stream of `count` pages (see `kernels.gather`) in batches that fit staging:
    the first row of each, then the row past the last.

    Only the entry that crosses the buffer's end is split. So a bounded buffer adds at most one
    write a batch to what an unbounded one needs.
    """
    if max(page_bytes) > staging_bytes:
        raise ValueError(
            f"a page of {max(page_bytes):,} B does not fit staging of {staging_bytes:,} B"
        )
    entry_starts = [before * count for before in accumulate(page_bytes, initial=0)]
    cuts, position = [0], 0
    while position + staging_bytes < entry_starts[-1]:
        entry = bisect_right(entry_starts, position + staging_bytes) - 1
        page = (position + staging_bytes - entry_starts[entry]) // page_bytes[entry]
        cuts.append(entry * count + page)
        position = entry_starts[entry] + page * page_bytes[entry]
    return [*cuts, len(page_bytes) * count]


def _joins(runs: Sequence[Run]) -> list[bool]:
    """For each but the first, whether it follows the one before it on decode."""
    return [target + length == run[1] for (_, target, length), run in pairwise(runs)]
