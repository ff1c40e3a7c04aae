"""Running a `Fold`: every row's top k, in bounded scratch, with any tile scorer."""

from collections.abc import Callable

import torch

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS, Fold
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.indexer.scorers import Scorer
from sgl_dsv4_pools.kernels.scores import Queries
from sgl_dsv4_pools.kernels.top_k import Selection, merge_planes, select_tiles

RowTopK = Callable[[torch.Tensor, Queries, Selection], None]  # takes whole rows of scores
_Score = Callable[[Queries, int], torch.Tensor]  # of the span that starts at this key


def select_keys(
    fold: Fold,
    scorer: Scorer,
    queries: Queries,
    pages: torch.Tensor,
    out: Selection,
    scratch: torch.Tensor | None = None,
    row_top_k: RowTopK | None = None,
) -> None:
    """`scratch` is int32, of `fold.scratch_bytes` or more. The "rows" route needs `row_top_k`."""
    keys = queries.page_table.shape[1] * PAGE_KEYS
    if scratch is None:
        planes = torch.empty(fold.plane_values, dtype=torch.int32, device=pages.device)
    else:
        planes = scratch[fold.score_values :][: fold.plane_values]

    def score(some: Queries, start: int) -> torch.Tensor:
        span, rows = range(start, min(start + fold.span_keys, keys)), len(some.lengths)
        if scratch is None:
            return scorer(some, pages, span, None)
        spare = scratch[: rows * len(span)].view(torch.float32).view(rows, len(span))
        return scorer(some, pages, span, spare)

    for first in range(0, len(queries.lengths), fold.rows):
        rows = slice(first, first + fold.rows)
        some, results = queries.rows(rows), out.rows(rows)
        if fold.route == "rows":
            assert row_top_k is not None
            row_top_k(score(some, 0), some, results)
        else:
            held = planes.view(fold.rows, fold.planes, 2, fold.k)[: len(some.lengths)]
            run = _two_level if fold.route == "two-level" else _streaming
            run(fold, score, some, keys, held, results)


def _two_level(
    fold: Fold, score: _Score, queries: Queries, keys: int, planes: torch.Tensor, out: Selection
) -> None:
    tile = fold.tile_keys
    for start in range(0, keys, fold.span_keys):
        span = planes[:, start // tile : ceil_div(min(start + fold.span_keys, keys), tile)]
        select_tiles(score(queries, start), start, tile, queries.lengths, span)
    merge_planes(planes, queries.lengths, tile, tile, queries.page_table, out)


def _streaming(
    fold: Fold, score: _Score, queries: Queries, keys: int, planes: torch.Tensor, out: Selection
) -> None:
    # Each buffer is the carry, then the next tile's candidates. A merge writes the other's carry.
    tile, (current, other) = fold.tile_keys, planes.split(2, 1)
    select_tiles(score(queries, 0), 0, tile, queries.lengths, current[:, :1])
    for start in range(tile, keys, tile):
        select_tiles(score(queries, start), start, tile, queries.lengths, current[:, 1:])
        carry = Selection(None, keys=other[:, 0, 1], ranks=other[:, 0, 0])
        merge_planes(current, queries.lengths, start, tile, None, carry)
        current, other = other, current
    merge_planes(current[:, :1], queries.lengths, tile, tile, queries.page_table, out)
