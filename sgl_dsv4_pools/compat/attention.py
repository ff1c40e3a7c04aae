"""V4's attention backend, as far as its c4 indexer goes."""

from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes
from sgl_dsv4_pools.config.features import INDEXER

_INDEXER, _ATTENTION = (INDEXER,), "srt.layers.attention"


@describes("srt.model_executor.forward_batch_info.", needed_by=_INDEXER)
class ForwardBatch(Protocol):
    forward_mode: Any
    _original_forward_mode: object
    tbo_parent_token_range: object
    seq_lens_cpu: Tensor
    extend_seq_lens_cpu: list[int]


@describes(f"{_ATTENTION}.dsv4.metadata.", needed_by=_INDEXER)
class PagedIndexerMetadata(Protocol):
    compressed_seq_lens: Tensor
    max_compressed_seq_len: int
    page_table: Tensor
    topk_metadata: Tensor
    use_prefill_cuda_graph: bool


@describes(f"{_ATTENTION}.deepseek_v4_backend.", needed_by=_INDEXER)
class DSV4AttnMetadata(Protocol):
    positions: Tensor
    c4_sparse_page_indices: Tensor  # the top-k indices, as slots
    c4_sparse_raw_indices: Tensor | None  # the same, as positions


@describes(f"{_ATTENTION}.deepseek_v4_backend.", needed_by=_INDEXER)
class DSV4RawVerifyMetadata(Protocol):
    verify_lens: Tensor | None  # where the requests' rows differ in number


@describes(f"{_ATTENTION}.dsv4.indexer.", needed_by=_INDEXER)
class C4Indexer(Protocol):
    layer_id: int


@describes(f"{_ATTENTION}.deepseek_v4_backend.", needed_by=_INDEXER)
class DSV4Metadata(Protocol):
    core_metadata: DSV4AttnMetadata
    indexer_metadata: PagedIndexerMetadata


@describes(f"{_ATTENTION}.dsv4.indexer.", needed_by=_INDEXER)
class C4IndexerBackendMixin(Protocol):
    def forward_c4_indexer(
        self, x: Tensor, q_lora: Tensor, c4_indexer: object, forward_batch: ForwardBatch,
        alt_streams: object, enable_multi_stream: bool, q_lora_ready: object,
        skip_compressor: bool, q_lora_quant: object,
    ) -> None: ...  # fmt: skip
    def _forward_prepare_normal(
        self, x: Tensor, q_lora: Tensor, c4_indexer: object, positions: Tensor,
        forward_batch: ForwardBatch, skip_compressor: bool, q_lora_quant: object,
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip
    def _forward_prepare_multi_stream(
        self, x: Tensor, q_lora: Tensor, c4_indexer: object, positions: Tensor,
        forward_batch: ForwardBatch, alt_streams: object, q_lora_ready: object,
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@describes(f"{_ATTENTION}.deepseek_v4_backend.", needed_by=_INDEXER)
class DeepseekV4AttnBackend(C4IndexerBackendMixin, Protocol):
    forward_metadata: DSV4Metadata
    token_to_kv_pool: Any
    req_to_token: Tensor
    dsa_topk_backend: Any
    hisparse_coordinator: object
    has_c4: bool
    enable_deepseek_v4_fp4_indexer: bool
    index_topk: int
    max_kv_len: int
    speculative_num_draft_tokens: int

    def constructor(self, *args: object) -> None: ...
    def make_forward_metadata_from_raw_decode(self, raw_metadata: object) -> DSV4Metadata: ...
    def make_forward_metadata_from_raw_verify(
        self, raw_metadata: object, online_c128_state_slot_offset: int, graph_backed: bool
    ) -> DSV4Metadata: ...


@describes("kernels.ops.attention.dsv4", needed_by=_INDEXER)
class TopKFunctions(Protocol):
    plan_topk_v2: object
    topk_transform_paged_v2: object


@describes("kernels.ops.attention.dsv4.attn_metadata_kernels", needed_by=_INDEXER)
class MetadataKernels(Protocol):
    _page_table_positions_kernel: object
