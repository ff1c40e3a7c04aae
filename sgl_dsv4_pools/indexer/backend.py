"""Our indexer inside SGLang's attention backend: which batches it takes, and how it runs them."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_parallel
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer

from sgl_dsv4_pools.compat.attention import (
    DeepseekV4AttnBackend,
    ForwardBatch,
    PagedIndexerMetadata,
)
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS, Fold, full_scores_bytes, plan_fold
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.indexer import scorers
from sgl_dsv4_pools.indexer.bank import BankPlan, PlanBank
from sgl_dsv4_pools.indexer.call import IndexerCall
from sgl_dsv4_pools.indexer.fold import select_keys
from sgl_dsv4_pools.kernels.scores import Queries, multiprocessors
from sgl_dsv4_pools.kernels.top_k import Selection

_PLAN, _PAIRS = "_dsv4_pools_plan", "_dsv4_pools_pairs"  # on SGLang's indexer metadata
_DENSE_MIN_CAP_BYTES = 8 << 20
_HOPPER = 9  # its major compute capability


class Scoring(NamedTuple):
    """How some rows are scored."""

    fold: Fold
    scorer: scorers.Scorer
    group: int = 1  # rows a request
    scratch: torch.Tensor | None = None  # the bank's; without it, each call allocates its own


class _Run(NamedTuple):
    """Rows that are scored together."""

    rows: slice
    num_pages: int  # that they can see
    is_dense: bool = False  # they are many rows of one request


class BoundedIndexer:
    """One for each attention backend."""

    def __init__(
        self,
        device: torch.device,
        cap_bytes: int,
        *,
        k: int,
        keys: int,
        max_requests: int,
        verify_rows: int = 0,
        fp4: bool = False,
        sglang_top_k: bool = False,
    ) -> None:
        """`keys` is the configured context's. `max_requests` is 0 where nothing decodes."""
        self._device, self._cap_bytes, self._k = device, cap_bytes, k
        self._by_rows = sglang_top_k and device.type == "cuda"
        has_deep_gemm = self._has_deep_gemm = (
            device.type == "cuda"
            and not envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get()
            and importlib.util.find_spec("deep_gemm") is not None
        )
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == _HOPPER
        # Our scorer reads fp8, and has been measured against DeepGEMM's on Hopper alone.
        is_ours = not fp4 and (is_hopper or not has_deep_gemm)
        self._paged: scorers.Scorer = scorers.triton_paged if is_ours else scorers.deep_gemm_paged
        # It reads a key once for all of a request's rows, so it takes verify below the cap too.
        self._fuses = is_ours and is_hopper and self._by_rows
        self._pairs = self._fuses and has_deep_gemm and scorers.prefers_pairs(device)
        self._has_dense = has_deep_gemm and not fp4 and cap_bytes >= _DENSE_MIN_CAP_BYTES
        groups = [
            group
            for group in {1, verify_rows or 1}
            if self._passes_cap(max_requests * group, keys) or (self._fuses and group > 1)
        ]
        self.bank = PlanBank(
            groups if is_ours else [], max_requests, keys, k, cap_bytes, device, self._by_rows
        )

    def choose_plan(self, metadata: PagedIndexerMetadata, group: int) -> None:
        """Call when the metadata of a batch with `group` rows a request has been built."""
        rows, keys = len(metadata.compressed_seq_lens), metadata.max_compressed_seq_len
        plan = self.bank.choose(rows // group, group)
        if plan is None or rows % group or keys > self.bank.keys:
            return
        in_one_call = plan.fold.route == "rows" and rows <= plan.fold.rows
        if self._passes_cap(rows, keys) or (self._fuses and group > 1 and in_one_call):
            setattr(metadata, _PLAN, plan)
            if self._pairs and in_one_call and group % 2 == 0:
                setattr(metadata, _PAIRS, scorers.DeepGemmPairs(metadata.compressed_seq_lens))

    def forward(
        self, stock: Callable[..., None], backend: DeepseekV4AttnBackend, *args: Any, **kwargs: Any
    ) -> None:
        """Around `forward_c4_indexer`."""
        call = IndexerCall(*args, **kwargs)
        if call.batch.forward_mode.is_idle() or backend.hisparse_coordinator is not None:
            return stock(backend, *args, **kwargs)
        metadata = backend.forward_metadata.indexer_metadata
        rows, width = len(metadata.compressed_seq_lens), metadata.max_compressed_seq_len
        if not hasattr(metadata, _PLAN) and not self._passes_cap(rows, width):
            return stock(backend, *args, **kwargs)

        core, pool = backend.forward_metadata.core_metadata, backend.token_to_kv_pool
        queries = call.queries(backend)
        rows = len(queries.lengths)
        keys, capturer = core.c4_sparse_raw_indices, get_global_indexer_capturer()
        if keys is None and capturer is not None:
            keys = torch.empty_like(core.c4_sparse_page_indices[:rows])
        out = Selection(core.c4_sparse_page_indices, keys).rows(slice(rows))
        pages = pool.get_index_k_with_scale_buffer(layer_id=call.indexer.layer_id)
        top_k = partial(_sglang_top_k, metadata)
        plan = _plan_for(metadata, rows)
        for run in self._runs(plan, call.batch, metadata, rows):
            part = queries.rows(run.rows)
            fold, scorer, group, scratch = self._scoring(plan, metadata, run)
            part = part._replace(page_table=part.page_table[:, : run.num_pages], group=group)
            select_keys(fold, scorer, part, pages, out.rows(run.rows), scratch, top_k)
        if capturer is not None:
            capturer.capture(pool.layer_mapping[call.indexer.layer_id].compress_layer_id, keys)
        return None

    def scoring_for_shard(self, metadata: PagedIndexerMetadata, lengths: torch.Tensor) -> Scoring:
        """For a shard's own `lengths` of a decode or verify batch's rows.

        It gives each key the score that `forward` would, bit for bit.
        """
        rows, num_pages = len(lengths), metadata.page_table.shape[1]
        plan = _plan_for(metadata, rows)
        scoring = self._scoring(plan, metadata, _Run(slice(0, rows), num_pages))
        if isinstance(scoring.scorer, scorers.DeepGemmPairs):  # it is scheduled for its lengths
            return scoring._replace(scorer=scorers.DeepGemmPairs(lengths))
        is_left_to_sglang = plan is None and not self._passes_cap(rows, num_pages * PAGE_KEYS)
        if is_left_to_sglang and self._has_deep_gemm:
            return scoring._replace(scorer=scorers.deep_gemm_paged)
        return scoring

    def _scoring(self, plan: BankPlan | None, metadata: PagedIndexerMetadata, run: _Run) -> Scoring:
        rows, keys = run.rows.stop - run.rows.start, run.num_pages * PAGE_KEYS
        if plan is not None:
            is_whole_batch = rows == len(metadata.compressed_seq_lens)
            scorer = getattr(metadata, _PAIRS, self._paged) if is_whole_batch else self._paged
            return Scoring(plan.fold, scorer, plan.group, self.bank.scratch)
        fold_of = partial(plan_fold, rows, keys, self._k, self._cap_bytes, by_rows=self._by_rows)
        if run.is_dense:
            fold = fold_of(group=self._wave_rows, max_rows=rows, gathers=True)
            return Scoring(fold, scorers.deep_gemm_dense)
        return Scoring(fold_of(), self._paged)

    def _passes_cap(self, rows: int, keys: int) -> bool:
        return full_scores_bytes(rows, keys) > self._cap_bytes

    @property
    def _wave_rows(self) -> int:
        """DeepGEMM's dense scorer gives each SM two rows; fewer leave some idle."""
        return 2 * multiprocessors(self._device)

    def _runs(
        self, plan: BankPlan | None, batch: ForwardBatch, metadata: PagedIndexerMetadata, rows: int
    ) -> Iterator[_Run]:
        """Each long request of a prefill on its own, and the rows between those together."""
        num_pages, first = metadata.page_table.shape[1], 0
        if plan is None and self._has_dense and _rows_follow_requests(batch, metadata, rows):
            ends = itertools.accumulate(batch.extend_seq_lens_cpu)
            for end, count, tokens in zip(
                ends, batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist(), strict=True
            ):
                if count >= self._wave_rows:
                    start = end - count
                    if first < start:
                        yield _Run(slice(first, start), num_pages)
                    own_pages = ceil_div(tokens, LOGICAL_PAGE_TOKENS)
                    yield _Run(slice(start, end), own_pages, is_dense=True)
                    first = end
        if first < rows:
            yield _Run(slice(first, rows), num_pages)


def _plan_for(metadata: PagedIndexerMetadata, rows: int) -> BankPlan | None:
    """The batch's plan, if these rows are whole requests of it."""
    plan: BankPlan | None = getattr(metadata, _PLAN, None)
    return plan if plan is not None and rows % plan.group == 0 else None


def _rows_follow_requests(batch: ForwardBatch, metadata: PagedIndexerMetadata, rows: int) -> bool:
    """Whether the host's lengths describe these rows: not so in graphs, or half a batch."""
    return (
        batch.forward_mode in (ForwardMode.EXTEND, ForwardMode.MIXED)
        and batch._original_forward_mode is None
        and batch.tbo_parent_token_range is None
        and batch.seq_lens_cpu is not None
        and sum(batch.extend_seq_lens_cpu or ()) == rows
        and get_parallel().attn_cp_size == 1
        and not metadata.use_prefill_cuda_graph
        and not torch.cuda.is_current_stream_capturing()
    )


def _sglang_top_k(
    metadata: PagedIndexerMetadata, scores: torch.Tensor, queries: Queries, out: Selection
) -> None:
    from sglang.kernels.ops.attention.dsv4 import plan_topk_v2, topk_transform_paged_v2

    is_whole_batch = len(queries.lengths) == len(metadata.compressed_seq_lens)
    plan = metadata.topk_metadata if is_whole_batch else plan_topk_v2(queries.lengths)
    topk_transform_paged_v2(
        scores, queries.lengths, queries.page_table, out.slots, PAGE_KEYS, plan, out.keys
    )
