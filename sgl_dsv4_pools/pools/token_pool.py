"""The top-level pool, which builds our buffers."""

from functools import cached_property
from typing import Any

import torch
from sglang.srt.mem_cache import deepseek_v4_memory_pool as stock
from sglang.srt.runtime_context import get_exec, get_spec

from sgl_dsv4_pools.compat.pools import BufInfos
from sgl_dsv4_pools.geometry.layout import CacheOptions, Component, Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import addressed_page_count
from sgl_dsv4_pools.geometry.regions import Region, require_disjoint
from sgl_dsv4_pools.geometry.sharding import WHOLE
from sgl_dsv4_pools.pools.buffers import GIB, IndexerPool, KVPool, UniformFP8KVPool
from sgl_dsv4_pools.pools.registration import as_buf_infos, as_regions, kv_regions, state_regions

_OUR_KV_POOL = {
    stock.DeepSeekV4SingleKVPool: KVPool,
    stock.DeepSeekV4UniformFP8KVPool: UniformFP8KVPool,
}


class TokenToKVPool(stock.DeepSeekV4TokenToKVPool):
    shares_prefixes_on_decode = False  # safe only under the hooks of `pd/decode/prefix_cache.py`
    shard = WHOLE  # of the c4 pages
    draft: "TokenToKVPool | None" = None  # DSpark's, once its SWA pages are digested with ours

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layout = layout_of(self)
        self.mem_usage = sum(tensor.nbytes for tensor in self._tensors()) / GIB

    @property
    def addressed_pages(self) -> int:
        tokens = self.c128_size * 128 if self.full_size is None else self.full_size
        return addressed_page_count(tokens, self.page_size)

    @property
    def supports_decode_radix_cache(self) -> bool:
        return self.shares_prefixes_on_decode

    @property
    def is_hisparse(self) -> bool:
        return isinstance(self.kv_pools.get(4), stock.HiSparseC4DevicePool)

    @property
    def record_widths(self) -> tuple[int, int]:
        """The bytes of a c4 record's values, and of its scales where those lie apart."""
        form = self.c4_kv_pool.kv_layout
        if form.is_interleaved or not form.scale_bytes:
            return form.bytes_per_token, 0
        return form.data_bytes, form.scale_bytes

    def get_contiguous_buf_infos(self) -> BufInfos:
        if self.is_hisparse:  # its c4 pool holds fewer pages than are addressed, on purpose
            return super().get_contiguous_buf_infos()
        return as_buf_infos(self._regions["kv"])

    def get_state_buf_infos(self) -> BufInfos:
        # A window kept by request (encoder replay) is not paged as the layout describes.
        if self.is_hisparse or self.request_window is not None:
            return super().get_state_buf_infos()
        return as_buf_infos(self._regions["window"])

    def get_request_state_buf_infos(self) -> BufInfos:
        if self.is_hisparse:
            return super().get_request_state_buf_infos()
        return as_buf_infos(self._regions["request"])

    @cached_property
    def _regions(self) -> dict[Component, list[Region]]:
        layout, request_state = self.layout, super().get_request_state_buf_infos()
        regions: dict[Component, list[Region]] = {
            "kv": kv_regions(layout, self._kv_allocations(), self.addressed_pages, self.shard),
            "request": state_regions(layout, "request", request_state),
        }
        if self.request_window is None:
            regions["window"] = state_regions(layout, "window", super().get_state_buf_infos())
        require_disjoint(region for group in regions.values() for region in group)
        return regions

    def _kv_allocations(self) -> list[Region]:
        return as_regions(*super().get_contiguous_buf_infos())

    def _make_kv_pool(self, *, cls: type = stock.DeepSeekV4SingleKVPool, **kwargs: Any) -> Any:
        return super()._make_kv_pool(cls=_OUR_KV_POOL.get(cls, cls), **kwargs)

    def _make_indexer_pool(self, *sizes: Any, force_fp4: bool = False, **_: Any) -> IndexerPool:
        if not force_fp4:
            return IndexerPool(*sizes, global_page_size=self.page_size)
        # Ratios 1 and 2: the size that SGLang passes covers the reserved page already.
        pool = IndexerPool(*sizes, use_fp4_indexer=True)
        pool.index_k_rne = True
        return pool

    def _tensors(self) -> list[torch.Tensor]:
        window = self.request_window
        windows = [self.swa_kv_pool] if window is None else [window.state, window.workspace]
        kv_pools = [pool for pool in (*windows, *self.kv_pools.values()) if pool is not None]
        states = (*self.compress_state_pools, *self.indexer_compress_state_pools)
        return [
            *(buffer for pool in kv_pools for buffer in pool.kv_buffer),
            *(
                keys
                for pool in self.index_pools.values()
                for keys in pool.index_k_with_scale_buffer
            ),
            *(state.kv_score_buffer.kv_score for state in states if state is not None),
        ]


def layout_of(pool: Any) -> Layout:
    """The layout that a V4 pool, ours or SGLang's, was built to."""
    shape = ModelShape(
        ratios=tuple(pool.compression_ratios),
        kv_source_layers=tuple(pool.kv_source_layers),
        draft_layers=0,  # a draft has a pool of its own
        head_dim=pool.qk_nope_head_dim + pool.qk_rope_head_dim,
        index_head_dim=pool.indexer_head_dim,
    )
    spec, window = get_spec(), pool.swa_kv_pool
    dtypes = [config.state_dtype for config in pool.compressed_pool_configs.values()]
    options = CacheOptions(
        indexer_format="fp4" if get_exec().kernel.enable_deepseek_v4_fp4_indexer else "fp8",
        kv_layout="uniform_fp8" if pool.uniform_fp8 else pool.kv_layout.value,
        compressed_kv_layout=(pool.compressed_kv_layout_option or "auto").lower(),
        state_dtype="bfloat16" if torch.bfloat16 in dtypes else "float32",
        online_c128=bool(stock.ONLINE_C128),
        draft_tokens=(spec.speculative_algorithm and spec.speculative_num_draft_tokens) or 0,
        window_page_size=pool.swa_page_size if window is None else window.page_size,
        layers=range(pool._stage_start, pool._stage_end),
    )
    return Layout(shape, options)
