"""SGLang's radix cache, marking where requests resume.

The tree core is unchanged. We hold SGLang's host lock on every window kept, so that its own
eviction takes only what we have given up.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sglang.srt.mem_cache.unified_cache.cache_action import BackupKV
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from sgl_dsv4_pools.compat import older
from sgl_dsv4_pools.compat.hicache import CacheInitParams
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.host.metrics import HostMetrics
from sgl_dsv4_pools.host.proof import round_trip
from sgl_dsv4_pools.host.resume import ENDS, Match, Point, ResumePoints, page_prints
from sgl_dsv4_pools.host.worth import Kind, Worth
from sgl_dsv4_pools.protocol.canary import HOST_PROOF, is_canary

FULL, WINDOW = ComponentType.FULL, ComponentType.SWA
_PAGE = LOGICAL_PAGE_TOKENS
_SHORT_PAGES = 16


class _Turn(NamedTuple):
    prints: list[int]
    ends: list[Point]
    is_return: bool  # it continues a conversation, or mostly repeats a prompt


def follows_own_order(params: CacheInitParams) -> bool:
    """Our locks go oldest first, which would overrule another policy or an open session."""
    return params.eviction_policy.lower() == "lru" and not params.enable_session_radix_cache


class MarkingCache(UnifiedRadixCache):
    def __init__(self, params: CacheInitParams) -> None:
        self._locks = follows_own_order(params)
        # Of the last insert: where it ended and forked, as node and page, and if it made a leaf.
        self._inserted: tuple[int, int] | None = None
        self._fork: tuple[int, int] | None = None
        self._grew = False
        self._delivered: int | None = None  # where storage's last prefix ends
        self.metrics: HostMetrics | None = None
        super().__init__(params)

    def init_hicache(self, server_args: object, params: CacheInitParams) -> None:
        super().init_hicache(server_args, params)
        self.tree_core.insert_host = partial(self._insert_host, self.tree_core.insert_host)
        if not self.disable:
            older.watch_checkpoints(self, self._checkpoint)
        self._forget()

    def _reset_full(self) -> None:
        super()._reset_full()
        if self.cache_controller is not None:
            self._forget()

    def _forget(self) -> None:
        pages, windows = self.full_kv_pool_host, self.swa_kv_pool_host
        self._shares_blocks = pages.blocks is windows.blocks
        worth = Worth(learns=self._shares_blocks, doubles=not self.is_write_back)
        self._resume = ResumePoints(
            worth,
            len(pages.blocks.rows),
            windows.width,
            self._device_windows,
            self.dec_host_lock_ref,
        )

    def match_prefix(self, params: Any) -> Any:
        result = super().match_prefix(params)
        if not self.disable and (point := self._resume.get(result.best_match_node)):
            self._resume.refresh(point)
        if params.req is not None:
            loaded_window = older.loads_window(result)
            params.req._dsv4_pools_loaded = (result.host_hit_length // _PAGE, loaded_window)
        return result

    def insert(self, params: Any) -> Any:
        result = super().insert(params)
        if params.key is not None and result.last_device_node is not None:
            self._key, self._grew = params.key, result.prefix_len < len(params.key)
            self._inserted = (result.last_device_node, len(params.key) // _PAGE)
            if result.swa_branch_inserted:
                self._fork = self._inserted
        return result

    def _checkpoint(self, checkpoint: Callable[[], None], req: Any, up_to: int) -> None:
        turn = req._dsv4_pools_turn = getattr(req, "_dsv4_pools_turn", None) or self._begin(req)
        self._fork = self._inserted = None
        checkpoint()
        if self._inserted is None or self.tree_core.is_root(self._inserted[0]):
            return
        node, page = self._inserted
        if page > len(turn.prints):
            turn.prints[:] = _prints(req, (req.origin_input_ids + req.output_ids)[:up_to])
        if self._fork:
            self._mark(*self._fork, Kind.FORK, turn)
        if up_to < len(req.origin_input_ids):
            self._mark(node, page, Kind.CHUNK_END, turn, Kind.BEFORE_CHUNK_END)
            return
        kind = Kind.SHORT_END if page < _SHORT_PAGES else Kind.END
        if turn.is_return and not (self.is_write_back or self.tree_core.is_backuped(node)):
            # Selective writes wait for a second hit, and a conversation's end gets only one.
            older.back_up_with_ancestors(self, node)
        end = self._mark(node, page, kind, turn, Kind.BEFORE_END, self._grew)
        for earlier in turn.ends:  # they stay too: the next prompt may drop the output
            if earlier is not end and self._resume.is_live(earlier):
                earlier.is_leaf = False
                self._protect(earlier)
        if end.kind in ENDS and end not in turn.ends:
            end.turn = turn.ends
            turn.ends.append(end)
        if is_canary(req.rid) and not hasattr(req, HOST_PROOF):
            setattr(req, HOST_PROOF, round_trip(self, req, page))

    def _begin(self, req: Any) -> _Turn:
        prints, hit = _prints(req, req.origin_input_ids), req.kv.cache_protected_len // _PAGE
        held = max((req.swa_branching_seqlen or 0) // _PAGE, hit)
        if self.metrics:
            self.metrics.missed_tokens.inc((held - hit) * _PAGE)
            self.metrics.windows.set(self.swa_kv_pool_host.num_held)
        usable = (len(req.origin_input_ids) - 1) // _PAGE
        match = Match(min(hit, usable), held, *getattr(req, "_dsv4_pools_loaded", (0, False)))
        path = self._resume.begin(prints[:usable], match)
        turn = _Turn(prints, [], 2 * held > len(prints) or any(p.kind in ENDS for _, p in path))
        if (start := self._resume.get(req.last_node)) and start.kind in ENDS:
            path.append((hit, self._resume.mark(start.node, start.kind)))
        elif hit:
            self._mark(req.last_node, hit, Kind.FORK, turn)
        for page, point in path:
            if point.kind in ENDS and page < len(prints):
                for end in point.turn or [point]:
                    if end.kind in ENDS and end.turn is point.turn:
                        self._resume.change(end, Kind.EARLIER_END)
            if point.is_leaf and page < len(prints):
                point.is_leaf = False
                self._protect(point)
        return turn

    def _mark(
        self,
        node: int,
        page: int,
        kind: Kind,
        turn: _Turn,
        kind_before: Kind | None = None,
        is_leaf: bool = False,
    ) -> Point:
        """SGLang keeps the windows before a new leaf's own in its parent."""
        first = max(page - max(self._device_windows(node), 1), 0)
        if kind_before and first:
            parent = older.parent_of(self.tree_core, node, lambda: self._key[: first * _PAGE])
            if not self._resume.get(parent) and self._device_windows(parent):
                self._mark(parent, first, kind_before, turn)
        point = self._resume.mark(node, kind, turn.prints[first:page])
        point.is_leaf = point.kind in ENDS and (is_leaf or point.is_leaf)
        self._protect(point)
        return point

    def _handle_prefetch_result(self, operation: Any) -> None:
        """What storage has delivered must last until its request runs."""
        self._delivered = None
        super()._handle_prefetch_result(operation)
        if self._delivered is not None:
            self._protect(point := self._resume.mark(self._delivered, Kind.END))
            if not self._device_windows(point.node):
                self._resume.left_device(point)

    def _insert_host(self, insert: Callable[..., Any], *args: object, **kwargs: object) -> object:
        result = insert(*args, **kwargs)
        self._delivered = result.inserted_host_node
        return result

    def _protect(self, point: Point) -> None:
        """Lock a point that is on the host, and send its window after it if need be."""
        node = point.node
        if not self._resume.is_live(point) or not self._is_backed_up(node):
            return
        if not older.has_unsaved_window(self.tree_core, node):
            self._resume.copied(point)
            self._lock(point)
        elif not point.is_leaf and node not in self.ongoing_write_through:
            self._apply_cache_action(BackupKV([node]))

    def _lock(self, point: Point) -> None:
        if self._locks and not point.lock:
            point.lock = self.inc_host_lock_ref(point.node).to_dec_params()

    def _is_backed_up(self, node: int) -> bool:
        try:
            return self.tree_core.is_backuped(node)
        except KeyError:  # the node is gone
            return False

    def _device_windows(self, node: int) -> int:
        try:
            slots = self.tree_core.get_component_device_value(node, WINDOW)
        except KeyError:
            return 0
        return 0 if slots is None else len(slots) // _PAGE


def _prints(req: Any, tokens: Any) -> list[int]:
    return page_prints(tokens, zlib.crc32(repr((req.extra_key, req.cache_salt)).encode()))
