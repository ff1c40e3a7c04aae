"""The places in prompts where a request can resume, and which to give up next. No SGLang."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.host.worth import Kind, Worth

_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=LOGICAL_PAGE_TOKENS) * 2 + 1
_LEAST_PRINTS, _MOST_PRINTS = 1 << 13, 1 << 17
_SWEEP_SLACK = 16
_BEFORE = (Kind.BEFORE_END, Kind.BEFORE_CHUNK_END)
ENDS = (Kind.END, Kind.SHORT_END)


def page_prints(tokens: Sequence[int], salt: int) -> list[int]:
    """A number for each whole page, from all tokens up to it. A collision only skews statistics."""
    pages = len(tokens) // LOGICAL_PAGE_TOKENS
    rows = np.asarray(tokens, np.int64)[: pages * LOGICAL_PAGE_TOKENS].reshape(-1, len(_WEIGHTS))
    return np.cumsum((rows @ _WEIGHTS + salt + 1) * np.arange(1, 2 * pages, 2)).tolist()


@dataclass(slots=True, eq=False)
class Point:
    """A radix node's window. It is remembered after the node, to show what its loss cost."""

    node: int
    kind: Kind
    windows: int
    passed: int  # when a request last read its pages
    idle_since: int = 0  # when it was last used, or left the device
    queued: int = 0  # the same, or when a waiting request last matched it
    lock: object = None  # SGLang's, on the node's host copy
    is_on_device: bool = False
    is_on_host: bool = False
    is_leaf: bool = False
    turn: list["Point"] = field(default_factory=list)  # the ends of one prompt and its output

    @property
    def pages_idle_since(self) -> int:
        return max(self.passed, self.idle_since)


class Match(NamedTuple):
    """What the cache had of a prompt, in pages."""

    hit: int
    held: int  # with or without a window
    loaded: int  # from the host
    loaded_window: bool


