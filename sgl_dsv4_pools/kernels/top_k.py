"""Exact top-k of indexer scores, a tile of keys at a time.

Of equal scores, the earlier key wins. A selection is in ascending order of key, padded
with -1. Candidates carry a rank: an int32 that is ordered as the fp32 score is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS

_GROUP = tl.constexpr(8)  # keys that share one maximum in the first pass
_NONE = tl.constexpr(-(1 << 31))  # the rank of no key
_PAGE = tl.constexpr(PAGE_KEYS)
_DIRECT_KEYS = 4096  # up to this many are selected in one pass


class Selection(NamedTuple):
    """Where results go: [rows, k] int32 each, rows contiguous. Any may be None."""

    slots: torch.Tensor | None  # page * 64 + offset, through the row's page table
    keys: torch.Tensor | None = None  # positions in the row
    ranks: torch.Tensor | None = None

    def rows(self, rows: slice) -> "Selection":
        return Selection(*(part if part is None else part[rows] for part in self))


def top_k_reference(scores: torch.Tensor, lengths: torch.Tensor, k: int) -> torch.Tensor:
    """scores: [rows, keys]; lengths: [rows]. Returns the keys, [rows, k] int32."""
    width = max(scores.shape[1], k)
    scores = torch.nn.functional.pad(scores, (0, width - scores.shape[1]))
    absent = torch.arange(width, device=scores.device) >= lengths[:, None]
    order = scores.masked_fill(absent, -torch.inf).sort(descending=True, stable=True).indices
    keys = order[:, :k].sort().values
    return keys.masked_fill(keys >= lengths[:, None], -1).int()


def slots_reference(keys: torch.Tensor, page_table: torch.Tensor) -> torch.Tensor:
    pages = page_table.gather(1, keys.clamp(min=0).long() // PAGE_KEYS)
    return torch.where(keys < 0, -1, pages * PAGE_KEYS + keys % PAGE_KEYS)


def select_tiles(
    scores: torch.Tensor,
    first_key: int,
    tile_keys: int,
    lengths: torch.Tensor,
    planes: torch.Tensor,
) -> None:
    """The top k of each tile of `scores`, whose column 0 is key `first_key`.

    planes: [rows, tiles, 2, k] int32, ranks then keys; a tile past a row's end is not written.
    """
    rows, tiles, _, k = planes.shape
    _select_tiles[(rows, tiles)](
        scores,
        scores.stride(0),
        first_key,
        lengths,
        planes,
        planes.stride(0),
        K=k,
        TILE=tile_keys,
        DIRECT=min(tile_keys, _DIRECT_KEYS),
        num_warps=8 if k <= 512 else 16,
        maxnreg=128,  # so that one program's loads overlap another's search
    )


def merge_planes(
    planes: torch.Tensor,
    lengths: torch.Tensor,
    second_key: int,
    plane_keys: int,
    table: torch.Tensor | None,
    out: Selection,
) -> None:
    """The top k of each row's planes, which must be in key order.

    Plane 0 is always written. Plane i starts at key `second_key + (i - 1) * plane_keys`.
    """
    rows, count, _, k = planes.shape
    size = triton.next_power_of_2(count) * k
    _merge_planes[(rows,)](
        planes,
        planes.stride(0),
        count,
        lengths,
        second_key,
        plane_keys,
        *_outputs(table, out),
        K=k,
        SIZE=size,
        num_warps=max(size // 512, 4),
    )


def _outputs(table: torch.Tensor | None, out: Selection) -> list[object]:
    return [
        value for part in (table, *out) for value in (part, 0 if part is None else part.stride(0))
    ]


@triton.jit
def _rank_of(scores):
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # -0 and 0 are one score
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _NONE + 1)


@triton.jit
def _score_of(rank):
    return (rank ^ ((rank >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _choose(ranks, count, K: tl.constexpr):
    """Which of `count` present ranks are the top K, and each one's place among them."""
    low = tl.min(tl.where(ranks == _NONE, 0x7FFFFFFF, ranks))
    high = tl.where(count > K, tl.max(ranks), low)
    step, at_low, past_high = 0, count, 0
    while low < high:
        # Two halvings of the scores' range, then guesses from the counts at its ends: about 8
        # steps. Halving the ranks' range is slower, but always ends.
        guess = (at_low - K).to(tl.float32) / (at_low - past_high).to(tl.float32)
        part = tl.where(step < 2, 0.5, tl.minimum(tl.maximum(guess, 0.05), 0.95))
        by_score = _rank_of((1 - part) * _score_of(low) + part * _score_of(high))
        by_rank = (low >> 1) + (high >> 1) + ((low | high) & 1)
        middle = tl.where((step < 20) & (by_score > low) & (by_score <= high), by_score, by_rank)
        reached = tl.sum((ranks >= middle).to(tl.int32))
        low, at_low = tl.where(reached >= K, middle, low), tl.where(reached >= K, reached, at_low)
        high = tl.where(reached > K, high, tl.where(reached == K, middle, middle - 1))
        past_high = tl.where(reached < K, reached, past_high)
        step += 1
    above, level = ranks > low, ranks == low
    flags = above.to(tl.int32) + (level.to(tl.int32) << 16)
    room = K - tl.sum(above.to(tl.int32))
    so_far = tl.cumsum(flags, 0)
    chosen = above | (level & ((so_far >> 16) <= room))
    return chosen, (so_far & 0xFFFF) + tl.minimum(so_far >> 16, room) - 1


