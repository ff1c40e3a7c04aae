"""The bounded indexer, in the shape of the attention backend's methods that it joins."""

import logging
from collections.abc import Callable, Iterator

import triton
from sglang.kernels.ops.attention.dsv4 import attn_metadata_kernels
from sglang.srt.runtime_context import get_disagg

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.attention import (
    DeepseekV4AttnBackend,
    DSV4Metadata,
    DSV4RawVerifyMetadata,
)
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.indexer.backend import BoundedIndexer

logger = logging.getLogger(__name__)

OURS = "_dsv4_pools_indexer"  # the attribute of SGLang's backend that holds our indexer
_MAX_BLOCK_PAGES = 8192


class IndexerFeature(Feature):
    def hooks(self) -> Iterator[Hook]:
        backend = DeepseekV4AttnBackend
        widen_page_table_kernel()
        yield backend.constructor, "AFTER", self._attach
        yield backend.make_forward_metadata_from_raw_verify, "AFTER", plan_verify
        yield backend.make_forward_metadata_from_raw_decode, "AFTER", plan_decode
        yield backend.forward_c4_indexer, "AROUND", forward

    def _attach(self, _: None, backend: DeepseekV4AttnBackend, *__: object, **___: object) -> None:
        attach_indexer(backend, self.context.settings.scratch_bytes)


def widen_page_table_kernel() -> None:
    kernel = attn_metadata_kernels._page_table_positions_kernel
    attn_metadata_kernels._page_table_positions_kernel = _WholeRowAtOnce(kernel)


def attach_indexer(backend: DeepseekV4AttnBackend, cap_bytes: int) -> None:
    if not backend.has_c4:
        return
    disagg = get_disagg()
    decodes = disagg.disaggregation_mode != "prefill" or disagg.enable_pd_role_switch
    ours = BoundedIndexer(
        backend.req_to_token.device,
        cap_bytes,
        k=backend.index_topk,
        keys=ceil_div(backend.max_kv_len, LOGICAL_PAGE_TOKENS) * PAGE_KEYS,
        max_requests=len(backend.req_to_token) if decodes else 0,
        verify_rows=backend.speculative_num_draft_tokens or 0,
        fp4=backend.enable_deepseek_v4_fp4_indexer,
        sglang_top_k=backend.dsa_topk_backend.should_use_topk_v2(),
    )
    setattr(backend, OURS, ours)
    logger.info(
        "dsv4-pools indexer: at most %d MiB of scratch a call; the plan bank holds %.0f MiB",
        cap_bytes >> 20,
        ours.bank.scratch.nbytes / (1 << 20),
    )


def plan_verify(
    metadata: DSV4Metadata,
    backend: DeepseekV4AttnBackend,
    raw_metadata: DSV4RawVerifyMetadata,
    *_: object,
    **__: object,
) -> None:
    is_ragged = raw_metadata.verify_lens is not None
    _plan(metadata, backend, 1 if is_ragged else backend.speculative_num_draft_tokens)


def plan_decode(
    metadata: DSV4Metadata, backend: DeepseekV4AttnBackend, *_: object, **__: object
) -> None:
    _plan(metadata, backend, 1)


def _plan(metadata: DSV4Metadata, backend: DeepseekV4AttnBackend, group: int) -> None:
    if (ours := getattr(backend, OURS, None)) and metadata.indexer_metadata is not None:
        ours.choose_plan(metadata.indexer_metadata, group)


def forward(
    stock: Callable[..., None], backend: DeepseekV4AttnBackend, *args: object, **kwargs: object
) -> None:
    if ours := getattr(backend, OURS, None):
        return ours.forward(stock, backend, *args, **kwargs)
    return stock(backend, *args, **kwargs)


class _WholeRowAtOnce:
    """SGLang's page-table kernel in one wide block a row. In blocks of 256 pages it takes a
    round trip to memory for every 64k tokens of the configured context."""

    def __init__(self, kernel: triton.JITFunction) -> None:
        self.kernel = kernel
        self._width_at = kernel.arg_names.index("num_pages")

    def __getitem__(self, grid: object) -> Callable[..., None]:
        def launch(*args: object, BLOCK_P: int) -> None:
            block = min(
                max(triton.next_power_of_2(args[self._width_at]), BLOCK_P), _MAX_BLOCK_PAGES
            )
            self.kernel[grid](*args, BLOCK_P=block, num_warps=max(block // 256, 4))

        return launch
