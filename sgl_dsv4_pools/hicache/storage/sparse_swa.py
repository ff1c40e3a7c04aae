"""Leaves out of a store the SWA pages that the policy passes over. The host tier keeps them."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer

from sgl_dsv4_pools.compat import sglang_0_5
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.compat.storage import SparseCache, SparseReq
from sgl_dsv4_pools.config.features import NO_SWA_PAGES, SPARSE_SWA, STORAGE
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.controller import HostController
from sgl_dsv4_pools.hicache.storage.swa_policy import (
    LEAST_GROWTH,
    Checkpoint,
    Ending,
    SkipBudget,
    pages_to_store,
)

_MAX_VERDICTS = 1 << 16  # far more than a GPU's SWA pages, which write-back stores as they leave
_IS_COUNTED = "_dsv4_pools_gap_counted"  # on a request


class SparseSWAFeature(Feature):
    def start(self) -> None:
        cache = self.context.scheduler.tree_cache
        controller = getattr(cache, "cache_controller", None)
        if not isinstance(controller, HostController):
            self.context.turn_off(SPARSE_SWA, "SGLang's own host pools are used")
        elif not controller.takes_storage:
            self.context.turn_off(SPARSE_SWA, f"for {STORAGE}")
        elif not cache.keeps_swa_pages:
            self.context.turn_off(SPARSE_SWA, NO_SWA_PAGES)
        else:
            store_sparsely(cache, SkipBudget())


def store_sparsely(cache: SparseCache, budget: SkipBudget) -> None:
    pages = _SparsePages(cache, budget)
    sglang_0_5.watch_checkpoints(cache, pages.judge)
    cache.cache_controller.choose_stored = pages.without_skipped
    # Where a store has KV beyond its last SWA page, SGLang then forks there and stores that page,
    # so a skipped page is missed only once. By itself it does so only in `buffer_only` mode.
    cache._heals_storage_swa_gap = True


class _SparsePages:
    """A page is judged as it enters the tree, and stored later. One with no verdict is stored."""

    def __init__(self, cache: SparseCache, budget: SkipBudget) -> None:
        self._cache, self._budget = cache, budget
        # By a page's hash, the tokens back to a stored SWA page. 0 says to store this one.
        self._unstored: OrderedDict[str, int] = OrderedDict()
        self._missed: set[str] = set()  # of those, the pages whose loss has been counted

    def judge(self, insert: Callable[[], None], req: SparseReq, up_to: int) -> None:
        if not self._cache.enable_storage:  # it has been detached, and pages have no hashes
            return insert()
        start, fork = req.kv.cache_protected_len, req.swa_branching_seqlen
        self._count_once(req, start, up_to)
        before = sum(self._unstored.get(page, 0) for page in self._last_hashes(req.last_node, 1))
        insert()
        end, prompt_tokens = req.kv.cache_protected_len, len(req.origin_input_ids)
        if end == fork:
            ending = Ending.FORK
        else:
            ending = Ending.CHUNK if up_to < prompt_tokens else Ending.PROMPT
        length = end - start
        checkpoint = Checkpoint(ending, length, end, prompt_tokens - end, before + length)
        self._record(checkpoint, req.last_node)

    def _count_once(self, req: SparseReq, start: int, up_to: int) -> None:
        if hasattr(req, _IS_COUNTED):
            return
        setattr(req, _IS_COUNTED, True)
        gap_end = self._cache._storage_swa_gap_end_by_reqid.get(req.cache_request_handle, 0)
        self._budget.count_prompt(len(req.origin_input_ids))
        self._budget.count_gap(max(gap_end - start, 0), max(up_to - start, 1))
        for page in self._last_hashes(req.last_node, 1):
            unstored = self._unstored.get(page, 0)
            if unstored > LEAST_GROWTH * start and page not in self._missed:
                # The hit may be the GPU's, but from the store it would have been so much shorter.
                self._budget.count_loss(unstored)
                self._missed.add(page)

    def _record(self, checkpoint: Checkpoint, node: int) -> None:
        num_stored = pages_to_store(checkpoint)
        num_new = min(checkpoint.length // LOGICAL_PAGE_TOKENS, 2)
        for back, page in enumerate(self._last_hashes(node, num_new)):
            unstored = 0 if back < num_stored else checkpoint.unstored - back * LOGICAL_PAGE_TOKENS
            # What one request needs, another that passes the same page must not take away.
            self._unstored[page] = min(self._unstored.pop(page, unstored), unstored)
        while len(self._unstored) > _MAX_VERDICTS:
            self._missed.discard(self._unstored.popitem(last=False)[0])

    def without_skipped(self, transfers: Sequence[PoolTransfer]) -> list[PoolTransfer]:
        """SGLang stores a node's trailing pages, so only those at the front can be left out."""
        kept = []
        for transfer in transfers:
            if PoolName.SWA in (transfer.name, transfer.indices_from_pool):
                count = len(list(takewhile(self._is_skipped, transfer.keys)))
                if count == len(transfer.keys):
                    continue
                slots = transfer.host_indices  # a sidecar has none, and takes its source's
                if slots is not None:
                    slots = slots[count * LOGICAL_PAGE_TOKENS :]
                transfer = replace(transfer, keys=transfer.keys[count:], host_indices=slots)
            kept.append(transfer)
        return kept

    def _is_skipped(self, page: str) -> bool:
        return self._budget.allows_skipping and self._unstored.get(page, 0) > 0

    def _last_hashes(self, node: int | None, count: int) -> list[str]:
        """Of the path to `node`, the last page's first."""
        tree = self._cache.tree_core
        hashes: list[str] = []
        while node is not None and len(hashes) < count:
            hashes += reversed(tree.get_hash_values(node)[-count:])
            node = tree.get_parent_node_id(node)
        return hashes[:count]
