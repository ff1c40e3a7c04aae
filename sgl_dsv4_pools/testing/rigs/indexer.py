"""SGLang's c4 indexer entered with no model: real pools and metadata, and made-up queries."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention.dsv4.attn_metadata_kernels import BuildPageTablePositions
from sglang.srt.layers.attention import deepseek_v4_backend as v4
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4.indexer import C4IndexerBackendMixin
from sglang.srt.model_executor.forward_mode import ForwardMode

from sgl_dsv4_pools.compat import attention
from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.geometry.indexer_scratch import HEAD_DIM, PAGE_KEYS
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.indexer import hooks
from sgl_dsv4_pools.kernels.scores import Queries, scores_reference
from sgl_dsv4_pools.kernels.top_k import slots_reference
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.testing.rigs import runtime

HEADS = 64
_FILL_PAGES = 4096  # at a time, to bound the temporaries
ROUNDING = 2e-3  # of a row's largest score: fp8 matrix units keep fewer bits than fp32


@cache
def hook_forward() -> None:
    apply_hook(attention.C4IndexerBackendMixin.forward_c4_indexer, "AROUND", hooks.forward)
    hooks.widen_page_table_kernel()


def fill_keys(pages: torch.Tensor) -> torch.Tensor:
    for some in pages.split(_FILL_PAGES):
        values, scales = some.split(PAGE_KEYS * HEAD_DIM, 1)
        random = torch.randn(values.shape, dtype=torch.bfloat16, device=pages.device)
        values.copy_(random.to(torch.float8_e4m3fn).view(torch.uint8))
        scales.copy_(
            (torch.rand(len(some), PAGE_KEYS, device=pages.device) + 0.5).view(torch.uint8)
        )
    return pages


def random_queries(rows: int, device: torch.device | str) -> tuple[torch.Tensor, torch.Tensor]:
    q = torch.randn(rows, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
    return q.to(torch.float8_e4m3fn), torch.randn(rows, HEADS, device=device)


def selects_the_top(queries: Queries, pages: torch.Tensor, slots: torch.Tensor) -> bool:
    """Whether `slots` are each row's top k by the fp32 reference, up to rounding."""
    for row, length in enumerate(queries.lengths.tolist()):
        one = queries.rows(slice(row, row + 1))
        one = one._replace(page_table=one.page_table[:, : ceil_div(max(length, 1), PAGE_KEYS)])
        scores = scores_reference(one, pages)[0, :length]
        every = slots_reference(torch.arange(length, device=pages.device)[None], one.page_table)
        chosen, count = torch.isin(every[0], slots[row]), min(length, slots.shape[1])
        if chosen.sum() != count or (slots[row, count:] != -1).any():
            return False
        if count < length:
            missed = scores[~chosen].max() - scores[chosen].min()
            if not missed <= ROUNDING * scores.abs().max():
                return False
    return True


