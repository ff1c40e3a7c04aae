"""SGLang's radix cache, spending a small window pool on the windows that bring hits.

The tree core is unchanged. We choose which backups carry a window, and hold SGLang's host
lock on resume points, so that its own eviction takes everything else first.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

from sglang.srt.mem_cache.unified_cache.cache_action import BackupKV
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from torch import Tensor

from sgl_dsv4_pools.compat.hicache import CacheInitParams
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.host.resume import ResumePoints

FULL, WINDOW = ComponentType.FULL, ComponentType.SWA
# While the device holds a window, SGLang cannot evict its host copy. These are the shares of
# the pool that such copies may take. A leaf can wait: it is backed up as the device evicts it.
_DOUBLED_SHARE, _DOUBLED_SHARE_INSIDE = 0.25, 0.5
_CHECKS_A_BACKUP = 16


class _Turn(NamedTuple):
    start: int  # the node that the request matched
    ends: list[int]


class HostCache(UnifiedRadixCache):
    def __init__(self, params: CacheInitParams) -> None:
        # Our locks go oldest first, which would overrule another policy or an open session.
        is_lru = params.eviction_policy.lower() == "lru"
        self._locks_resume_points = is_lru and not params.enable_session_radix_cache
        self._leaving: int | None = None  # the leaf that the device is evicting
        self.window_misses: Any = None  # a counter of tokens, once metrics are on
        super().__init__(params)

    def init_hicache(self, server_args: object, params: CacheInitParams) -> None:
        super().init_hicache(server_args, params)
        self._forget()

    def _reset_full(self) -> None:
        super()._reset_full()
        if self.cache_controller is not None:
            self._forget()

    def _forget(self) -> None:
        held = self.swa_kv_pool_host.size + self.token_to_kv_pool_allocator.size_swa
        self._resume = ResumePoints(held // LOGICAL_PAGE_TOKENS, self._lock, self._unlock)
        self._doubled: OrderedDict[int, int] = OrderedDict()  # node -> window tokens
        self._doubled_tokens = 0

    def _lock(self, node: int) -> object:
        return self.inc_host_lock_ref(node).to_dec_params() if self._locks_resume_points else None

    def _unlock(self, node: int, lock: object) -> None:
        self.dec_host_lock_ref(node, lock)

    # Learning where conversations resume.

    def insert(self, params: Any) -> Any:
        result = super().insert(params)
        if result.swa_branch_inserted:
            self._resume.keep_fork(result.last_device_node)
            self._protect(result.last_device_node)
        return result

    def checkpoint_into_tree(self, req: Any, *, up_to: int, **kwargs: object) -> None:
        if self.disable:
            super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
            return
        turn = getattr(req, "_dsv4_pools_turn", None)
        if turn is None:
            turn = req._dsv4_pools_turn = _Turn(req.last_node, [])
            if self.window_misses and req.swa_branching_seqlen:
                self.window_misses.inc(
                    max(req.swa_branching_seqlen - req.kv.cache_protected_len, 0)
                )
        super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        if up_to < len(req.origin_input_ids) or self.tree_core.is_root(req.last_node):
            return
        path = self._recent_ancestors(req.last_node, turn)
        is_first = not turn.ends
        self._resume.keep_end(req.last_node, turn.ends)
        if is_first and turn.start != req.last_node and turn.start in path:
            self._resume.continued(turn.start, turn.ends)
        for node in path:
            self._protect(node)

    def _recent_ancestors(self, node: int, turn: _Turn) -> list[int]:
        """The turn's nodes that `node` descends from. A retraction may have lost the others."""
        wanted = {node, turn.start, *turn.ends}
        found: list[int] = []
        while len(found) < len(wanted) and not self.tree_core.is_root(node):
            found += [node] * (node in wanted)
            node = self.tree_core.get_parent_node_id(node)
        return found

    def _protect(self, node: int) -> None:
        """Lock a resume point that is on the host, and send its window after it if need be."""
        if node not in self._resume or not self.tree_core.is_backuped(node):
            return
        self._resume.backed_up(node)
        if (
            not self._resume.is_leaf(node)
            and node not in self.ongoing_write_through
            and self.tree_core.needs_incremental_component_backup(node)
        ):
            self._apply_cache_action(BackupKV([node]))

    # Choosing which backups carry a window.

    def _execute_kv_backup(
        self,
        node_id: int,
        device_value: Tensor,
        comp_xfers: Any,
        sidecar_xfers: object,
        **options: Any,
    ) -> Tensor | None:
        nodes = options.get("node_ids") or [node_id]
        tokens = sum(len(transfer.device_indices) for transfer in comp_xfers.get(WINDOW, ()))
        if tokens and len(nodes) > 1:
            return None  # SGLang then offers the nodes one by one; their copies still merge
        if tokens and not self._make_window_room(nodes[0], tokens):
            del comp_xfers[WINDOW]  # the pages go without it
        indices = super()._execute_kv_backup(
            node_id, device_value, comp_xfers, sidecar_xfers, **options
        )
        if indices is not None and WINDOW in comp_xfers:
            self._doubled_tokens += tokens - self._doubled.get(nodes[0], 0)
            self._doubled[nodes[0]] = tokens
        return indices

    def _track_write_through_node(self, node_id: int, *args: object, **kwargs: object) -> None:
        super()._track_write_through_node(node_id, *args, **kwargs)
        self._resume.backed_up(node_id)

    def _make_window_room(self, node: int, tokens: int) -> bool:
        pool, wanted = self.swa_kv_pool_host, node in self._resume
        if not (wanted and (self.is_write_back or node == self._leaving)):
            inside = wanted and not self._resume.is_leaf(node)
            share = _DOUBLED_SHARE_INSIDE if inside else _DOUBLED_SHARE
            if not self._may_double(int(pool.size * share) - tokens):
                return False

        def is_host_only(kept: int) -> bool:
            return self.tree_core.component_has_host_value_only(kept, WINDOW)

        while (short := tokens - pool.available_size()) > 0:
            if not self.evict_host(short, WINDOW) and not (
                wanted and self._resume.give_up_oldest(is_host_only)
            ):
                return False
        return True

    def _may_double(self, allowed_tokens: int) -> bool:
        """The tree does not say when the device drops a window, so look at the oldest few."""
        for _ in range(min(len(self._doubled), _CHECKS_A_BACKUP)):
            if self._doubled_tokens <= allowed_tokens:
                break
            node, tokens = self._doubled.popitem(last=False)
            if self._device_has_window(node):
                self._doubled[node] = tokens
            else:
                self._doubled_tokens -= tokens
        return self._doubled_tokens <= allowed_tokens

    def _device_has_window(self, node: int) -> bool:
        try:
            return self.tree_core.get_component_device_value(node, WINDOW) is not None
        except KeyError:  # the node is gone
            return False

    # Evicting.

    def _evict_device_leaf(self, node_id: int, tracker: object) -> object:
        if (
            not self.is_write_back
            and node_id in self._resume
            and self.tree_core.is_backuped(node_id)
            and self.tree_core.needs_incremental_component_backup(node_id)
        ):
            self._leaving = node_id
            self._execute_and_commit_kv_backup(BackupKV([node_id]), write_back=True)
            self._leaving = None
            if self._can_fence_write_back_on_streams():
                self._fence_write_back_on_streams()
            else:
                self.writing_check(write_back=True)
        return super()._evict_device_leaf(node_id, tracker)

    def evict_host(self, num_tokens: int, component_type: ComponentType = FULL) -> int:
        freed = super().evict_host(num_tokens, component_type)
        while (
            component_type == FULL
            and freed < num_tokens
            and (
                self._resume.give_up_oldest(self.tree_core.is_full_device_evicted)
                or (self.is_write_back and self._resume.give_up_oldest(lambda _: True))
            )
        ):
            freed += super().evict_host(num_tokens - freed, component_type)
        return freed
