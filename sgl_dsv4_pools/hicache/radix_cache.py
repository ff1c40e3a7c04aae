"""SGLang's radix cache over a host pool that KV pages and SWA pages share.

SGLang keeps one LRU order for each, and the tree is unchanged. We only choose which of the two
gives up its oldest entry. That choice reads no clock, so every rank makes the same one.
"""

from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from torch import Tensor

from sgl_dsv4_pools.compat import sglang_0_5
from sgl_dsv4_pools.compat.hicache import CacheInitParams
from sgl_dsv4_pools.compat.request import HiCacheReq
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.hicache.host_pools import HostPool
from sgl_dsv4_pools.hicache.metrics import HostMetrics

FULL, SWA = ComponentType.FULL, ComponentType.SWA
# SGLang evicts whole nodes until it has the tokens asked for, so this takes just the oldest.
_ONE_NODE = 1
HostLocks = list[tuple[int, object]]  # each node, with SGLang's receipt
_IS_COUNTED = "_dsv4_pools_counted"  # on a request


def evicts_by_lru(params: CacheInitParams) -> bool:
    """One pool needs that: it would overrule another policy or an open session."""
    return params.eviction_policy.lower() == "lru" and not params.enable_session_radix_cache


class HostCache(UnifiedRadixCache):
    full_kv_pool_host: HostPool
    swa_kv_pool_host: HostPool
    metrics: HostMetrics | None = None
    on_prefilled: Callable[["HostCache", HiCacheReq], None] | None = None
    reserved_swa_pages = 0  # up to so many never make way for KV pages
    _is_swa_next = True

    @property
    def keeps_swa_pages(self) -> bool:
        """Under encoder replay it does not, and a hit may end at any KV page."""
        return self.swa_kv_pool_host.width > 0

    def init_hicache(self, server_args: object, params: CacheInitParams) -> None:
        super().init_hicache(server_args, params)
        if not self.disable:
            sglang_0_5.watch_checkpoints(self, self._checkpoint)

    def _checkpoint(self, checkpoint: Callable[[], None], req: HiCacheReq, up_to: int) -> None:
        if self.metrics and not hasattr(req, _IS_COUNTED):
            setattr(req, _IS_COUNTED, True)
            missed = (req.swa_branching_seqlen or 0) - req.kv.cache_protected_len
            self.metrics.missed_tokens.inc(max(missed, 0))
            self.metrics.swa_pages.set(self.swa_kv_pool_host.num_held)
        checkpoint()
        if self.on_prefilled and up_to >= len(req.origin_input_ids):
            self.on_prefilled(self, req)

    def _execute_kv_backup(
        self,
        node_id: int,
        device_value: Tensor,
        comp_xfers: object,
        sidecar_xfers: object,
        **options: Any,
    ) -> Tensor | None:
        locks = []
        if self.is_write_back and not len(device_value):
            # Only the SWA page is missing. Making room for it must not take the node's KV pages,
            # which SGLang sees as duplicates of the device's.
            locks = self.lock_host(options.get("node_ids") or [node_id])
        try:
            # Sidecars name what storage holds. Our copies move a page whole.
            return super()._execute_kv_backup(node_id, device_value, comp_xfers, [], **options)
        finally:
            self.unlock_host(locks)

    def lock_host(self, node_ids: Iterable[int]) -> HostLocks:
        return [(each, self.inc_host_lock_ref(each).to_dec_params()) for each in node_ids]

    def unlock_host(self, locks: HostLocks) -> None:
        for node_id, receipt in locks:
            self.dec_host_lock_ref(node_id, receipt)

    def evict_host(self, num_tokens: int, component_type: ComponentType = FULL) -> int:
        kv, swa = self.full_kv_pool_host, self.swa_kv_pool_host
        if kv.blocks is not swa.blocks or not self.keeps_swa_pages:
            return super().evict_host(num_tokens, component_type)
        if component_type == SWA:
            pool, incoming = swa, ceil_div(num_tokens, LOGICAL_PAGE_TOKENS)
        else:
            pool, incoming = kv, 0
        before = pool.available_size()
        while pool.available_size() < before + num_tokens:
            if not self._evict_oldest(swa.num_held + incoming > self.reserved_swa_pages):
                break
        return pool.available_size() - before

    def _evict_oldest(self, may_take_swa: bool) -> bool:
        """Whether anything left.

        The tree shows no ages, but a prompt's end is in both orders, and leaves both at once.
        So following each order in turn up to the next end keeps the two in step.
        """
        if not may_take_swa:
            return self._evict_kv()
        if self._is_swa_next:
            return self._evict_swa() or self._evict_kv()
        return self._evict_kv() or self._evict_swa()

    def _evict_kv(self) -> bool:
        num_swa_pages = self.swa_kv_pool_host.num_held
        freed = super().evict_host(_ONE_NODE, FULL)
        if self.swa_kv_pool_host.num_held < num_swa_pages:
            self._is_swa_next = True
        return freed > 0

    def _evict_swa(self) -> bool:
        num_kv_pages = self.full_kv_pool_host.num_held
        freed = super().evict_host(_ONE_NODE, SWA)
        if self.full_kv_pool_host.num_held < num_kv_pages:
            self._is_swa_next = False
        return freed > 0
