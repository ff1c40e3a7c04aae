"""Indexer scores over fp8 pages: the weighted sum over heads of ReLU(q . k), times k's scale.

A page is 64 keys of 128 fp8 values, then their 64 fp32 scales.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.geometry.indexer_scratch import HEAD_DIM, KEY_BYTES, MAX_ROWS, PAGE_KEYS
from sgl_dsv4_pools.geometry.pages import ceil_div

PAGE_BYTES = PAGE_KEYS * KEY_BYTES
_PAGE, _DIM = tl.constexpr(PAGE_KEYS), tl.constexpr(HEAD_DIM)
_ROWS_A_PASS = 4  # 256 columns: the widest product of Hopper's matrix units
_STAGES = 6


class Queries(NamedTuple):
    """Rows to score. Each run of `group` rows is one request's, and shares a page table."""

    # [rows, heads, 128] fp8, contiguous; for the fp4 indexer, (values, scales)
    q: torch.Tensor | tuple[torch.Tensor, ...]
    weights: torch.Tensor  # [rows, heads] fp32, contiguous
    lengths: torch.Tensor  # [rows] int32: the keys that each row may see
    page_table: torch.Tensor  # [rows, pages] int32
    group: int = 1

    @property
    def fp8_q(self) -> torch.Tensor:
        assert not isinstance(self.q, tuple), "this scorer does not read fp4"
        return self.q

    def rows(self, rows: slice) -> "Queries":
        q = self.q[rows] if isinstance(self.q, torch.Tensor) else tuple(p[rows] for p in self.q)
        return Queries(q, self.weights[rows], self.lengths[rows], self.page_table[rows], self.group)


def scores_reference(queries: Queries, pages: torch.Tensor) -> torch.Tensor:
    """pages: [pages, 8448] uint8. Returns [rows, table width * 64] fp32, past the lengths too."""
    rows = []
    for q, weights, table in zip(
        queries.fp8_q.float(), queries.weights, queries.page_table, strict=True
    ):
        values, scales = pages[table.long()].split(PAGE_KEYS * HEAD_DIM, 1)
        keys = values.contiguous().view(torch.float8_e4m3fn).view(-1, HEAD_DIM).float()
        rows.append(
            (keys @ q.T).relu() @ weights * scales.contiguous().view(torch.float32).flatten()
        )
    return torch.stack(rows)


def score_pages(queries: Queries, pages: torch.Tensor, first_key: int, out: torch.Tensor) -> None:
    """Fills `out[row, key - first_key]` up to each row's length. It is whole pages wide."""
    (rows, heads, _), group = queries.fp8_q.shape, queries.group
    if rows > MAX_ROWS or rows % group:
        raise ValueError(f"one call scores up to {MAX_ROWS} rows in groups of {group}, got {rows}")
    together = min(triton.next_power_of_2(group), _ROWS_A_PASS)
    units = rows // group * ceil_div(group, together)
    _score_pages[(multiprocessors(pages.device) * (4 if together == 1 else 2),)](
        queries.q,
        queries.weights,
        queries.lengths,
        queries.page_table,
        queries.page_table.stride(0),
        pages.view(torch.float8_e4m3fn),
        pages.view(torch.float32),
        out,
        out.stride(0),
        first_key // PAGE_KEYS,
        out.shape[1] // PAGE_KEYS,
        units,
        UNITS=128 if units <= 128 else MAX_ROWS,
        GROUP=group,
        ROWS=together,
        HEADS=heads,
        STAGES=_STAGES,
    )


@cache
def multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1


@triton.jit(do_not_specialize=["table_stride", "first_page", "num_pages", "units"])
def _score_pages(
    q, weights, lengths, table, table_stride, values, scales, out, out_stride,
    first_page, num_pages, units,
    UNITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    # A unit is ROWS rows of one request. Every program lays all units' pages end to end and
    # takes an equal share, so a fixed grid follows the real lengths.
    PASSES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    unit = tl.arange(0, UNITS)
    longest = tl.zeros((UNITS,), tl.int32)
    for member in tl.static_range(GROUP):
        length = tl.load(lengths + unit // PASSES * GROUP + member, mask=unit < units, other=0)
        longest = tl.maximum(longest, length)
    counts = tl.minimum(tl.maximum(tl.cdiv(longest, _PAGE) - first_page, 0), num_pages)
    ends, total = tl.cumsum(counts, 0), tl.sum(counts)
    share = tl.cdiv(total, tl.num_programs(0))
    done = tl.program_id(0) * share
    last = tl.minimum(done + share, total)
    key, dim = tl.arange(0, _PAGE), tl.arange(0, _DIM)
    while done < last:
        current = tl.sum((ends <= done).to(tl.int32))
        begin = tl.max(tl.where(ends <= done, ends, 0))
        end = tl.min(tl.where(ends > done, tl.minimum(ends, last), last))
        stop = (current // PASSES + 1) * GROUP
        first_row = stop - GROUP + current % PASSES * ROWS
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
        head = tl.minimum(first_row * HEADS + tl.arange(0, ROWS * HEADS), stop * HEADS - 1)
        query, weight = tl.load(q + head[None, :] * _DIM + dim[:, None]), tl.load(weights + head)
        pages = table + (stop - 1).to(tl.int64) * table_stride + first_page
        for at in tl.range(done - begin, end - begin, num_stages=STAGES):
            page = tl.load(pages + at).to(tl.int64) * (_PAGE * (_DIM + 4))
            keys = tl.load(values + page + key[:, None] * _DIM + dim[None, :])
            scale = tl.load(scales + (page + _PAGE * _DIM) // 4 + key)
            heads = tl.maximum(tl.dot(keys, query), 0.0) * weight[None, :]
            scores = tl.sum(tl.reshape(heads, (_PAGE, ROWS, HEADS)), 2) * scale[:, None]
            target = out + row[None, :] * out_stride + key[:, None] + at * _PAGE
            tl.store(target, scores, mask=(row < stop)[None, :])
        done = end
