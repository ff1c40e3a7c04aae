"""A host tier whose pages and windows share one pool, and leave it oldest turn first."""

from bisect import bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Mapping

from sgl_dsv4_pools.planning.replay.traces import Branch

Point = tuple[Branch, int]  # the end of a prompt's first so many pages


class OnePool:
    """With `doubles`, a window takes room at once, and otherwise once it has left the device."""

    def __init__(
        self, blocks: int, fixed: int, window_blocks: int, on_device: int, doubles: bool
    ) -> None:
        """`fixed` blocks are pages that the device holds too, which cannot make way for windows."""
        self._window_room = max(blocks - fixed, 0) // window_blocks
        self._room, self._window_blocks = blocks, window_blocks
        self._on_device, self._doubles = on_device, doubles
        self._blocks_by_turn: list[int] = []
        self.oldest = 0  # turn that is still held
        self._recent: OrderedDict[Point, int] = OrderedDict()  # each with its turn
        self._kept: OrderedDict[Point, int] = OrderedDict()
        self._pages: defaultdict[Branch, list[int]] = defaultdict(list)

    def begin_turn(self, pages: int, from_turns: Mapping[int, int]) -> None:
        """`from_turns` counts those of its pages that earlier turns were the last to use."""
        self._blocks_by_turn.append(0)
        self._charge(len(self._blocks_by_turn) - 1, pages)
        for turn, count in from_turns.items():
            self._charge(turn, -count)

    def end_turn(self) -> None:
        while self._room < 0:
            self._room += self._blocks_by_turn[self.oldest]
            self.oldest += 1
        while len(self._kept) > self._window_room:
            self._forget(next(iter(self._kept)))

    def deepest(self, path: list[Point], limit: int, device_limit: int) -> int:
        for branch, stop in reversed(path):
            pages = self._pages[branch]
            for at in reversed(range(bisect_right(pages, min(stop, limit)))):
                point = (branch, pages[at])
                is_on_host = self._kept.get(point, -1) >= self.oldest
                if is_on_host or (point in self._recent and pages[at] <= device_limit):
                    return pages[at]
                if point not in self._recent:
                    self._kept.pop(point, None)
                    del pages[at]
        return 0

    def add(self, point: Point, is_kept: bool) -> None:
        now, pages = len(self._blocks_by_turn) - 1, self._pages[point[0]]
        at = bisect_right(pages, point[1])
        if not at or pages[at - 1] != point[1]:
            insort(pages, point[1])
        self._forget(point)
        if is_kept:
            self._kept[point] = now
            self._charge(now, self._window_blocks * self._doubles)
        self._recent[point] = now
        self._recent.move_to_end(point)
        if len(self._recent) > self._on_device:
            left, turn = self._recent.popitem(last=False)
            self._charge(turn, self._window_blocks * (left in self._kept and not self._doubles))

    def _forget(self, point: Point) -> None:
        turn = self._kept.pop(point, None)
        if turn is not None and (self._doubles or point not in self._recent):
            self._charge(turn, -self._window_blocks)

    def _charge(self, turn: int, blocks: int) -> None:
        if turn >= self.oldest:
            self._blocks_by_turn[turn] += blocks
            self._room -= blocks
