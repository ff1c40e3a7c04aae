"""The writes that send a chunk's pages.

Plain Python: numpy gives up the GIL for any work on more than 500 numbers.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.pd.transfer.plan import Entries, Run, runs_of_pages

Devices = tuple[int, int]  # of the source and the target, as the backend numbers them


class Writes(NamedTuple):
    """Write `i` moves `lengths[i]` bytes from the address `sources[i]` to `targets[i]`."""

    sources: list[int]
    targets: list[int]
    lengths: list[int]

    @classmethod
    def none(cls) -> "Writes":
        return cls([], [], [])

    def extend(self, more: "Writes") -> None:
        for ours, theirs in zip(self, more, strict=True):
            ours += theirs

    def in_batches(self, max_writes: int | None) -> Iterator["Writes"]:
        step = max_writes or len(self.lengths) or 1
        for first in range(0, len(self.lengths), step):
            yield Writes(*(column[first : first + step] for column in self))


def direct_writes(entries: Entries, runs: Sequence[Run]) -> Writes:
    """One for each entry and run."""
    sources, targets, sizes = entries
    return Writes(
        [at + run[0] * size for at, size in zip(sources, sizes, strict=True) for run in runs],
        [at + run[1] * size for at, size in zip(targets, sizes, strict=True) for run in runs],
        [run[2] * size for size in sizes for run in runs],
    )


class PackedStream:
    """The pages `targets` of every entry, in the order in which `kernels.gather` packs them."""

    def __init__(self, entries: Entries, targets: list[int]) -> None:
        self._entries, self._count = entries, len(targets)
        self._runs = runs_of_pages(targets)

    def writes(self, rows: range, packed_at: int) -> Writes:
        """The fewest that send `rows`, which lie end to end from the address `packed_at`."""
        writes, count = Writes.none(), self._count
        for entry in range(rows.start // count, (rows.stop - 1) // count + 1):
            first, stop = max(rows.start - entry * count, 0), min(rows.stop - entry * count, count)
            runs = self._runs if stop - first == count else _clipped(self._runs, first, stop)
            size, target = self._entries.page_bytes[entry], self._entries.targets[entry]
            source = packed_at - first * size
            writes.sources.extend([source + run[0] * size for run in runs])
            writes.targets.extend([target + run[1] * size for run in runs])
            writes.lengths.extend([run[2] * size for run in runs])
            packed_at += (stop - first) * size
        return writes


def _clipped(runs: Sequence[Run], first: int, stop: int) -> list[Run]:
    """Their parts whose sources lie from `first` up to `stop`."""
    clipped = []
    for source, target, length in runs:
        start, end = max(source, first), min(source + length, stop)
        if start < end:
            clipped.append((start, target + start - source, end - start))
    return clipped
