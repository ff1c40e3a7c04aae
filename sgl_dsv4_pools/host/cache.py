"""Spends the host's bytes on the pages and windows that bring hits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.mem_cache.unified_cache.cache_action import BackupKV
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from torch import Tensor

from sgl_dsv4_pools.compat import older
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.host.marking import FULL, WINDOW, MarkingCache
from sgl_dsv4_pools.host.resume import ENDS, Point
from sgl_dsv4_pools.host.worth import LEAST_STAY, RESUME_KINDS, SPARE_KINDS, Kind

_PAGE = LOGICAL_PAGE_TOKENS


class HostCache(MarkingCache):
    keeps_every_window = False
    _leaving: int | None = None  # the leaf that the device is evicting

    # Choosing which backups carry a window.

    def _execute_kv_backup(
        self,
        node_id: int,
        device_value: Tensor,
        comp_xfers: Any,
        sidecar_xfers: Any,
        **options: Any,
    ) -> Tensor | None:
        nodes = options.get("node_ids") or [node_id]
        tokens = sum(len(transfer.device_indices) for transfer in comp_xfers.get(WINDOW, ()))
        if tokens and len(nodes) > 1:
            return None  # SGLang then offers the nodes one by one; their copies still merge
        point = self._resume.get(nodes[0])
        if tokens and not self._admit(point, tokens, len(device_value)):
            del comp_xfers[WINDOW]  # the pages go without it
        # Sidecars name what storage holds. Our copies move a page or a window whole.
        indices = super()._execute_kv_backup(node_id, device_value, comp_xfers, [], **options)
        if indices is None:
            return None
        windows = tokens * self.swa_kv_pool_host.width * (WINDOW in comp_xfers)
        self._resume.worth.stored((len(indices) + windows) // _PAGE)
        if WINDOW in comp_xfers and point:
            self._resume.copied(point)
        return indices

    def _track_write_through_node(self, node_id: int, *args: object, **kwargs: object) -> None:
        super()._track_write_through_node(node_id, *args, **kwargs)
        point = self._resume.get(node_id)
        if point and (point.kind in ENDS or point.is_on_host):
            self._lock(point)

    def _admit(self, point: Point | None, tokens: int, page_tokens: int) -> bool:
        pool = self.swa_kv_pool_host
        wanted = tokens + ceil_div(page_tokens, pool.width * _PAGE) * _PAGE * self._shares_blocks
        stay = self._resume.worth.stay[point.kind] if point else LEAST_STAY
        is_resumed = bool(point and point.kind in RESUME_KINDS)
        is_leaving = self.is_write_back or bool(point and point.node == self._leaving)
        is_roomy = pool.available_size() >= wanted + pool.size // 16
        if not (self.keeps_every_window or self.enable_storage):
            if not is_roomy and self._shares_blocks and stay == LEAST_STAY:
                return False
            if not is_leaving:
                if point and point.is_leaf and not is_roomy:
                    return False  # it is backed up as the device evicts it
                # While the device holds a window, SGLang cannot evict its host copy.
                share = 0.6 if is_resumed else 0.45 if stay > 1 / 4 else 0.25
                if self._resume.doubled * _PAGE + tokens > pool.size * share:
                    return False
        if (short := wanted - pool.available_size()) > 0:
            self._evict_windows(short, is_resumed)
        return pool.available_size() >= wanted

    # Evicting.

    def _evict_device_leaf(self, node_id: int, tracker: object) -> object:
        if (
            not self.is_write_back
            and (point := self._resume.get(node_id))
            and self._resume.worth.stay[point.kind] > LEAST_STAY
            and self.tree_core.is_backuped(node_id)
            and older.has_unsaved_window(self.tree_core, node_id)
        ):
            self._leaving = node_id
            self._execute_and_commit_kv_backup(BackupKV([node_id]), write_back=True)
            self._leaving = None
            older.wait_for_backups(self)
        return super()._evict_device_leaf(node_id, tracker)

    def _evict_components(
        self, request_by_type: object, tracker: Any, *more: object, **named: object
    ) -> None:
        before = tracker[WINDOW]
        super()._evict_components(request_by_type, tracker, *more, **named)
        if tracker[WINDOW] > before:
            self._resume.device_dropped((tracker[WINDOW] - before) // _PAGE)

    def evict_host(self, num_tokens: int, component_type: ComponentType = FULL) -> int:
        if component_type == WINDOW:
            return self._evict_windows(num_tokens, is_for_resume=False)

        def give_up() -> bool:
            resume = self._resume
            if self._shares_blocks:
                found = resume.give_up_overdue(tuple(Kind))
            else:
                found = resume.give_up_oldest(self.tree_core.is_full_device_evicted)
            # Written back, SGLang can also reclaim the pages that both hold.
            return found or (self.is_write_back and resume.give_up_oldest(lambda _: True))

        return self._evict_host(num_tokens, FULL, give_up)

    def _evict_windows(self, tokens: int, is_for_resume: bool) -> int:
        takes_any = is_for_resume or self._shares_blocks or self.enable_storage
        kinds = tuple(Kind) if takes_any else SPARE_KINDS
        return self._evict_host(tokens, WINDOW, partial(self._resume.give_up_overdue, kinds))

    def _evict_host(self, tokens: int, part: ComponentType, give_up: Callable[[], bool]) -> int:
        pool = self.full_kv_pool_host if part == FULL else self.swa_kv_pool_host
        before = pool.available_size()
        while (short := before + tokens - pool.available_size()) > 0:
            if self._shares_blocks:
                freed = super().evict_host(1, WINDOW) or super().evict_host(short, FULL)
            else:
                freed = super().evict_host(short, part)
            if not freed and not give_up():
                break
        return pool.available_size() - before