@triton.jit
def _emit(
    ranks, keys, count, row, K: tl.constexpr,
    table, table_stride, slots_out, slots_stride, keys_out, keys_stride, ranks_out, ranks_stride,
):  # fmt: skip
    chosen, place = _choose(ranks, count, K)
    tail = tl.arange(0, K)
    if slots_out is not None:
        pages = tl.load(table + row * table_stride + keys // _PAGE, mask=chosen)
        tl.store(slots_out + row * slots_stride + place, pages * _PAGE + keys % _PAGE, mask=chosen)
        tl.store(slots_out + row * slots_stride + tail, -1, mask=tail >= count)
    if keys_out is not None:
        tl.store(keys_out + row * keys_stride + place, keys, mask=chosen)
        tl.store(keys_out + row * keys_stride + tail, -1, mask=tail >= count)
    if ranks_out is not None:
        tl.store(ranks_out + row * ranks_stride + place, ranks, mask=chosen)
        tl.store(ranks_out + row * ranks_stride + tail, _NONE, mask=tail >= count)


@triton.jit
def _shortlist(scores, count, spare, K: tl.constexpr, TILE: tl.constexpr):
    """The keys of the K groups with the highest maxima, which hold the tile's top K."""
    group = tl.arange(0, TILE // _GROUP)
    best = tl.full((TILE // _GROUP,), -float("inf"), tl.float32)
    for half in tl.static_range(2):  # 16 bytes a thread, so that a maximum crosses no threads
        at = group[:, None] * _GROUP + (half * 4 + tl.arange(0, 4))[None, :]
        values = tl.load(scores + at, mask=(group * _GROUP < count)[:, None])
        best = tl.maximum(best, tl.max(tl.where(at < count, values, -float("inf")), 1))
    groups = tl.cdiv(count, _GROUP)
    chosen, place = _choose(tl.where(group < groups, _rank_of(best), _NONE), groups, K)
    tl.store(spare + place, group, mask=chosen)
    tl.debug_barrier()
    at = tl.arange(0, K * _GROUP)
    listed = at // _GROUP < groups
    keys = tl.load(spare + at // _GROUP, mask=listed) * _GROUP + at % _GROUP
    present = listed & (keys < count)
    ranks = tl.where(present, _rank_of(tl.load(scores + keys, mask=present)), _NONE)
    return ranks, keys, tl.sum(present.to(tl.int32))


@triton.jit(do_not_specialize=["first_key"])
def _select_tiles(
    scores, scores_stride, first_key, lengths, planes, planes_stride,
    K: tl.constexpr, TILE: tl.constexpr, DIRECT: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length, start = tl.load(lengths + row), first_key + tile * TILE
    if (start >= length) & (start > 0):
        return
    count = tl.minimum(length - start, TILE)
    scores += row * scores_stride + tile * TILE
    plane = planes + row * planes_stride + tile * 2 * K
    if count <= DIRECT:
        at = tl.arange(0, DIRECT)
        near = tl.where(at < count, _rank_of(tl.load(scores + at, mask=at < count)), _NONE)
        _emit(near, start + at, count, 0, K, None, 0, None, 0, plane + K, 0, plane, 0)
    elif TILE > DIRECT:
        ranks, keys, listed = _shortlist(scores, count, plane + K, K, TILE)
        _emit(ranks, start + keys, listed, 0, K, None, 0, None, 0, plane + K, 0, plane, 0)


@triton.jit(do_not_specialize=["count", "second_key", "plane_keys", "table_stride"])
def _merge_planes(
    planes, planes_stride, count, lengths, second_key, plane_keys,
    table, table_stride, slots_out, slots_stride, keys_out, keys_stride, ranks_out, ranks_stride,
    K: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    later = tl.cdiv(tl.maximum(tl.load(lengths + row) - second_key, 0), plane_keys)
    at = tl.arange(0, SIZE)
    written = at < tl.minimum(1 + later, count) * K
    source = planes + row * planes_stride + at // K * 2 * K + at % K
    ranks, keys = tl.load(source, mask=written, other=_NONE), tl.load(source + K, mask=written)
    total = tl.sum((ranks != _NONE).to(tl.int32))
    _emit(
        ranks, keys, total, row, K, table, table_stride,
        slots_out, slots_stride, keys_out, keys_stride, ranks_out, ranks_stride,
    )  # fmt: skip