class ResumePoints:
    def __init__(
        self,
        worth: Worth,
        blocks: int,
        window_blocks: int,
        has_window: Callable[[int], object],
        unlock: Callable[[int, object], object],
    ) -> None:
        """`has_window(node)` asks the device. `unlock(node, lock)` lets SGLang evict the node."""
        self.worth, self._window_blocks = worth, window_blocks
        self._has_window, self._unlock = has_window, unlock
        self._most_prints = min(max(blocks, _LEAST_PRINTS), _MOST_PRINTS)
        self._by_print: OrderedDict[int, Point] = OrderedDict()
        # By node, oldest first.
        self._on_device: OrderedDict[int, Point] = OrderedDict()
        self._host_only: list[OrderedDict[int, Point]] = [OrderedDict() for _ in Kind]
        self._by_node: dict[int, Point] = {}
        self.get = self._by_node.get
        self.doubled = 0  # windows on both
        self._swept = -1
        self._unfound = 0  # of the windows that the device has dropped

    def is_live(self, point: Point) -> bool:
        return self.get(point.node) is point

    def begin(self, prints: Sequence[int], match: Match) -> list[tuple[int, Point]]:
        """Learn from a request's match. Returns the points in its prompt, each with its page."""
        worth = self.worth
        worth.count_request()
        path = [(at, p) for at, p in enumerate(map(self._by_print.get, prints), 1) if p]
        if path and path[-1][0] > match.held and path[-1][1].kind != Kind.SHORT_END:
            worth.gain(Kind.END, path[-1][1].pages_idle_since, path[-1][0] - match.hit)
        missed, reached = {}, match.hit
        for at, point in path:
            if at > match.hit and (at <= match.held or point.kind == Kind.SHORT_END):
                # A window just before another adds only what the others would not have given.
                is_before = point.kind in _BEFORE
                missed[point.kind] = (point.idle_since, at - (reached if is_before else match.hit))
                reached = reached if is_before else at
        for kind, (used, pages) in missed.items():
            worth.gain(kind, used, pages)
        if hit := match.hit and self._by_print.get(prints[match.hit - 1]):
            others = (
                at
                for at, p in path
                if at < match.hit and self.is_live(p) and p.kind not in (hit.kind, *_BEFORE)
            )
            saved = (match.hit - max(others, default=0)) * match.loaded_window
            if hit.kind in ENDS:
                worth.gain(hit.kind, hit.idle_since, max(saved, match.loaded))
            else:
                worth.gain(Kind.END, hit.pages_idle_since, match.loaded)
                worth.gain(hit.kind, hit.idle_since, saved)
        for _, point in path:
            point.passed = worth.now
        return path

    def mark(self, node: int, kind: Kind, prints: Sequence[int] = ()) -> Point:
        """`prints` are those of the node's pages that have windows."""
        now = self.worth.now
        if (point := self.get(node)) is None:
            point = self._by_node[node] = Point(node, kind, max(len(prints), 1), now)
            self._offer(point)
        elif kind != point.kind and (kind <= Kind.FORK and point.kind != Kind.FORK):
            self.change(point, kind)
        if not point.is_on_device:
            self._reached_device(point)
        point.passed = point.idle_since = now
        self.refresh(point)
        for print_ in prints:
            self._by_print[print_] = point
            self._by_print.move_to_end(print_)
        while len(self._by_print) > self._most_prints:
            self._by_print.popitem(last=False)
        return point

    def change(self, point: Point, kind: Kind) -> None:
        is_live = self.is_live(point)
        if is_live and not point.is_on_device:
            self._host_only[kind][point.node] = self._host_only[point.kind].pop(point.node)
        point.kind = kind
        self._offer(point)
        if is_live:
            self.refresh(point)

    def refresh(self, point: Point) -> None:
        point.queued = self.worth.now
        queue = self._on_device if point.is_on_device else self._host_only[point.kind]
        queue.move_to_end(point.node)

    def copied(self, point: Point) -> None:
        """Its window has gone to the host."""
        self.doubled += point.windows * (point.is_on_device and not point.is_on_host)
        point.is_on_host = True

    def device_dropped(self, windows: int) -> None:
        """The tree does not say which windows those were, but it drops about the oldest."""
        self._unfound += windows
        self._sweep(self._unfound + _SWEEP_SLACK)
        if self._unfound > _SWEEP_SLACK:
            self._sweep(len(self._on_device))
            self._unfound = 0

    def _sweep(self, most: int) -> None:
        for point in list(islice(self._on_device.values(), most)):
            if not self._has_window(point.node):
                self._unfound = max(self._unfound - point.windows, 0)
                self.left_device(point)
                if not self._unfound and most < len(self._on_device):
                    return

    def left_device(self, point: Point) -> None:
        if not point.is_on_device:
            return
        del self._on_device[point.node]
        self.doubled -= point.windows * point.is_on_host
        self.worth.left_device(point.idle_since)
        point.is_on_device = False
        point.queued = point.idle_since = self.worth.now
        self._host_only[point.kind][point.node] = point
        if not (point.lock and point.is_on_host):  # its pages are of no use without a window
            self._give_up(point)

    def give_up_overdue(self, kinds: Sequence[Kind]) -> bool:
        """The host-only window that has overstayed most."""
        if not any(self._host_only[kind] for kind in kinds) and self._swept < self.worth.now:
            self._swept = self.worth.now
            self._sweep(len(self._on_device))
        heads = [next(iter(queue.values())) for kind in kinds if (queue := self._host_only[kind])]
        if not heads:
            return False
        point = max(heads, key=lambda p: (self.worth.urgency(p.kind, p.queued), p.kind))
        self.worth.evicted(point.kind, point.queued)
        self._give_up(point)
        return True

    def give_up_oldest(self, frees_room: Callable[[int], bool]) -> bool:
        queues = (*self._host_only, self._on_device)
        firsts = (
            next((p for p in q.values() if p.lock and frees_room(p.node)), None) for q in queues
        )
        if point := min(
            filter(None, firsts), key=lambda p: (p.is_on_device, p.queued), default=None
        ):
            self._give_up(point)
        return point is not None

    def _give_up(self, point: Point) -> None:
        if point.lock:
            self._unlock(point.node, point.lock)
        point.lock = None
        if not point.is_on_device:
            del self._host_only[point.kind][point.node], self._by_node[point.node]

    def _reached_device(self, point: Point) -> None:
        self._host_only[point.kind].pop(point.node, None)
        self.doubled += point.windows * point.is_on_host
        self._on_device[point.node], point.is_on_device = point, True

    def _offer(self, point: Point) -> None:
        self.worth.offer(point.kind, point.windows * self._window_blocks)
