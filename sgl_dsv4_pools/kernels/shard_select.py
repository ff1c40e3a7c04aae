"""The top k of a row's keys, where each rank holds some of its pages.

Each rank puts its own top k into an outbox as candidates, and after a barrier merges all ranks'.
A candidate is an int64: its score's rank (see `top_k`), above its key counted down. So they order
as the indexer does, the earlier of two equal keys first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.kernels.top_k import _NONE, _choose, _rank_of, slots_reference

NO_KEY = (1 << 31) - 1
_NO_KEY, _PAGE, _COLUMNS = tl.constexpr(NO_KEY), tl.constexpr(PAGE_KEYS), tl.constexpr(1024)


class OwnPages(NamedTuple):
    """Each row's pages that one rank holds, in order. int32; past a row's own, 0."""

    table: torch.Tensor  # [rows, width]: where it keeps them
    columns: torch.Tensor  # [rows, width]: their places in the row
    lengths: torch.Tensor  # [rows]: the keys in them that the row may see


class TopKIndices(NamedTuple):
    """[rows, k] int32 each, in order of key."""

    keys: torch.Tensor  # padded with `NO_KEY`
    slots: torch.Tensor  # as in a replicated pool; padded with -1


def own_pages_reference(table: torch.Tensor, lengths: torch.Tensor, shard: PageShard) -> OwnPages:
    columns = torch.arange(table.shape[1], device=table.device).expand_as(table)
    visible_keys = (lengths[:, None] - columns * PAGE_KEYS).clamp(0, PAGE_KEYS)
    own_keys = visible_keys.masked_fill(~shard.owns(table), 0)
    is_unused = own_keys == 0
    order = is_unused.int().argsort(stable=True)

    def own_first(values: torch.Tensor) -> torch.Tensor:
        return values.masked_fill(is_unused, 0).gather(1, order).int()

    return OwnPages(own_first(shard.local(table)), own_first(columns), own_keys.sum(1).int())


def own_pages(table: torch.Tensor, lengths: torch.Tensor, shard: PageShard) -> OwnPages:
    rows, width = table.shape
    own_table, own_columns = table.new_zeros((2, rows, width))
    own = OwnPages(own_table, own_columns, torch.empty_like(lengths))
    _own_pages[(rows,)](table, table.stride(0), lengths, *own, width, *shard)
    return own


def candidates_reference(ranks: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[rows, k] each. `keys` are positions in the whole row, and are padded with -1."""
    candidates = (ranks.long() << 32) + (NO_KEY - keys.long())
    return candidates.masked_fill(keys < 0, _NONE.value << 32)


def write_candidates(
    values: torch.Tensor,
    keys: torch.Tensor,
    columns: torch.Tensor,
    outboxes: torch.Tensor,
    barrier_count_at: int,
) -> None:
    """`keys` count among a rank's own. `values` are their ranks, or all of the rows' fp32 scores.

    `outboxes` is [2, rows, k]. They take turns by the count of barriers, so that a rank which is
    ahead does not overwrite what another is still reading.
    """
    rows, k = keys.shape
    _write_candidates[(rows,)](
        *(values, values.stride(0), keys, columns, columns.stride(0)),
        *(outboxes, outboxes.stride(0), barrier_count_at),
        K=k,
        SCORES=values.is_floating_point(),
    )


def merge_candidates_reference(candidates: torch.Tensor, table: torch.Tensor) -> TopKIndices:
    """`candidates` is [ranks, rows, k]."""
    k = candidates.shape[2]
    best = candidates.transpose(0, 1).flatten(1).topk(k, sorted=False).values
    keys = (NO_KEY - (best & NO_KEY)).int().sort().values
    return TopKIndices(keys, slots_reference(keys.masked_fill(keys == NO_KEY, -1), table))


