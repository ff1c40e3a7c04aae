"""Answering neighbours that ask for a prefix which is on this rank's GPU.

Under write-back the hottest pages are in no host tier. The rank backs them up as write-through
would, and keeps them there until the neighbour has copied them.
"""

import time
from collections.abc import Sequence
from itertools import cycle

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.commands import Action, Command
from sgl_dsv4_pools.hicache.node.index import MAX_ASKS, TierIndex
from sgl_dsv4_pools.hicache.node.neighbours import Neighbour, id_of
from sgl_dsv4_pools.hicache.node.publisher import Publisher

_LONGEST_LOAN_S = 10.0


class Lender:
    """Only the first rank of a TP group has one."""

    def __init__(self, cache: NodeCache, index: TierIndex, publisher: Publisher) -> None:
        self._cache, self._index, self._publisher = cache, index, publisher
        self._id, self._answer_slots = id_of(index.description.name), cycle(range(MAX_ASKS))
        self._versions: list[tuple[int, int]] = []
        self._asks: dict[int, int] = {}  # the key that each asks for, by its number
        self._seen: set[int] = set()
        self._loans: dict[int, tuple[float, int]] = {}  # when each ends, and its pages

    def decide(self, neighbours: Sequence[Neighbour]) -> list[Command]:
        self._read_asks([neighbour for neighbour in neighbours if neighbour.is_live])
        commands, now = [], time.monotonic()
        for number, (deadline, _) in list(self._loans.items()):
            if number not in self._asks or now > deadline:
                del self._loans[number]
                commands.append(Command(Action.TAKE_BACK, number))
        for number in self._asks.keys() - self._seen:
            node_id, pages = self._prefix_ending_with(self._asks[number])
            lent = sum(size for _, size in self._loans.values())
            if node_id is None or pages > self._cache.longest_borrowed_pages:
                self.answer(number)
            elif not self._cache.has_room_to_borrow(lent, pages) or len(self._loans) == MAX_ASKS:
                continue  # its turn comes when those loans have ended
            else:
                self._loans[number] = now + _LONGEST_LOAN_S, pages
                commands.append(Command(Action.LEND, number, node_id))
            self._seen.add(number)
        return commands

    def answer(self, number: int) -> None:
        """The index now shows all that the neighbour will get."""
        self._index.answers[next(self._answer_slots)] = number

    def forget_all(self) -> None:
        self._loans.clear()

    def _read_asks(self, neighbours: list[Neighbour]) -> None:
        versions = [(each.id, int(each.index.head["asks_version"])) for each in neighbours]
        if versions != self._versions:
            self._versions, self._asks = versions, {}
            for asks in (neighbour.index.asks.copy() for neighbour in neighbours):
                self._asks.update(asks[asks[:, 1] == self._id][:, ::2].tolist())
            self._seen &= self._asks.keys()

    def _prefix_ending_with(self, key: int) -> tuple[int | None, int]:
        """Its last node, and its pages."""
        node_id = self._publisher.node_ending_with(key)
        try:
            if node_id is not None and self._cache.can_end_hit(node_id):
                return node_id, self._cache.length_to(node_id) // LOGICAL_PAGE_TOKENS
        except KeyError:  # it has left the tree
            pass
        return None, 0
