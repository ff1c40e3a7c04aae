"""The device pools and their allocators."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import (
    BEST_FIT,
    CHECKSUM,
    DECODE_CACHE,
    HOST,
    INDEXER,
    LAYOUT_CHECK,
    PAIRING,
    POOLS,
    RETRACTION,
    SHARD,
    VERIFY,
)
from sgl_dsv4_pools.config.releases import FULL_RELEASE

BufInfos = tuple[list[int], list[int], list[int]]  # addresses, lengths, item lengths
_MODULE = "srt.mem_cache.deepseek_v4_memory_pool"
_POOLS, _POOL = f"{_MODULE}.", f"{_MODULE}.DeepSeekV4TokenToKVPool"
_KV_LAYOUT = "kernels.ops.attention.dsv4.kv_layout.KVLayout"

requires("srt.constants", "GPU_MEMORY_TYPE_KV_CACHE", needed_by=(POOLS,))
requires(
    "srt.utils.torch_memory_saver_adapter", "TorchMemorySaverAdapter.region", needed_by=(POOLS,)
)
requires(_MODULE, "DeepSeekV4UniformFP8KVPool HiSparseC4DevicePool ONLINE_C128", needed_by=(POOLS,))
requires(_MODULE, "DeepSeekV4LayerItem.compress_layer_id", needed_by=(INDEXER,))
requires(_POOL, "get_index_k_with_scale_buffer", needed_by=(INDEXER,))
requires(_POOL, "supports_decode_radix_cache", needed_by=(DECODE_CACHE,))
requires(_POOL, "clear_request_scoped_state", needed_by=(RETRACTION,))
requires(
    _POOL,
    "request_state_transfer_indices translate_loc_from_full_to_swa",
    needed_by=(VERIFY, CHECKSUM),
)
requires(_POOL, "extra_host_regions get_device_pool_infos", needed_by=(HOST,), since=FULL_RELEASE)
requires(
    _POOL,
    "get_extra_key_buffer get_extra_key_bytes_per_token get_extra_key_page_size",
    needed_by=(SHARD,),
)
requires(_KV_LAYOUT, "bytes_per_token data_bytes is_interleaved scale_bytes", needed_by=(SHARD,))


@describes(f"{_POOLS}DeepSeekV4SingleKVPool", f"{_POOLS}DeepSeekV4IndexerPool", needed_by=(POOLS,))
class BufferPool(Protocol):
    size: int
    page_size: int
    layer_num: int
    device: str
    mem_usage: float
    memory_saver_adapter: Any
    custom_mem_pool: object


@describes(_POOLS, needed_by=(POOLS,))
class DeepSeekV4SingleKVPool(BufferPool, Protocol):
    global_page_size: int
    kv_buffer: list[Tensor]
    kv_layout: Any

    def _create_buffers(self) -> None: ...
    def create_buffer(self, *, num_pages: int) -> Tensor: ...


@describes(_POOLS, needed_by=(POOLS,))
class DeepSeekV4IndexerPool(BufferPool, Protocol):
    index_k_with_scale_buffer: list[Tensor]
    index_k_with_scale_buffer_dtype: object
    index_k_rne: bool

    def _create_buffer(self) -> None: ...
    def get_bytes_per_token(self) -> int: ...


@describes("srt.mem_cache.dsv41_request_window.", needed_by=(POOLS,))
class RequestWindow(Protocol):
    state: DeepSeekV4SingleKVPool
    workspace: DeepSeekV4SingleKVPool


@describes("srt.mem_cache.deepseek_v4_compress_state.", needed_by=(POOLS,))
class KVAndScore(Protocol):
    kv_score: Tensor


@describes("srt.mem_cache.deepseek_v4_compress_state.", needed_by=(POOLS,))
class CompressStatePool(Protocol):
    kv_score_buffer: KVAndScore


@describes(f"{_POOLS}_CompressedPoolConfig", needed_by=(POOLS,))
class CompressedPoolConfig(Protocol):
    state_dtype: object


@describes(_POOLS, needed_by=(POOLS,))
class DeepSeekV4TokenToKVPool(Protocol):
    _stage_start: int
    _stage_end: int
    device: str
    dtype: object
    mem_usage: float
    page_size: int
    swa_page_size: int
    full_size: int | None
    c128_size: int
    compression_ratios: Sequence[int]
    kv_source_layers: Sequence[int]
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    indexer_head_dim: int
    kv_layout: Any
    uniform_fp8: bool
    compressed_kv_layout_option: str | None
    compressed_pool_configs: Mapping[int, CompressedPoolConfig]
    swa_kv_pool: DeepSeekV4SingleKVPool | None
    request_window: RequestWindow | None
    kv_pools: Mapping[int, DeepSeekV4SingleKVPool]
    index_pools: Mapping[int, DeepSeekV4IndexerPool]
    compress_state_pools: Sequence[CompressStatePool | None]
    indexer_compress_state_pools: Sequence[CompressStatePool | None]

    def _make_kv_pool(
        self, *, size: int, page_size: int, dtype: object, layer_num: int, device: str,
        enable_memory_saver: bool, global_page_size: int, cls: type, kv_layout: object,
    ) -> DeepSeekV4SingleKVPool: ...  # fmt: skip
    def _make_indexer_pool(
        self, size: int, page_size: int, dtype: object, index_head_dim: int, layer_num: int,
        device: str, enable_memory_saver: bool, force_fp4: bool, **by_release: object,
    ) -> DeepSeekV4IndexerPool: ...  # fmt: skip
    def get_contiguous_buf_infos(self) -> BufInfos: ...
    def get_state_buf_infos(self) -> BufInfos: ...
    def get_request_state_buf_infos(self) -> BufInfos: ...


@describes(_POOL, needed_by=(PAIRING, LAYOUT_CHECK))
class PairingPool(Protocol):
    sliding_window: int


@describes(_POOL, needed_by=(INDEXER,))
class IndexerTokenPool(Protocol):
    layer_mapping: Sequence[Any]
    c4_kv_pool: DeepSeekV4SingleKVPool


class Event(Protocol):
    def query(self) -> bool: ...


@describes("srt.mem_cache.allocator.paged.", needed_by=(BEST_FIT,))
class PagedTokenToKVPoolAllocator(Protocol):
    page_size: int
    num_pages: int
    free_pages: Tensor
    staged_pages: list[Tensor]
    num_staged_pages: int
    _staged_guard_event: Event | None

    def _release_page_ids(self, *page_ids: Tensor) -> None: ...
    def merge_and_sort_free(self) -> None: ...


@describes("srt.mem_cache.allocator.swa.", needed_by=(POOLS,))
class SWATokenToKVPoolAllocator(Protocol):
    size_full: int
    size_swa: int
    full_attn_allocator: PagedTokenToKVPoolAllocator
    swa_attn_allocator: PagedTokenToKVPoolAllocator

    def get_kvcache(self) -> Any: ...


@describes("srt.disaggregation.decode", needed_by=(BEST_FIT,))
class DecodeFunctions(Protocol):
    @staticmethod
    def alloc_for_decode_prealloc(
        storage: object, allocator: object, *, req: object, fill_len: int, delta_len: int,
        **rest: object,
    ) -> Tensor: ...  # fmt: skip
