"""The radix cache of a rank whose host tier others may read: the tree's side of that."""

from collections.abc import Sequence
from typing import Protocol

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertResult, MatchPrefixParams
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer, PoolTransferResult
from sglang.srt.mem_cache.unified_cache.cache_action import BackupKV
from sglang.srt.mem_cache.unified_cache.components import CacheTransferPhase

from sgl_dsv4_pools.compat.node import MatchResult, NodeTreeCore, RadixKey
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import HostPool
from sgl_dsv4_pools.hicache.radix_cache import FULL, SWA, HostCache, HostLocks
from sgl_dsv4_pools.hicache.transfer_engine import CopyEngine


class Listener(Protocol):
    def before_step(self) -> None: ...
    def after_step(self) -> None: ...
    def note_insert(self, node_id: int) -> None: ...
    def note_backup(self, node_ids: Sequence[int]) -> None: ...
    def note_load(self, host_indices: torch.Tensor) -> None: ...
    def events_to_publish(self, new_events: list[object]) -> list[object]: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


class NodeCache(HostCache):
    tree_core: NodeTreeCore
    listener: Listener | None = None
    _has_storage = False

    @property
    def enable_storage(self) -> bool:
        return self._has_storage

    @enable_storage.setter
    def enable_storage(self, value: bool) -> None:
        """For the tree this means only that it hashes its pages, which we need."""
        self._has_storage, self.tree_core.enable_storage = value, True

    def check_hicache_events(self) -> None:
        """SGLang's own synchronises the TP ranks, so what one wrote before, all see after."""
        if self.listener:
            self.listener.before_step()
        super().check_hicache_events()
        if self.listener:
            self.listener.after_step()

    def insert(self, params: object) -> InsertResult:
        result = super().insert(params)
        if self.listener and result.last_device_node is not None:
            self.listener.note_insert(result.last_device_node)
        return result

    def _finish_write_through_ack(self, ack_id: int) -> None:
        node_ids = self.ongoing_write_through[ack_id].publish_node_ids
        super()._finish_write_through_ack(ack_id)
        if self.listener:
            self.listener.note_backup(node_ids)

    def _commit_load_back(
        self, node_id: int, device_indices: torch.Tensor, kv_xfer: PoolTransfer, comp_xfers: object
    ) -> None:
        if self.listener:
            self.listener.note_load(kv_xfer.host_indices)
        super()._commit_load_back(node_id, device_indices, kv_xfer, comp_xfers)

    def take_events(self) -> list[object]:
        events = super().take_events()
        return self.listener.events_to_publish(events) if self.listener else events

    def reset(self) -> None:
        if self.listener:
            self.listener.reset()
        super().reset()

    def release_host_resources(self) -> None:
        if self.listener:
            self.listener.close()
            self.listener = None
        super().release_host_resources()

    @property
    def copy_engine(self) -> CopyEngine:
        return self.cache_controller.l2_transfer_engine

    @property
    def longest_borrowed_pages(self) -> int:
        """Of one copy from a neighbour, or one loan to it."""
        return self.full_kv_pool_host.size // LOGICAL_PAGE_TOKENS // 2

    def has_room_to_borrow(self, taken_pages: int, more_pages: int) -> bool:
        """Several copies get a third of the tier, and so do several loans. The rest is its own."""
        third = self.full_kv_pool_host.size // LOGICAL_PAGE_TOKENS // 3
        return not taken_pages or taken_pages + more_pages <= third

    def look_up(self, key: RadixKey) -> MatchResult:
        return self.match_prefix(MatchPrefixParams(key=key))

    def allocate_host(self, pool: HostPool, num_pages: int) -> torch.Tensor | None:
        tokens = num_pages * LOGICAL_PAGE_TOKENS
        if (lacking := tokens - pool.available_size()) > 0:
            self.evict_host(lacking, SWA if pool is self.swa_kv_pool_host else FULL)
        return pool.alloc(tokens)

    def can_end_hit(self, node_id: int) -> bool:
        if not self.keeps_swa_pages:
            return True
        tree = self.tree_core
        on_device = tree.get_component_device_value(node_id, SWA) is not None
        return on_device or tree.component_has_host_value_only(node_id, SWA)

    def back_up_path(self, node_id: int) -> HostLocks:
        """Start the backup of all that the prefix lacks in the host tier, and keep it there."""
        tree = self.tree_core
        (path,) = tree.collect_path_info([node_id])
        locks = self.lock_host(node.node_id for node in path)
        on_device = [node.node_id for node in path if node.full_value_len is not None]
        wanted = [each for each in on_device if not tree.is_backuped(each)]
        if node_id in on_device and tree.needs_incremental_component_backup(node_id):
            wanted.append(node_id)  # for its SWA page
        self._queue_write_through_backup(BackupKV(wanted))
        self.flush_pending_backups()
        return locks

    def insert_host_pages(
        self, parent_id: int, key: RadixKey, hashes: list[str], indices: torch.Tensor
    ) -> int | None:
        """Below a node that has none of them. Returns their node, or None if it has freed them."""
        result = self.tree_core.insert_host(parent_id, key, indices, hashes)
        self._apply_cache_actions(result.cache_actions)
        if result.host_insert_dropped:
            self.full_kv_pool_host.free(indices)
            return None
        self.full_kv_pool_host.free(indices[: result.prefix_len])
        return result.inserted_host_node

    def attach_swa_page(self, node_id: int, indices: torch.Tensor | None) -> list[int]:
        """To the last page of a node in the host tier. Returns the node's parts, if it splits."""
        if indices is None:
            return [node_id]
        if self.can_end_hit(node_id):
            self.swa_kv_pool_host.free(indices)
            return [node_id]
        parent = self.tree_core.get_parent_node_id(node_id)
        actions: list[object] = []
        self.tree_core.commit_hicache_transfers(
            parent,
            CacheTransferPhase.PREFETCH,
            {SWA: [PoolTransfer(name=PoolName.SWA, host_indices=indices)]},
            cache_actions=actions,
            insert_result=InsertResult(0, self.length_to(node_id), inserted_host_node=node_id),
            pool_storage_result=PoolTransferResult(0, {PoolName.SWA: 1}),
        )
        self._apply_cache_actions(actions)
        new_parent = self.tree_core.get_parent_node_id(node_id)
        return [node_id] if new_parent == parent else [new_parent, node_id]

    def length_to(self, node_id: int) -> int:
        (path,) = self.tree_core.collect_path_info([node_id])
        return path[-1].path_end if path else 0

    def write_out(self) -> None:
        """Move all that the GPU has cached to the host tier. The hottest pages go last."""
        self.writing_check(write_back=True)
        self.is_write_back = True  # under another policy an eviction would drop them
        self.evict(EvictParams(num_tokens=self.full_evictable_size()))
        self.writing_check(write_back=True)
