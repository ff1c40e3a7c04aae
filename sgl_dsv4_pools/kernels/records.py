"""Move chosen fixed-width records between pages that are known by address, a peer's too.

A record id is an int64: the number of its source, shifted past its slot there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.kernels.scores import multiprocessors

SLOT_BITS = 40
_PROGRAMS_AN_SM = 4
_SLOT_BITS, _PAGE = tl.constexpr(SLOT_BITS), tl.constexpr(PAGE_KEYS)
_RECORDS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)
_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


class Plane(NamedTuple):
    """One field of the 64 records in each row of `pages`, a [pages, bytes a page] uint8 tensor."""

    pages: torch.Tensor
    width: int  # bytes
    offset: int = 0  # of a page's first record
    stride: int | None = None  # from one record to the next; by default `width`

    @property
    def records(self) -> torch.Tensor:
        """A [pages, 64, width] view."""
        shape = (len(self.pages), PAGE_KEYS, self.width)
        strides = (self.pages.stride(0), self.stride or self.width, 1)
        return self.pages.as_strided(shape, strides, self.pages.storage_offset() + self.offset)


def record_planes(pages: torch.Tensor, widths: tuple[int, int]) -> list[Plane]:
    """SGLang's c4 pages: 64 values of the first width, then 64 scales if the second is not 0."""
    value_bytes, scale_bytes = widths
    planes = [Plane(pages, value_bytes)]
    if scale_bytes:
        planes.append(Plane(pages, scale_bytes, offset=PAGE_KEYS * value_bytes))
    return planes


def page_and_place(slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An index into a plane's `records`."""
    return slots // PAGE_KEYS, slots % PAGE_KEYS


class MoveJob(NamedTuple):
    """Addresses. The records of `ids[*start : *stop]` go to `target`, from its first slot on."""

    ids: int
    start: int
    stop: int
    target: int


def move_records_reference(source: Plane, slots: torch.Tensor, target: Plane) -> None:
    places = torch.arange(len(slots), device=slots.device)
    target.records[page_and_place(places)] = source.records[page_and_place(slots)]


class RecordMove:
    """The same for several planes, sources and jobs in one launch.

    `source` and `target` give the planes' shapes. `target`'s lie in one allocation, and each
    job's target is another like it. Nothing moves while the int64 at `halt` is not 0.
    """

    def __init__(
        self, source: Sequence[Plane], target: Sequence[Plane], jobs: Sequence[MoveJob], halt: int
    ) -> None:
        device = target[0].pages.device
        pairs = [(a.records, b.records) for a, b in zip(source, target, strict=True)]
        # Each plane's width, its strides on both sides, and its offset in the target.
        shapes = [
            (a.shape[2], *a.stride()[:2], *b.stride()[:2], b.storage_offset()) for a, b in pairs
        ]
        offsets = (a.storage_offset() for a, _ in pairs)
        self._word_bytes = math.gcd(8, *offsets, *(size for shape in shapes for size in shape))
        self._shapes = torch.tensor(shapes, device=device) // self._word_bytes
        self._jobs, self._halt = torch.tensor(jobs, device=device), halt
        programs = _PROGRAMS_AN_SM * multiprocessors(device)
        self._grid = (max(programs // len(jobs), 1), len(jobs), len(shapes))

    def __call__(self, sources: torch.Tensor) -> None:
        """sources: [sources, planes] int64, the address of each one's first record."""
        _move_records[self._grid](
            sources, self._shapes, self._jobs, self._halt, WORD=_WORDS[self._word_bytes]
        )


@triton.jit
def _words_at(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit(do_not_specialize=["halt"], do_not_specialize_on_alignment=["sources"])
def _move_records(sources, shapes, jobs, halt: tl.uint64, WORD: tl.constexpr):
    job, plane = jobs + tl.program_id(1) * 4, tl.program_id(2)
    if tl.load(_words_at(halt)) == 0:
        picks, shape = _words_at(tl.load(job)), shapes + plane * 6
        start = tl.load(_words_at(tl.load(job + 1)))
        count = tl.load(_words_at(tl.load(job + 2))) - start
        targets = tl.load(job + 3).to(tl.pointer_type(WORD)) + tl.load(shape + 5)
        width, first = tl.load(shape), tl.program_id(0).to(tl.int64) * _RECORDS
        while first < count:
            at = first + tl.arange(0, _RECORDS)
            pick = tl.load(picks + start + at, mask=at < count, other=0)
            slot = pick - (pick >> _SLOT_BITS << _SLOT_BITS)
            base = tl.load(sources + (pick >> _SLOT_BITS) * tl.num_programs(2) + plane)
            source = base.to(tl.pointer_type(WORD))
            source += slot // _PAGE * tl.load(shape + 1) + slot % _PAGE * tl.load(shape + 2)
            target = targets + at // _PAGE * tl.load(shape + 3) + at % _PAGE * tl.load(shape + 4)
            for column in range(0, width.to(tl.int32), _COLUMNS):
                word = (column + tl.arange(0, _COLUMNS))[None, :]
                mask = (at < count)[:, None] & (word < width)
                tl.store(target[:, None] + word, tl.load(source[:, None] + word, mask), mask)
            first += tl.num_programs(0) * _RECORDS