def merge_candidates(
    outboxes_at: torch.Tensor,
    box_words: int,
    barrier_count_at: int,
    table: torch.Tensor,
    out: TopKIndices,
) -> None:
    """After the barrier that followed their writing. `outboxes_at` has each rank's address."""
    (rows, k), world = out.keys.shape, len(outboxes_at)
    size = triton.next_power_of_2(world) * k
    _merge_candidates[(rows,)](
        *(outboxes_at, world, box_words, barrier_count_at, table, table.stride(0), *out),
        K=k,
        SIZE=size,
        num_warps=min(max(size // 512, 4), 16),
    )


@triton.jit(do_not_specialize=["stride", "width", "rank", "world"])
def _own_pages(table, stride, lengths, own_table, own_columns, own_lengths, width, rank, world):
    row = tl.program_id(0).to(tl.int64)
    length, count, seen, first = tl.load(lengths + row), 0, 0, 0
    stop = tl.minimum(tl.cdiv(length, _PAGE), width)
    while first < stop:
        column = first + tl.arange(0, _COLUMNS)
        page = tl.load(table + row * stride + column, mask=column < stop, other=0)
        is_own = (column < stop) & (page % world == rank)
        place = row * width + count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(own_table + place, (page + world - 1) // world, mask=is_own)
        tl.store(own_columns + place, column, mask=is_own)
        count += tl.sum(is_own.to(tl.int32))
        seen += tl.sum(tl.where(is_own, tl.minimum(length - column * _PAGE, _PAGE), 0))
        first += _COLUMNS
    tl.store(own_lengths + row, seen)


@triton.jit(do_not_specialize=["values_stride", "columns_stride", "box_words", "meetings_at"])
def _write_candidates(
    values, values_stride, keys, columns, columns_stride, outboxes, box_words,
    meetings_at: tl.uint64, K: tl.constexpr, SCORES: tl.constexpr,
):  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, K)
    key = tl.load(keys + row * K + at)
    if SCORES:
        rank = _rank_of(tl.load(values + row * values_stride + key, mask=key >= 0, other=0.0))
    else:
        rank = tl.load(values + row * values_stride + at)
    column = tl.load(columns + row * columns_stride + key // _PAGE, mask=key >= 0, other=0)
    rank = tl.where(key >= 0, rank, _NONE).to(tl.int64)
    counted_down = tl.where(key >= 0, (column * _PAGE + key % _PAGE) ^ _NO_KEY, 0)
    box = tl.load(meetings_at.to(tl.pointer_type(tl.int64))) % 2
    tl.store(outboxes + box * box_words + row * K + at, (rank << 32) + counted_down)


@triton.jit(do_not_specialize=["world", "box_words", "meetings_at", "stride"])
def _merge_candidates(
    outboxes_at, world, box_words, meetings_at: tl.uint64, table, stride, keys_out, slots_out,
    K: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    row, at, own = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, K)
    box = (tl.load(meetings_at.to(tl.pointer_type(tl.int64))) + 1) % 2
    boxes = tl.load(outboxes_at + at // K % world).to(tl.pointer_type(tl.int64))
    offered = tl.load(boxes + box * box_words + row * K + at % K, volatile=True)
    ranks = tl.where(at < world * K, (offered >> 32).to(tl.int32), _NONE)
    counted_down = (offered & _NO_KEY).to(tl.int32)
    count = tl.sum((ranks != _NONE).to(tl.int32))
    chosen, place = _choose(ranks, count, K)
    least = tl.min(tl.where(chosen, ranks, _NO_KEY))
    reached = tl.sum((ranks >= least).to(tl.int32))
    if reached > K:  # a tie at the edge, which the order of the ranks must not decide
        tied = tl.where(ranks == least, counted_down - 1, _NONE)
        chosen, place = _choose(tl.where(ranks > least, _NO_KEY, tied), reached, K)
    tl.store(slots_out + row * K + place, counted_down ^ _NO_KEY, mask=chosen)
    tl.debug_barrier()
    keys = tl.sort(tl.load(slots_out + row * K + own, mask=own < count, other=_NO_KEY))
    pages = tl.load(table + row * stride + keys // _PAGE, mask=own < count, other=0)
    tl.debug_barrier()
    tl.store(keys_out + row * K + own, keys)
    tl.store(slots_out + row * K + own, tl.where(own < count, pages * _PAGE + keys % _PAGE, -1))
