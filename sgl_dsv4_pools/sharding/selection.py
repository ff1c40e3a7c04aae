"""Each rank's bounded indexer on its own keys, merged into the top k of all keys."""

from typing import NamedTuple

import torch

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import HEAD_DIM, PAGE_KEYS, plan_fold
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.indexer import scorers
from sgl_dsv4_pools.indexer.fold import select_keys
from sgl_dsv4_pools.kernels.scores import PAGE_BYTES, Queries
from sgl_dsv4_pools.kernels.shard_select import (
    NO_KEY,
    candidates_reference,
    merge_candidates_reference,
)
from sgl_dsv4_pools.kernels.top_k import Selection, slots_reference
from sgl_dsv4_pools.sharding.group import ShardGroup, is_capturing, require_current_device


class Selected(NamedTuple):
    """[rows, k] int32 each, in order of position and padded with -1."""

    slots: torch.Tensor  # as in a replicated pool
    keys: torch.Tensor  # positions in the row


def select(
    group: ShardGroup,
    queries: Queries,
    index_pages: torch.Tensor,
    k: int,
    *,
    stride: int = 1,
    recent_keys: int = 2048,
    scratch_mb: int = 256,
) -> Selected:
    """Every rank passes the same `queries`, with a replicated pool's lengths and page table.

    `index_pages` are this rank's keys. With `stride` above 1, of its pages before the last
    `recent_keys` keys only every `stride`th is scored.
    """
    if stride < 1 or recent_keys < 0:
        raise ConfigError(
            f"stride must be 1 or more and recent_keys 0 or more, got {stride} and {recent_keys}"
        )
    _require_readable(queries, index_pages)
    shards, rows = group.shards, len(queries.lengths)
    if not is_capturing(index_pages):
        group.require_same_sizes("rows, k, stride and recent_keys", rows, k, stride, recent_keys)
        _require_stripes(queries, shards.world, len(index_pages))
    # A stripe is one page on each rank.
    table = (queries.page_table[:, :: shards.world] // shards.world).contiguous()
    lengths = shards.visible(group.rank, queries.lengths)
    if stride > 1:
        columns, skipped = _strided(queries, table.shape[1], shards.world, stride, recent_keys)
        table, lengths = table.gather(1, columns.long()), lengths - skipped * PAGE_KEYS

    keys, ranks = torch.empty((2, rows, k), dtype=torch.int32, device=index_pages.device)
    if rows:
        fold = plan_fold(rows, table.shape[1] * PAGE_KEYS, k, scratch_mb << 20, group=queries.group)
        scorer = scorers.deep_gemm_paged if isinstance(queries.q, tuple) else scorers.triton_paged
        ours = queries._replace(lengths=lengths, page_table=table)
        select_keys(fold, scorer, ours, index_pages, Selection(None, keys, ranks))
    if stride > 1:
        keys = slots_reference(keys, columns)
    keys = torch.where(keys < 0, -1, shards.record(group.rank, keys))

    # The server's merge, in torch: its kernel holds all ranks' candidates in one program, which
    # cannot take the 64 ranks and the k of 2,048 that are allowed here.
    candidates = group.all_gather(candidates_reference(ranks, keys))
    keys, slots = merge_candidates_reference(candidates, queries.page_table)
    return Selected(slots, keys.masked_fill(keys == NO_KEY, -1))


def _strided(
    queries: Queries, width: int, world: int, stride: int, recent_keys: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, which of a rank's `width` pages to score, and how many that leaves out."""
    stripe_keys = world * PAGE_KEYS
    # One request's rows share a page table, so its shortest decides.
    shortest = queries.lengths.view(-1, queries.group, 1).amin(1, keepdim=True)
    lengths = shortest.expand(-1, queries.group, 1).reshape(-1, 1)
    old_pages = (lengths - recent_keys).clamp(min=0) // stripe_keys
    sampled = (old_pages + stride - 1) // stride
    skipped = old_pages - sampled
    # The recent keys may begin and end in the middle of a stripe.
    most = min(ceil_div(width, stride) + ceil_div(recent_keys, stripe_keys) + 2, width)
    at = torch.arange(most, dtype=torch.int32, device=lengths.device)
    columns = torch.where(at < sampled, at * stride, at + skipped)
    return columns.clamp(max=width - 1), skipped[:, 0]


def _require_readable(queries: Queries, pages: torch.Tensor) -> None:
    """The kernels assume these shapes, and would misread any other."""
    require_current_device(pages)
    rows, heads = len(queries.lengths), queries.weights.shape[-1]
    wanted = {
        "weights": (queries.weights, torch.float32, (rows, heads)),
        "lengths": (queries.lengths, torch.int32, (rows,)),
        "page_table": (queries.page_table, torch.int32, (rows, queries.page_table.shape[-1])),
    }
    if not isinstance(queries.q, tuple):  # DeepGEMM checks fp4's
        wanted["q"] = (queries.q, torch.float8_e4m3fn, (rows, heads, HEAD_DIM))
        wanted["index_pages"] = (pages, torch.uint8, (len(pages), PAGE_BYTES))
    for name, (tensor, dtype, shape) in wanted.items():
        is_laid_out = tensor.is_contiguous() or name == "page_table"
        is_typed = (tensor.dtype, tensor.shape, tensor.device) == (dtype, shape, pages.device)
        if not (is_typed and is_laid_out):
            raise ConfigError(
                f"{name} must be a contiguous {dtype} of shape {list(shape)} on {pages.device}; "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
                f"with strides {tensor.stride()}"
            )
    if queries.group < 1 or rows % queries.group:
        raise ConfigError(f"{rows} rows are not whole requests of {queries.group} rows")


def _require_stripes(queries: Queries, world: int, num_pages: int) -> None:
    table = queries.page_table
    at = torch.arange(table.shape[1], device=table.device)
    stripes = table[:, at - at % world] // world
    is_in_order = table == stripes * world + at % world
    is_in_pool = (stripes >= 0) & (stripes < num_pages)
    last_rows = table[queries.group - 1 :: queries.group]
    is_requests = table == last_rows.repeat_interleave(queries.group, 0)
    is_read = at * PAGE_KEYS < queries.lengths[:, None]
    is_wrong = is_read & ~(is_in_order & is_in_pool & is_requests)
    if is_wrong.any() | (queries.lengths > table.shape[1] * PAGE_KEYS).any():
        raise ConfigError(
            f"the page table must cover each row with whole stripes of the pool's {num_pages:,}: "
            f"runs of {world} pages that start at a multiple of {world}, the same for all of a "
            "request's rows. "
            f"Allocate {world * LOGICAL_PAGE_TOKENS:,} tokens at a time."
        )
