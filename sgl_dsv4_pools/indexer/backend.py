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
from sgl_dsv4_pools.indexer.fold import RowTopK, select_keys
from sgl_dsv4_pools.kernels.scores import Queries, multiprocessors
from sgl_dsv4_pools.kernels.top_k import Selection

_PLAN, _PAIRS = "_dsv4_pools_plan", "_dsv4_pools_pairs"  # on SGLang's indexer metadata
_DENSE_MIN_CAP_BYTES = 8 << 20


class Route(NamedTuple):
    fold: Fold
    scorer: scorers.Scorer
    group: int
    scratch: torch.Tensor | None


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
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        # Our scorer reads fp8, and has been measured against DeepGEMM's on Hopper alone.
        is_ours = not fp4 and (is_hopper or not has_deep_gemm)
        self._paged: scorers.Scorer = scorers.triton_paged if is_ours else scorers.deep_gemm_paged
        self._fuses = is_ours and is_hopper and self._by_rows
        self._pairs = self._fuses and has_deep_gemm and scorers.prefers_pairs(device)
        self._has_dense = has_deep_gemm and not fp4 and cap_bytes >= _DENSE_MIN_CAP_BYTES
        groups = [
            group
            for group in {1, verify_rows or 1}
            if self._passes_cap(max_requests * group, keys) or (self._fuses and group > 1)
        ]
        self.bank = PlanBank(
            groups * is_ours, max_requests, keys, k, cap_bytes, device, self._by_rows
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
        plan: BankPlan | None = getattr(metadata, _PLAN, None)
        rows = len(metadata.compressed_seq_lens)
        if plan is None and not self._passes_cap(rows, metadata.max_compressed_seq_len):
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
        if plan is not None and rows % plan.group == 0:
            queries = queries._replace(group=plan.group)
            is_whole_batch = rows == len(metadata.compressed_seq_lens)
            scorer = getattr(metadata, _PAIRS, self._paged) if is_whole_batch else self._paged
            select_keys(plan.fold, scorer, queries, pages, out, self.bank.scratch, top_k)
        else:
            for some, width, is_dense in self._runs(call.batch, metadata, rows):
                part = queries.rows(some)
                part = part._replace(page_table=part.page_table[:, :width])
                self._select(part, pages, out.rows(some), is_dense, top_k)
        if capturer is not None:
            capturer.capture(pool.layer_mapping[call.indexer.layer_id].compress_layer_id, keys)
        return None

    def route_for(self, metadata: PagedIndexerMetadata, lengths: torch.Tensor) -> Route:
        """For other `lengths` of a decode or verify batch's rows, and the scores that it gets."""
        rows, plan = len(lengths), getattr(metadata, _PLAN, None)
        if plan is not None and rows % plan.group == 0:
            in_pairs = hasattr(metadata, _PAIRS) and rows == len(metadata.compressed_seq_lens)
            scorer = scorers.DeepGemmPairs(lengths) if in_pairs else self._paged
            return Route(plan.fold, scorer, plan.group, self.bank.scratch)
        keys = metadata.page_table.shape[1] * PAGE_KEYS
        fold = plan_fold(rows, keys, self._k, self._cap_bytes, by_rows=self._by_rows)
        is_stocks = self._has_deep_gemm and not self._passes_cap(rows, keys)
        return Route(fold, scorers.deep_gemm_paged if is_stocks else self._paged, 1, None)

    def _passes_cap(self, rows: int, keys: int) -> bool:
        return full_scores_bytes(rows, keys) > self._cap_bytes

    @property
    def _wave_rows(self) -> int:
        """DeepGEMM's dense scorer gives each SM two rows; fewer leave some idle."""
        return 2 * multiprocessors(self._device)

    def _runs(
        self, batch: ForwardBatch, metadata: PagedIndexerMetadata, rows: int
    ) -> Iterator[tuple[slice, int, bool]]:
        """Runs of rows, with the pages that they can see and whether they are one long request."""
        width, first = metadata.page_table.shape[1], 0
        if self._has_dense and _rows_follow_requests(batch, metadata, rows):
            ends = itertools.accumulate(batch.extend_seq_lens_cpu)
            for end, count, tokens in zip(
                ends, batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist(), strict=True
            ):
                if count >= self._wave_rows:
                    if first < end - count:
                        yield slice(first, end - count), width, False
                    yield slice(end - count, end), ceil_div(tokens, LOGICAL_PAGE_TOKENS), True
                    first = end
        if first < rows:
            yield slice(first, rows), width, False

    def _select(
        self, queries: Queries, pages: torch.Tensor, out: Selection, is_dense: bool, top_k: RowTopK
    ) -> None:
        rows, keys = len(queries.lengths), queries.page_table.shape[1] * PAGE_KEYS
        dense = {"group": self._wave_rows, "max_rows": rows, "gathers": True} if is_dense else {}
        fold = plan_fold(rows, keys, self._k, self._cap_bytes, by_rows=self._by_rows, **dense)  # type: ignore[arg-type]
        scorer = scorers.deep_gemm_dense if is_dense else self._paged
        select_keys(fold, scorer, queries, pages, out, row_top_k=top_k)


class IndexerCall:
    """The arguments of `forward_c4_indexer`."""

    def __init__(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        c4_indexer: Any,
        forward_batch: ForwardBatch,
        alt_streams: object = None,
        enable_multi_stream: bool = False,
        q_lora_ready: object = None,
        skip_compressor: bool = False,
        q_lora_quant: object = None,
    ) -> None:
        self.indexer, self.batch, self._inputs = c4_indexer, forward_batch, (x, q_lora)
        self._multi_stream = enable_multi_stream
        self._options = (
            {"alt_streams": alt_streams, "q_lora_ready": q_lora_ready}
            if enable_multi_stream
            else {"skip_compressor": skip_compressor, "q_lora_quant": q_lora_quant}
        )

    def queries(self, backend: DeepseekV4AttnBackend) -> Queries:
        core = backend.forward_metadata.core_metadata
        metadata = backend.forward_metadata.indexer_metadata
        q, weights = self._prepare(backend, core.positions)
        queries = Queries(q, weights, metadata.compressed_seq_lens.view(-1), metadata.page_table)
        sizes = map(len, (queries.lengths, weights, core.c4_sparse_page_indices))
        return queries.rows(slice(min(sizes)))  # any may be padded

    def _prepare(
        self, backend: DeepseekV4AttnBackend, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """SGLang's own steps up to scoring: they store this batch's keys, and make q."""
        rows = min(map(len, (*self._inputs, positions)))
        x, q_lora = (part[:rows] for part in self._inputs)
        if len(self._inputs[1]) != rows and not self._multi_stream:
            self._options["q_lora_quant"] = None  # it was made from the padded rows
        prepare: Callable[..., tuple[torch.Tensor, torch.Tensor]] = (
            backend._forward_prepare_multi_stream
            if self._multi_stream
            else backend._forward_prepare_normal
        )
        q, weights = prepare(x, q_lora, self.indexer, positions[:rows], self.batch, **self._options)
        return q, weights.squeeze(2).float()


def _rows_follow_requests(batch: ForwardBatch, metadata: PagedIndexerMetadata, rows: int) -> bool:
    """Whether the host's lengths describe these rows: not so in graphs, or split batches."""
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
