"""What a cache holds, in one LRU order of KV pages and one of SWA pages."""

import sys
from bisect import bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from sgl_dsv4_pools.planning.replay.traces import Branch

Point = tuple[Branch, int]  # the end of a prompt's first so many pages


class Room(NamedTuple):
    """Each kind may always fill its own count, and both together `blocks`."""

    pages: int
    swa_pages: int
    blocks: int = 0  # 0 for two pools
    swa_page_blocks: int = 0
    # The device has two pools, so a small host tier does not let one kind take the other's.
    most_pages: int = sys.maxsize
    most_swa_pages: int = sys.maxsize


class CacheContents:
    def __init__(self, room: Room) -> None:
        self._room = room
        self.num_pages = 0  # the most recently used so many
        self._paths: list[list[Point]] = []  # by turn
        self._last_used: list[int] = []  # by turn: the pages that no later one has used
        self._oldest = 0  # turn that still has pages
        self._swa_pages: OrderedDict[Point, int] = OrderedDict()  # each with its turn
        self._by_branch: defaultdict[Branch, list[int]] = defaultdict(list)

    def deepest_swa_page(self, path: list[Point], limit: int) -> int:
        for branch, stop in reversed(path):
            pages = self._by_branch[branch]
            if at := bisect_right(pages, min(stop, limit)):
                return pages[at - 1]
        return 0

    def begin_turn(self, path: list[Point], from_turns: Mapping[int, int], held: int) -> None:
        """`from_turns` counts its pages by the turn that last used them; `held` are still here."""
        for turn, count in from_turns.items():
            self._last_used[turn] -= count
        self._paths.append(path)
        self._last_used.append(path[-1][1])
        self.num_pages += path[-1][1] - held

    def use_swa_page(self, point: Point) -> None:
        if self._swa_pages.pop(point, None) is None:
            insort(self._by_branch[point[0]], point[1])
        self._swa_pages[point] = len(self._paths) - 1

    def evict(self) -> None:
        room = self._room
        while self.num_pages > room.most_pages:
            self._drop_pages(self.num_pages - room.most_pages)
        while len(self._swa_pages) > room.most_swa_pages:
            self._drop_swa_page(next(iter(self._swa_pages)))
        while True:
            num_swa_pages = len(self._swa_pages)
            excess = self.num_pages + num_swa_pages * room.swa_page_blocks - room.blocks
            spare_pages = self.num_pages - room.pages
            if excess <= 0 or (spare_pages <= 0 and num_swa_pages <= room.swa_pages):
                return
            if num_swa_pages > room.swa_pages:
                point, turn = next(iter(self._swa_pages.items()))
                if spare_pages <= 0 or turn <= self._oldest:
                    self._drop_swa_page(point)
                    continue
            self._drop_pages(min(excess, spare_pages))

    def _drop_pages(self, most: int) -> None:
        """From the end of the oldest turn's prompt, each with its SWA page."""
        path, left = self._paths[self._oldest], self._last_used[self._oldest]
        count = min(most, max(left, 0))
        if count:
            stop = path[-1][1]
            self._cut(path, stop - count)
            self.num_pages -= count
            self._last_used[self._oldest] -= count
        if count >= left:
            self._oldest += 1

    def _cut(self, path: list[Point], length: int) -> None:
        kept = []
        for branch, stop in path:
            pages = self._by_branch[branch]
            for page in pages[bisect_right(pages, length) : bisect_right(pages, stop)]:
                self._drop_swa_page((branch, page))
            if branch.start < length:
                kept.append((branch, min(stop, length)))
        self._paths[self._oldest] = kept

    def _drop_swa_page(self, point: Point) -> None:
        del self._swa_pages[point]
        self._by_branch[point[0]].remove(point[1])
