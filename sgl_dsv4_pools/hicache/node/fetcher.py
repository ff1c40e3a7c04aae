"""Choosing the neighbour that has most of a prompt, and copying that into this rank's host tier.

Only the first rank of a TP group does this, as the group shares one host copy.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS as PAGE
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.commands import Action, Command
from sgl_dsv4_pools.hicache.node.hashes import Keys, keys_of, swa_keys
from sgl_dsv4_pools.hicache.node.imports import Import, Imports
from sgl_dsv4_pools.hicache.node.index import MAX_ASKS, Found, TierIndex
from sgl_dsv4_pools.hicache.node.neighbours import STUCK_AFTER_OWN_STEPS, Neighbour, Read
from sgl_dsv4_pools.hicache.node.sources import Source

_COPY_THREADS = 4
_LANDING_POLL_S = 200e-6
_IDLE_WAIT_S = 2e-3
# An ask waits for a few steps, and for about a quarter of the time that computing would take.
_LEAST_ASK_S, _ASK_S_A_TOKEN = 2.0, 20e-6
_STEPS_A_COPY, _STEPS_AN_ASK = 1, 2
_MOST_TRIES = 2  # a neighbour may evict a page as it is copied, and then lend it from its GPU


class Load(NamedTuple):
    """What the scheduler did in its last step."""

    is_idle: bool = True
    is_prefilling: bool = False  # it, or a DP rank that it keeps step with
    has_backlog: bool = False  # so a new request would wait anyway
    chunk_tokens: int = 0
    may_sleep: bool = False  # when it is idle, so that its steps can be long then too


class _Offer(NamedTuple):
    stop: int  # the pages that the hit would have
    last_key: int  # of the last of those
    is_ready: bool  # else the neighbour must first move them from its GPU to its host tier
    neighbour: Neighbour


@dataclass
class _Fetch:
    keys: Keys  # of the pages after the hit
    author: str
    offer: _Offer | None = None
    asked: list[Neighbour] = field(default_factory=list)
    ask: tuple[int, int, int] | None = None  # its number, the neighbour's id and the page's key
    deadline: float | None = None  # while it waits for an answer
    asked_at_step: int = 0
    tries: int = 0
    found: Found | None = None
    copies: list[Future[bool]] = field(default_factory=list)


class Fetcher:
    def __init__(self, cache: NodeCache, index: TierIndex, imports: Imports) -> None:
        self._cache, self._index, self._imports = cache, index, imports
        self._fetches: dict[int, _Fetch] = {}
        self._asks: list[tuple[int, int, int]] = []
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "dsv4-neighbour-copy")

    def decide(self, neighbours: Sequence[Neighbour], load: Load) -> list[Command]:
        if not (self._fetches or self._imports.new):
            return []
        author, commands = self._index.author, []
        alike = [n for n in neighbours if author and n.index.is_whole and n.index.author == author]
        for number, each in self._imports.new.items():
            if alike and len(self._fetches) < MAX_ASKS:
                fetch = _Fetch(keys_of(each.hashes), author)
                fetch.offer = self._best_offer(each, fetch, alike, load)
                if fetch.offer:
                    self._fetches[number] = fetch
                    commands.append(Command(Action.HOLD, number))
        if load.is_idle:  # a spinning scheduler would keep the GIL from the copies
            wait([copy for fetch in self._fetches.values() for copy in fetch.copies], _IDLE_WAIT_S)
        committed = set()
        for number, fetch in list(self._fetches.items()):
            assert fetch.offer
            each = self._imports.held.get(number) or self._imports.new[number]
            last_key, command = fetch.offer.last_key, None
            if last_key in committed and not fetch.copies:
                command = Command(Action.RELEASE, number)
            if command := command or self._advance(number, each, fetch, alike, load):
                commands.append(command)
                if command.action is Action.COMMIT:
                    committed.add(last_key)
                if command.action is not Action.RESERVE:
                    del self._fetches[number]
        self._post_asks()
        return commands

    def start_copy(self, number: int) -> None:
        """Once its blocks are reserved, or it has been released for want of them."""
        if (each := self._imports.held.get(number)) is None:
            del self._fetches[number]
            return self._post_asks()
        fetch, cache = self._fetches[number], self._cache
        assert fetch.offer and fetch.found
        rows = cache.full_kv_pool_host.rows_of(each.kv_indices)
        if each.swa_indices is not None:
            rows += cache.swa_kv_pool_host.rows_of(each.swa_indices)
        neighbour, has_landed = fetch.offer.neighbour, cache.copy_engine.backup_mark()
        reads = neighbour.reads(fetch.found.blocks, rows)
        fetch.copies = [
            self._threads.submit(_copy, neighbour, reads[at::_COPY_THREADS], has_landed)
            for at in range(min(_COPY_THREADS, len(reads)))
        ]

    def forget_all(self) -> None:
        """The host tier is about to be emptied or unmapped."""
        wait([copy for fetch in self._fetches.values() for copy in fetch.copies])
        self._fetches.clear()
        self._post_asks()

    def _advance(
        self, number: int, each: Import, fetch: _Fetch, alike: list[Neighbour], load: Load
    ) -> Command | None:
        assert fetch.offer
        neighbour = fetch.offer.neighbour
        if fetch.copies:
            if not all(copy.done() for copy in fetch.copies):
                return None
            if self._is_sound(fetch, neighbour, alike):
                source = Source.NEIGHBOUR if neighbour.is_live else Source.EARLIER_RUN
                return Command(Action.COMMIT, number, source)
            fetch.copies, fetch.found, fetch.tries = [], None, fetch.tries + 1
            may_retry = fetch.tries < _MOST_TRIES and fetch.author == self._index.author
            fetch.offer = self._best_offer(each, fetch, alike, load) if may_retry else None
        elif fetch.ask and fetch.deadline:
            is_there = neighbour in alike and neighbour.is_live
            if is_there and fetch.ask[0] not in neighbour.index.answers:
                steps = self._index.head["steps"] - fetch.asked_at_step
                if time.monotonic() < fetch.deadline or steps < STUCK_AFTER_OWN_STEPS:
                    return None
                neighbour.stuck_at_step = int(neighbour.index.head["steps"])
            fetch.deadline, fetch.offer = None, self._best_offer(each, fetch, alike, load)
        if fetch.offer is None or fetch.offer.neighbour not in alike:
            return Command(Action.RELEASE, number)
        if not fetch.offer.is_ready:
            self._ask(each, fetch, fetch.offer)
            return None
        return self._reserve(number, each, fetch, fetch.offer)

    def _ask(self, each: Import, fetch: _Fetch, offer: _Offer) -> None:
        fetch.asked.append(offer.neighbour)
        fetch.ask = secrets.randbits(62) + 1, offer.neighbour.id, offer.last_key
        fetch.asked_at_step = int(self._index.head["steps"])
        patience_s = max(_LEAST_ASK_S, (offer.stop - each.hit) * PAGE * _ASK_S_A_TOKEN)
        fetch.deadline = time.monotonic() + patience_s

    def _reserve(self, number: int, each: Import, fetch: _Fetch, offer: _Offer) -> Command | None:
        span = _span(each, offer.stop)
        reserved = 0
        for other in self._fetches.values():
            if other.found and other.offer:
                if other.offer.last_key == offer.last_key:
                    return None  # that copy will serve both
                reserved += len(other.found.blocks)
        if not self._cache.has_room_to_borrow(reserved, len(span)):
            return None  # its turn comes when those copies have ended
        keys = fetch.keys[span.start - each.hit : span.stop - each.hit]
        wanted = np.concatenate((keys, swa_keys(keys[-1:], self._cache.swa_kv_pool_host.width)))
        fetch.found = offer.neighbour.index.find_all(wanted)
        if fetch.found is None:
            return Command(Action.RELEASE, number)
        return Command(Action.RESERVE, number, span.start, span.stop)

    def _is_sound(self, fetch: _Fetch, neighbour: Neighbour, alike: list[Neighbour]) -> bool:
        assert fetch.found
        return (
            all(not copy.exception() and copy.result() for copy in fetch.copies)
            and neighbour in alike
            and neighbour.index.is_unchanged(fetch.found)
            and fetch.author == self._index.author == neighbour.index.author
        )

    def _best_offer(
        self, each: Import, fetch: _Fetch, neighbours: list[Neighbour], load: Load
    ) -> _Offer | None:
        offers = (
            offer
            for neighbour in neighbours
            for offer in self._offers(each, fetch, neighbour)
            if len(_span(each, offer.stop)) <= self._cache.longest_borrowed_pages
            and _is_worth_the_wait((offer.stop - each.hit) * PAGE, offer, load)
        )
        return max(offers, key=lambda offer: (offer.stop, offer.is_ready), default=None)

    def _offers(self, each: Import, fetch: _Fetch, neighbour: Neighbour) -> Iterator[_Offer]:
        """A hit ends at a page whose SWA page the neighbour has, in a cache that keeps them."""
        index = neighbour.index
        ends = swa_keys(fetch.keys, 1) if self._cache.keeps_swa_pages else fetch.keys
        is_end = index.find(ends) >= 0
        if is_end.any():
            is_there = index.find(fetch.keys) >= 0
            is_ours = np.arange(len(is_there)) < each.kv_pages - each.hit
            is_reached = is_there & np.logical_and.accumulate(is_there | is_ours)
            for at in np.flatnonzero(is_end & is_reached)[-1:]:
                yield _Offer(each.hit + int(at) + 1, int(fetch.keys[at, 0]), True, neighbour)
        may_answer = neighbour.is_live and neighbour.stuck_at_step != index.head["steps"]
        if may_answer and neighbour not in fetch.asked:
            for at in np.flatnonzero(is_end | index.are_hinted(fetch.keys))[-1:]:
                yield _Offer(each.hit + int(at) + 1, int(fetch.keys[at, 0]), False, neighbour)

    def _post_asks(self) -> None:
        """An ask stays up until its copy has ended, and the neighbour keeps the pages so long."""
        asks = [fetch.ask for fetch in self._fetches.values() if fetch.ask]
        if asks != self._asks:
            self._asks = asks
            self._index.asks[:] = [*asks, *[(0, 0, 0)] * (MAX_ASKS - len(asks))]
            self._index.head["asks_version"] += 1


def _span(each: Import, stop: int) -> range:
    """The pages to copy. The last is one even if only its SWA page is missing."""
    return range(min(each.kv_pages, stop - 1), stop)


def _is_worth_the_wait(gained_tokens: int, offer: _Offer, load: Load) -> bool:
    """While ranks prefill, each step that a request waits is as long as a chunk takes."""
    steps = _STEPS_A_COPY if load.is_prefilling else 0
    if not offer.is_ready and (load.is_prefilling or offer.neighbour.index.head["is_busy"]):
        steps += _STEPS_AN_ASK
    return load.has_backlog or gained_tokens >= steps * load.chunk_tokens


def _copy(neighbour: Neighbour, reads: list[Read], has_landed: Callable[[], bool]) -> bool:
    while not has_landed():  # a backup of the blocks' last pages may still be writing to them
        time.sleep(_LANDING_POLL_S)
    return neighbour.copy(reads)
