"""Bring records, or whole pages, from the ranks that hold them into a slab laid out as a pool."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.kernels.records import page_and_place, record_planes
from sgl_dsv4_pools.kernels.shard_select import TopKIndices

_PAGE, _RECORDS, _PIECE_WORDS = tl.constexpr(PAGE_KEYS), tl.constexpr(16), tl.constexpr(1024)


def fetch_records_reference(
    pools: Sequence[torch.Tensor],
    widths: tuple[int, int],
    slots: torch.Tensor,
    group: int,
    slab: torch.Tensor,
) -> torch.Tensor:
    """`widths` are those of `record_planes`.

    Returns each entry's place in the slab. A record that several of a request's `group` rows
    select moves once, for the first of them.
    """
    by_request = slots.reshape(-1, group * slots.shape[1]).long()
    first = (by_request[:, :, None] == by_request[:, None]).int().argmax(2)
    starts = torch.arange(0, slots.numel(), by_request.shape[1], device=slots.device)
    places = (starts[:, None] + first).masked_fill(by_request < 0, -1)
    for rank, pool in enumerate(pools):
        shard = PageShard(rank, len(pools))
        held = (by_request >= 0) & shard.owns(by_request // PAGE_KEYS)
        at, to = page_and_place(shard.local_slots(by_request[held])), page_and_place(places[held])
        sources, targets = record_planes(pool, widths), record_planes(slab, widths)
        for source, target in zip(sources, targets, strict=True):
            target.records[to] = source.records[at]
    return places.view_as(slots).int()


def fetch_records(
    pools_at: torch.Tensor,
    widths: tuple[int, int],
    top_k: TopKIndices,
    group: int,
    slab: torch.Tensor,
    places: torch.Tensor,
) -> None:
    """The same by each pool's address. It writes the places into `places`."""
    rows, k = top_k.keys.shape
    values, scales = (width // 8 for width in widths)
    _fetch_records[(rows, k // _RECORDS.value)](
        *(pools_at, len(pools_at), *top_k, group, slab.view(torch.int64), places, places.stride(0)),
        K=k,
        STEPS=k.bit_length() - 1,
        EARLIER=triton.next_power_of_2(group),
        PAGE_WORDS=slab.stride(0) // 8,
        VALUES=values,
        SCALES=scales,
        VALUE_LANES=triton.next_power_of_2(values),
        SCALE_LANES=triton.next_power_of_2(max(scales, 1)),
    )


def fetch_pages_reference(pools: Sequence[torch.Tensor], pages: torch.Tensor) -> torch.Tensor:
    local = PageShard(0, len(pools)).local(pages)
    every = torch.stack([pool[local] for pool in pools])
    return every[pages % len(pools), torch.arange(len(pages), device=pages.device)]


def fetch_pages(pools_at: torch.Tensor, pages: torch.Tensor, out: torch.Tensor) -> None:
    words = out.shape[1] // 8
    grid = (len(pages), triton.cdiv(words, _PIECE_WORDS.value))
    _fetch_pages[grid](pools_at, len(pools_at), pages, out.view(torch.int64), WORDS=words)


@triton.jit
def _page_at(pools_at, world, page, WORDS: tl.constexpr):
    pool = tl.load(pools_at + page % world).to(tl.pointer_type(tl.int64))
    return pool + ((page + world - 1) // world).to(tl.int64) * WORDS


@triton.jit(do_not_specialize=["world"], do_not_specialize_on_alignment=["pools_at", "pages"])
def _fetch_pages(pools_at, world, pages, out, WORDS: tl.constexpr):
    at = tl.program_id(0).to(tl.int64)
    word = tl.program_id(1) * _PIECE_WORDS + tl.arange(0, _PIECE_WORDS)
    source = _page_at(pools_at, world, tl.load(pages + at), WORDS)
    tl.store(out + at * WORDS + word, tl.load(source + word, word < WORDS), word < WORDS)


@triton.jit
def _move(source, at, target, to, moves, WORDS: tl.constexpr, LANES: tl.constexpr):
    word = tl.arange(0, LANES)[None, :]
    mask = moves[:, None] & (word < WORDS)
    values = tl.load((source + at * WORDS)[:, None] + word, mask)
    tl.store((target + to * WORDS)[:, None] + word, values, mask)


@triton.jit(do_not_specialize=["world", "group"], do_not_specialize_on_alignment=["pools_at"])
def _fetch_records(
    pools_at, world, keys, slots, group, slab, places, places_stride,
    K: tl.constexpr, STEPS: tl.constexpr, EARLIER: tl.constexpr, PAGE_WORDS: tl.constexpr,
    VALUES: tl.constexpr, SCALES: tl.constexpr,
    VALUE_LANES: tl.constexpr, SCALE_LANES: tl.constexpr,
):  # fmt: skip
    row, at = tl.program_id(0), tl.program_id(1) * _RECORDS + tl.arange(0, _RECORDS)
    own = row * K + at
    slot, place = tl.load(slots + own), own
    if row % group > 0:
        # A binary search in each of the request's earlier rows, all at once.
        key = tl.load(keys + own)[None, :]
        earlier = tl.minimum(row - row % group + tl.arange(0, EARLIER), row)
        found = earlier[:, None] * K + tl.zeros((1, _RECORDS), tl.int32)
        for step in tl.static_range(STEPS):
            half = K >> (step + 1)
            found += tl.where(tl.load(keys + found + half) <= key, half, 0)
        place = tl.min(tl.where(tl.load(slots + found) == slot[None, :], found, own[None, :]), 0)
    tl.store(places + row * places_stride + at, tl.where(slot >= 0, place, -1))
    moves, slot = (slot >= 0) & (place == own), tl.maximum(slot, 0)
    source = _page_at(pools_at, world, slot // _PAGE, PAGE_WORDS)
    target = slab + (own // _PAGE).to(tl.int64) * PAGE_WORDS
    _move(source, slot % _PAGE, target, own % _PAGE, moves, VALUES, VALUE_LANES)
    if SCALES > 0:
        source, target = source + _PAGE * VALUES, target + _PAGE * VALUES
        _move(source, slot % _PAGE, target, own % _PAGE, moves, SCALES, SCALE_LANES)
