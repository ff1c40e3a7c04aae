"""A rank's host tier as one of its node's: what it does in each step, at its start and its end."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from sgl_dsv4_pools.compat.node import NodeReq
from sgl_dsv4_pools.device.ranks import Ranks
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import HostIds
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.commands import Action, Command, Mailbox
from sgl_dsv4_pools.hicache.node.events import EventBacklog
from sgl_dsv4_pools.hicache.node.fetcher import Fetcher, Load
from sgl_dsv4_pools.hicache.node.files import TierFiles
from sgl_dsv4_pools.hicache.node.imports import Imports
from sgl_dsv4_pools.hicache.node.index import TierIndex
from sgl_dsv4_pools.hicache.node.lender import Lender
from sgl_dsv4_pools.hicache.node.neighbours import Neighbourhood
from sgl_dsv4_pools.hicache.node.publisher import Publisher
from sgl_dsv4_pools.hicache.node.restore import restore
from sgl_dsv4_pools.hicache.node.sources import HitSources, Source
from sgl_dsv4_pools.hicache.radix_cache import HostLocks
from sgl_dsv4_pools.hicache.shared_region import HostCopy

logger = logging.getLogger(__name__)

_WRITE_OUT_WAIT_S, _WRITE_OUT_POLL_S = 10.0, 1e-3


class _Leader:
    """What only the first of the ranks that share a host copy has."""

    def __init__(
        self, cache: NodeCache, index: TierIndex, imports: Imports, nearby: Neighbourhood
    ) -> None:
        self.neighbourhood, self.publisher = nearby, Publisher(index, cache)
        self.fetcher = Fetcher(cache, index, imports)
        self.lender = Lender(cache, index, self.publisher)


class NodeTier:
    def __init__(
        self,
        cache: NodeCache,
        copy: HostCopy,
        files: TierFiles,
        author: Callable[[], str | None],
        load: Callable[[], Load] = Load,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """`author` names the weights and format that made the cache, if one set of them did."""
        self._cache, self._copy, self._files = cache, copy, files
        self._author, self._load = author, load
        self.imports, self.sources = Imports(cache), HitSources(copy.plan.blocks, labels)
        self.leader: _Leader | None = None
        self._loans: dict[int, HostLocks] = {}
        self._events = EventBacklog()

    def start(self, ranks: Ranks, reads_neighbours: bool) -> str | None:
        """Every rank calls it before its first request. Returns why it could not start."""
        files, cache, is_leader = self._files, self._cache, self._copy.share == 0
        leaders = ranks.all_gather_json([files.name, files.old_author])
        name, old_author = leaders[ranks.groups()[0][0]]
        self._reads_neighbours = reads_neighbours
        restored = self._restore(files.old_index(name), old_author) if old_author else []
        ranks.wait_for_all()

        def open_index() -> None:
            self.index = files.folder.index_of(name, is_writable=True)

        failure = ranks.attempt(files.create_index if is_leader else lambda: None)
        if failure := failure or ranks.attempt(open_index):
            return failure
        self._mailbox = Mailbox(self.index.commands)
        for pool in (cache.full_kv_pool_host, cache.swa_kv_pool_host):
            pool.blocks.on_free = self._note_freed
        if is_leader:
            nearby = Neighbourhood(self.index, files.host_dir, files.launch, reads_neighbours)
            self.leader = _Leader(cache, self.index, self.imports, nearby)
            self.note_backup(restored)
            self._publish(self.leader)
        cache.listener = self
        return None

    def note_arrival(self, req: NodeReq) -> None:
        if len(req.origin_input_ids) > LOGICAL_PAGE_TOKENS:  # so not a health check or a warm-up
            self._events.release()
            if self._reads_neighbours:
                self.imports.note_arrival(req)

    def events_to_publish(self, new_events: list[object]) -> list[object]:
        return self._events.take(new_events)

    def before_step(self) -> None:
        leader = self.leader
        neighbours = leader.neighbourhood.neighbours if leader else []
        self.imports.match_arrivals(bool(neighbours) or self._copy.sizes.sharers > 1)
        if leader:
            load, head = self._load(), self.index.head
            head["steps"], head["is_busy"] = head["steps"] + 1, load.is_prefilling or load.may_sleep
            self._publish(leader)
            # Loans come first: the node that one names is there until something is evicted.
            loans = leader.lender.decide(neighbours)
            self._mailbox.post(loans + leader.fetcher.decide(neighbours, load))

    def after_step(self) -> None:
        for command in self._mailbox.collect():
            self._carry_out(command)

    def note_insert(self, node_id: int) -> None:
        if self.leader:
            self.leader.publisher.note_end(node_id)

    def note_backup(self, node_ids: Sequence[int]) -> None:
        if self.leader:
            for node_id in node_ids:
                self.leader.publisher.queue(node_id)

    def note_load(self, host_indices: torch.Tensor) -> None:
        self.sources.count_load(self._cache.full_kv_pool_host.block_numbers(host_indices.cpu()))

    def reset(self) -> None:
        """The tree and the pools are about to be emptied."""
        if self.leader:
            self.leader.fetcher.forget_all()
            self.leader.lender.forget_all()
        self.imports.held.clear()
        self._loans.clear()

    def close(self) -> None:
        leader, cache, began = self.leader, self._cache, time.monotonic()
        if leader:
            leader.fetcher.forget_all()
        for number in list(self.imports.held):
            self.imports.release(number)
        while self._loans:
            cache.unlock_host(self._loans.popitem()[1])
        if self._files.is_named:
            cache.write_out()
        if leader:
            self._publish(leader)
            while not leader.publisher.is_idle and time.monotonic() < began + _WRITE_OUT_WAIT_S:
                time.sleep(_WRITE_OUT_POLL_S)
                self._publish(leader)
            leader.neighbourhood.close()
            if self._files.is_named:
                self._report("left", time.monotonic() - began)
        self._files.close()

    def _publish(self, leader: _Leader) -> None:
        """The author first: new weights must not publish under the old ones' name."""
        self.index.head["author"] = self._author() or ""
        leader.publisher.publish_landed()

    def _restore(self, old: TierIndex, old_author: str) -> list[int]:
        cache, began = self._cache, time.monotonic()
        if old_author != self._author():
            logger.info("dsv4-pools host tier: the earlier server's pages are of other weights")
            return []
        nodes, blocks = restore(cache, old, self._copy.sizes.areas(self._copy.plan), self._events)
        self.sources.note(blocks, Source.EARLIER_RUN)
        self._report("found", time.monotonic() - began)
        return nodes

    def _report(self, verb: str, seconds: float) -> None:
        logger.info(
            "dsv4-pools host tier: %s %d tokens and %d SWA pages in %s, in %.1f s",
            verb,
            self._cache.full_kv_pool_host.num_held * LOGICAL_PAGE_TOKENS,
            self._cache.swa_kv_pool_host.num_held,
            self._files.folder.path,
            seconds,
        )

    def _note_freed(self, blocks: HostIds | slice) -> None:
        """On every rank, since any of them may be the first to overwrite its share."""
        self.index.withdraw(blocks)
        self.sources.note(blocks, Source.OWN)
        if self.leader:
            self.leader.publisher.note_freed(blocks)

    def _carry_out(self, command: Command) -> None:
        action, number, first, second = command
        if action is Action.HOLD:
            self.imports.hold(number)
        elif action is Action.RESERVE:
            self.imports.reserve(number, range(first, second))
            if self.leader:
                self.leader.fetcher.start_copy(number)
        elif action is Action.COMMIT:
            indices = self.imports.held[number].kv_indices
            self.sources.note(self._cache.full_kv_pool_host.block_numbers(indices), Source(first))
            self.note_backup(self.imports.commit(number))
        elif action is Action.RELEASE:
            self.imports.release(number)
        elif action is Action.LEND:
            self._lend(number, first)
        else:
            self._cache.unlock_host(self._loans.pop(number))

    def _lend(self, number: int, node_id: int) -> None:
        cache = self._cache
        try:
            locks = cache.back_up_path(node_id)
        except KeyError:  # the loan before this one has evicted it
            locks = []
        self.note_backup([each for each, _ in locks])
        if locks and not cache.is_backuped(node_id):  # so it may leave the tree, locked or not
            cache.unlock_host(locks)
            locks = []
        self._loans[number] = locks
        if leader := self.leader:
            leader.publisher.then(lambda: leader.lender.answer(number))
