"""The radix nodes that conversations will resume from, oldest first. No SGLang."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _Point:
    turn: list[int] | None  # the ends of one prompt and its output; None where prompts fork
    is_leaf: bool
    lock: object = None  # held once the node is on the host


class ResumePoints:
    """`lock(node)` keeps a node's host copy from eviction, and `unlock(node, lock)` ends that."""

    def __init__(
        self, limit: int, lock: Callable[[int], object], unlock: Callable[[int, object], object]
    ) -> None:
        self._limit, self._lock, self._unlock = limit, lock, unlock
        self._points: OrderedDict[int, _Point] = OrderedDict()

    def __contains__(self, node: int) -> bool:
        return node in self._points

    def __len__(self) -> int:
        return len(self._points)

    def is_leaf(self, node: int) -> bool:
        return self._points[node].is_leaf

    def keep_fork(self, node: int) -> None:
        point = self._keep(node)
        point.turn, point.is_leaf = None, False

    def keep_end(self, node: int, turn: list[int]) -> None:
        """`node` ends `turn` for now. Its earlier ends stay too: the next may drop the output."""
        is_fork = node in self._points and self._points[node].turn is None
        point = self._keep(node)
        for earlier in turn:
            if earlier != node and earlier in self._points:
                self._points[earlier].is_leaf = False
        if not is_fork:
            point.turn = turn
            turn += [node] * (node not in turn)

    def continued(self, node: int, turn: list[int]) -> None:
        """`turn` began at `node`. The turn that ended there is over; any other node is a fork."""
        point = self._points.get(node)
        if point is None or point.turn is None:
            self.keep_fork(node)
        elif point.turn is not turn:
            over = point.turn
            for end in over:
                if end in self._points and self._points[end].turn is over:
                    self._drop(end)

    def backed_up(self, node: int) -> None:
        point = self._points.get(node)
        if point is not None and point.lock is None:
            point.lock = self._lock(node)

    def give_up_oldest(self, frees_room: Callable[[int], bool]) -> bool:
        for node, point in self._points.items():
            if point.lock is not None and frees_room(node):
                self._drop(node)
                return True
        return False

    def _keep(self, node: int) -> _Point:
        point = self._points.setdefault(node, _Point([], is_leaf=True))
        self._points.move_to_end(node)
        if len(self._points) > self._limit:
            self._drop(next(iter(self._points)))
        return point

    def _drop(self, node: int) -> None:
        if (lock := self._points.pop(node).lock) is not None:
            self._unlock(node, lock)
