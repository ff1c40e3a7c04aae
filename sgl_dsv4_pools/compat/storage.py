"""What choosing the SWA pages of a store takes, and how `fast_file` finds its folder."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import describes
from sgl_dsv4_pools.compat.request import HiCacheReq
from sgl_dsv4_pools.config.features import HOST, SPARSE_SWA
from sgl_dsv4_pools.config.releases import FULL_RELEASE

_SPARSE = (SPARSE_SWA,)


@describes(
    "srt.mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController",
    needed_by=(HOST,),
    since=FULL_RELEASE,
)
class StoringController(Protocol):
    storage_host_pool: object  # a backend is built on it

    def write_storage(
        self, host_indices: object, token_ids: object, hash_value: object, prefix_keys: object,
        extra_pools: object, **more: object,
    ) -> int: ...  # fmt: skip


@describes("srt.mem_cache.hicache_storage.PoolTransfer", needed_by=_SPARSE)
class SparseTransfer(Protocol):
    name: str
    keys: list[str] | None
    host_indices: object
    indices_from_pool: str | None


@describes(
    "srt.mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface",
    needed_by=_SPARSE,
)
class HashedTree(Protocol):
    def get_hash_values(self, node_id: int) -> list[str]: ...
    def get_parent_node_id(self, node_id: int) -> int | None: ...


@describes("srt.mem_cache.unified_radix_cache.UnifiedRadixCache", needed_by=_SPARSE)
class SparseCache(Protocol):
    cache_controller: Any
    tree_core: HashedTree
    enable_storage: bool
    _heals_storage_swa_gap: bool
    _storage_swa_gap_end_by_reqid: Mapping[Hashable, int]


@describes("srt.managers.req.Req", needed_by=_SPARSE)
class SparseReq(HiCacheReq, Protocol):
    last_node: int
    cache_request_handle: Hashable
