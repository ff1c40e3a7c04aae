"""Tile scorers: each gives the scores of some rows over a span of keys."""

from typing import Protocol

import torch

from sgl_dsv4_pools.geometry.indexer_scratch import HEAD_DIM, PAGE_KEYS
from sgl_dsv4_pools.kernels.scores import Queries, score_pages

_PAIRS_FROM_GB_PER_S = 30  # of memory bandwidth for each SM; see `prefers_pairs`


class Scorer(Protocol):
    def __call__(
        self, queries: Queries, pages: torch.Tensor, keys: range, spare: torch.Tensor | None
    ) -> torch.Tensor:
        """[rows, len(keys) or more] fp32, right up to each row's length.

        `keys` are whole pages. `spare` is a buffer of that shape, which a scorer may use.
        """


def triton_paged(
    queries: Queries, pages: torch.Tensor, keys: range, spare: torch.Tensor | None
) -> torch.Tensor:
    shape = (len(queries.lengths), len(keys))
    out = torch.empty(shape, dtype=torch.float32, device=pages.device) if spare is None else spare
    score_pages(queries, pages, keys.start, out)
    return out


def deep_gemm_paged(
    queries: Queries, pages: torch.Tensor, keys: range, spare: torch.Tensor | None
) -> torch.Tensor:
    """fp8 or fp4, a row at a time."""
    import deep_gemm

    lengths = (queries.lengths - keys.start).clamp_(1, len(keys)).view(-1, 1)
    if isinstance(queries.q, tuple):
        score, q = deep_gemm.fp8_fp4_paged_mqa_logits, tuple(part[:, None] for part in queries.q)
    else:
        score, q = deep_gemm.fp8_paged_mqa_logits, queries.q[:, None]
    return score(
        q,
        pages.view(len(pages), PAGE_KEYS, 1, -1),
        queries.weights,
        lengths,
        queries.page_table[:, keys.start // PAGE_KEYS : keys.stop // PAGE_KEYS],
        deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_KEYS, deep_gemm.get_num_sms()),
        len(keys),
        False,
    )


class DeepGemmPairs:
    """DeepGEMM's grouped form, which on Hopper takes two of a request's rows at a time.

    It is scheduled for one batch's whole rows, and serves all of that batch's layers.
    """

    def __init__(self, lengths: torch.Tensor) -> None:
        import deep_gemm

        self._score = deep_gemm.fp8_paged_mqa_logits
        self._lengths = lengths.clamp(min=1).view(-1, 2)  # its scheduler needs some work
        self._schedule = deep_gemm.get_paged_mqa_logits_metadata(
            self._lengths, PAGE_KEYS, deep_gemm.get_num_sms()
        )

    def __call__(
        self, queries: Queries, pages: torch.Tensor, keys: range, spare: torch.Tensor | None
    ) -> torch.Tensor:
        return self._score(
            queries.fp8_q.unflatten(0, (-1, 2)),
            pages.view(len(pages), PAGE_KEYS, 1, -1),
            queries.weights,
            self._lengths,
            queries.page_table[1::2],  # the longer row's
            self._schedule,
            len(keys),
            False,
        )


def prefers_pairs(device: torch.device) -> bool:
    """Pairs read each key twice, which costs less than our slower arithmetic where memory is
    fast: on an H200 (36 GB/s for each SM), but not on an H100 (25)."""
    card = torch.cuda.get_device_properties(device)
    gb_per_s = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6
    return gb_per_s / card.multi_processor_count > _PAIRS_FROM_GB_PER_S


def deep_gemm_dense(
    queries: Queries, pages: torch.Tensor, keys: range, spare: torch.Tensor | None
) -> torch.Tensor:
    """fp8, for many rows of one request, over a contiguous copy of the span's keys."""
    import deep_gemm

    ids = queries.page_table[-1, keys.start // PAGE_KEYS : keys.stop // PAGE_KEYS]
    values, scales = pages.view(torch.int64).split(PAGE_KEYS * HEAD_DIM // 8, 1)
    values = values.index_select(0, ids).view(torch.float8_e4m3fn).view(-1, HEAD_DIM)
    scales = scales.index_select(0, ids).view(torch.float32).view(-1)
    ends = (queries.lengths - keys.start).clamp_(0, len(keys))
    return deep_gemm.fp8_mqa_logits(
        *(queries.q, (values, scales), queries.weights, torch.zeros_like(ends), ends),
        clean_logits=False,  # releases differ in what comes between
        max_seqlen_k=len(keys),
    )
