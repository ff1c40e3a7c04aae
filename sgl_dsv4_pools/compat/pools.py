"""The device pools and their allocators."""

from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes
from sgl_dsv4_pools.config.features import BEST_FIT, POOLS

BufInfos = tuple[list[int], list[int], list[int]]  # addresses, lengths, item lengths
_POOLS = "srt.mem_cache.deepseek_v4_memory_pool."


@describes(_POOLS, needed_by=(POOLS,))
class DeepSeekV4SingleKVPool(Protocol):
    def _create_buffers(self) -> None: ...
    def create_buffer(self, *, num_pages: int) -> Tensor: ...


@describes(_POOLS, needed_by=(POOLS,))
class DeepSeekV4IndexerPool(Protocol):
    def _create_buffer(self) -> None: ...


@describes(_POOLS, needed_by=(POOLS,))
class DeepSeekV4TokenToKVPool(Protocol):
    _stage_start: int
    _stage_end: int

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
    swa_attn_allocator: PagedTokenToKVPoolAllocator

    def get_kvcache(self) -> Any: ...


@describes("srt.disaggregation.decode", needed_by=(BEST_FIT,))
class DecodeFunctions(Protocol):
    @staticmethod
    def alloc_for_decode_prealloc(
        storage: object, allocator: object, *, req: object, fill_len: int, delta_len: int,
        **rest: object,
    ) -> Tensor: ...  # fmt: skip