class StubBackend(C4IndexerBackendMixin):
    """The attention backend's indexer half. Requests have scattered pages of `tokens` each."""

    init_forward_metadata_indexer = v4.DeepseekV4AttnBackend.init_forward_metadata_indexer
    has_c4, enable_deepseek_v4_fp4_indexer, hisparse_coordinator = True, False, None
    page_size = LOGICAL_PAGE_TOKENS

    def __init__(
        self,
        device: str,
        requests: int,
        tokens: int,
        context: int,
        *,
        layers: int = 1,
        k: int = 512,
        verify_rows: int | None = None,
    ) -> None:
        super().__init__()
        self.index_topk, self.max_kv_len = k, context
        self.speculative_num_draft_tokens = verify_rows
        if device == "cpu":
            self.dsa_topk_backend = DSATopKBackend.TORCH
        self.num_pages = ceil_div(tokens, LOGICAL_PAGE_TOKENS)
        size = requests * self.num_pages * LOGICAL_PAGE_TOKENS
        pool = runtime.build_pool(TokenToKVPool, ModelShape((4,) * layers), size, device)
        self.token_to_kv_pool = pool
        self.pages = [fill_keys(pool.get_index_k_with_scale_buffer(at)) for at in range(layers)]
        self.req_to_token = torch.zeros((requests, context), dtype=torch.int32, device=device)
        self.scatter_pages()

    def scatter_pages(self) -> None:
        table, size = self.req_to_token, LOGICAL_PAGE_TOKENS
        pages = 1 + torch.randperm(len(table) * self.num_pages, device=table.device)
        slots = pages[:, None] * size + torch.arange(size, device=table.device)
        table[:, : self.num_pages * size] = slots.view(len(table), -1)[:, : table.shape[1]]

    def use_ours(self, cap_bytes: int | None) -> None:
        setattr(self, hooks.OURS, None)
        if cap_bytes is not None:
            hooks.attach_indexer(self, cap_bytes)

    def set_batch(
        self, mode: ForwardMode, seq_lens: Sequence[int], new_tokens: Sequence[int]
    ) -> None:
        device, rows = self.req_to_token.device, sum(new_tokens)
        counts = torch.tensor(new_tokens)
        causal = [torch.arange(n - new, n) + 1 for n, new in zip(seq_lens, new_tokens, strict=True)]
        self.row_tokens = torch.cat(causal).int().to(device)
        self._row_requests = torch.arange(len(counts)).repeat_interleave(counts).to(device)
        self.q, self.weights = random_queries(rows, device)
        self._batch = SimpleNamespace(
            forward_mode=mode,
            _original_forward_mode=None,
            tbo_parent_token_range=None,
            batch_size=len(counts),
            seq_lens=torch.tensor(seq_lens, device=device),
            seq_lens_cpu=torch.tensor(seq_lens),
            extend_seq_lens=counts.to(device),
            extend_seq_lens_cpu=list(new_tokens),
            extend_start_loc=(counts.cumsum(0) - counts).to(device),
            extend_num_tokens=rows,
        )
        self.slots = torch.empty((rows, self.index_topk), dtype=torch.int32, device=device)
        self.keys = torch.empty_like(self.slots) if mode == ForwardMode.EXTEND else None

    def build_metadata(self) -> None:
        """Prefill's page table is as wide as its longest prompt, the others' as the context."""
        mode = self._batch.forward_mode
        is_prefill = mode == ForwardMode.EXTEND
        built = BuildPageTablePositions.execute(
            req_to_token=self.req_to_token,
            req_pool_indices_repeated=self._row_requests,
            seq_lens_casual=self.row_tokens,
            max_seq_len=int(self._batch.seq_lens_cpu.max()) if is_prefill else self.max_kv_len,
            page_size=self.page_size,
            swa_window=v4.SWA_WINDOW,
        )
        core = v4.DSV4AttnMetadata(
            page_size=self.page_size,
            page_table=built.page_table,
            raw_out_loc=None,
            cuda_int32_kwargs={},
            seq_lens_casual=built.seq_lens_casual,
            positions_casual=built.positions_casual,
            swa_page_indices=None,
            swa_topk_lengths=built.swa_topk_lengths,
            index_topk=self.index_topk,
            present_ratios=(4,),
            c4_topk_lengths_raw=built.seq_lens_casual // 4,
        )
        core.c4_sparse_page_indices, core.c4_sparse_raw_indices = self.slots, self.keys
        indexer = self.init_forward_metadata_indexer(core, use_prefill_cuda_graph=not is_prefill)
        self.forward_metadata = v4.DSV4Metadata(core, indexer)
        if mode == ForwardMode.TARGET_VERIFY:
            hooks.plan_verify(self.forward_metadata, self, SimpleNamespace(verify_lens=None))
        elif mode == ForwardMode.DECODE:
            hooks.plan_decode(self.forward_metadata, self)

    def run_layer(self, layer: int = 0) -> None:
        indexer = SimpleNamespace(
            layer_id=layer,
            index_topk=self.index_topk,
            use_fp4_indexer=False,
            compute_weights=lambda *_, **__: None,
            compute_q=lambda *_: (self.q, self.weights[:, :, None]),
        )
        self.forward_c4_indexer(self.q, self.q, indexer, self._batch, skip_compressor=True)

    def queries(self) -> Queries:
        metadata = self.forward_metadata.indexer_metadata
        return Queries(self.q, self.weights, metadata.compressed_seq_lens, metadata.page_table)

    def is_right(self, layer: int = 0, samples: int = 24) -> bool:
        last = len(self.slots) - 1
        step = max(last // samples, 1) | 1  # odd, so that it reaches each of a request's rows
        rows = sorted({*range(0, last, step), last})
        return all(
            selects_the_top(self.queries().rows(one), self.pages[layer], self.slots[one])
            for one in (slice(row, row + 1) for row in rows)
        )
