"""The pools that hold one kind of record each. Bytes are laid out as SGLang lays them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.mem_cache.deepseek_v4_memory_pool import (
    DeepSeekV4IndexerPool,
    DeepSeekV4SingleKVPool,
    DeepSeekV4UniformFP8KVPool,
)

from sgl_dsv4_pools.geometry.pages import physical_page_count

GIB = 1 << 30  # the unit of SGLang's `mem_usage`


class KVPool(DeepSeekV4SingleKVPool):
    """SWA or compressed records: one [physical pages, bytes a page] buffer a layer."""

    def _create_buffers(self) -> None:
        num_pages = physical_page_count(self.size, self.page_size, self.global_page_size)
        with _cache_memory(self):
            self.kv_buffer = [
                self.create_buffer(num_pages=num_pages) for _ in range(self.layer_num)
            ]
        self.mem_usage = sum(buffer.nbytes for buffer in self.kv_buffer) / GIB


class UniformFP8KVPool(KVPool, DeepSeekV4UniformFP8KVPool):
    """The 512-byte records of the trtllm attention backend."""


class IndexerPool(DeepSeekV4IndexerPool):
    """Indexer keys with their scales: one [physical pages, bytes a page] buffer a layer."""

    def __init__(self, *args: Any, global_page_size: int | None = None, **kwargs: Any) -> None:
        # Kept from the base class, which does not take it in every release.
        self._reserved_slots = global_page_size
        super().__init__(*args, **kwargs)

    def _create_buffer(self) -> None:
        self.global_page_size = self._reserved_slots or self.page_size
        num_pages = physical_page_count(self.size, self.page_size, self.global_page_size)
        shape = (num_pages, self.page_size * self.get_bytes_per_token())
        with _cache_memory(self):
            self.index_k_with_scale_buffer = [
                torch.zeros(shape, dtype=self.index_k_with_scale_buffer_dtype, device=self.device)
                for _ in range(self.layer_num)
            ]
        self.mem_usage = sum(buffer.nbytes for buffer in self.index_k_with_scale_buffer) / GIB


@contextmanager
def _cache_memory(pool: Any) -> Iterator[None]:
    """Allocate where SGLang's memory saver and Mooncake's NVLink transport can reach."""
    with ExitStack() as stack:
        stack.enter_context(pool.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE))
        if pool.custom_mem_pool:
            stack.enter_context(torch.cuda.use_mem_pool(pool.custom_mem_pool))
        yield
