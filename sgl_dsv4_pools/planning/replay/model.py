"""A model of the prefix cache's hits on recorded conversations, quick enough to draw a curve.

A hit needs a prompt's pages and the window at their end. Pages leave least recently used
first, so one pass gives, for every size at once, which are still held. Windows are replayed.
"""

from bisect import bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.device import DevicePlan
from sgl_dsv4_pools.geometry.host import HostPlan
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, pages_before_window
from sgl_dsv4_pools.planning.replay.one_pool import OnePool, Point
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn


class _Run(NamedTuple):
    start: int
    stop: int
    newer: int  # the pages that have been used since, and would leave after, its first
    turn: int  # that last used it


class _Request(NamedTuple):
    path: list[Point]
    seen: list[_Run]  # its pages that earlier prompts had
    usable: int  # pages that may be a hit: the last token is always computed
    from_turns: dict[int, int]  # `seen`, counted by the turn that last used it


class _Keeps(NamedTuple):
    """The windows that stay beside those of latest ends and forks."""

    earlier_ends: bool = False
    chunk_ends: bool = False
    before_ends: bool = False
    before_chunk_ends: bool = False


_POLICIES = tuple(_Keeps(*[True] * count) for count in (0, 1, 2, 4))


class Replay:
    def __init__(self, turns: Sequence[Turn], chunk_tokens: int) -> None:
        self.tokens = sum(turn.prompt_tokens for turn in turns)
        self._chunk = max(chunk_tokens // LOGICAL_PAGE_TOKENS, 1)
        self._lengths = [turn.prompt_tokens for turn in turns if turn.pages]
        self._requests = _with_reuse([turn for turn in turns if turn.pages])

    def hit_tokens(self, device: DevicePlan, host: HostPlan, ours: bool, write_back: bool) -> int:
        """Written through, the host repeats the device's pages; written back, it adds to them."""
        pages = device.pages + host.pages if write_back else max(device.pages, host.pages)
        idle = max(device.windows - self._chunk, device.windows // 2)  # a chunk needs its own
        if host.window_blocks:  # the real tier learns which windows pay
            return max(self._one_pool(device, idle, host, write_back, keeps) for keeps in _POLICIES)
        cache = _Windows(idle, host.windows, ours, write_back)
        hits = 0
        for path, seen, usable, _ in self._requests:
            held, end = min(_held(seen, pages), usable), path[-1][1]
            hit = cache.deepest(path, held, _held(seen, device.pages) if ours else held)
            hits += hit
            if hit < held:  # SGLang ends a chunk where only the window was missing
                cache.add(_point(path, held), is_kept=True)
            for page in range(held + self._chunk, end + 1, self._chunk):
                cache.add(_point(path, max(page - 1, 1)), is_kept=False)  # a chunk leaves two
                cache.add(_point(path, page), is_kept=False)
            if hit:
                cache.resume(_point(path, hit), hit < end)
            cache.add(path[-1], is_kept=True, ends_turn=hit < end)
        return hits * LOGICAL_PAGE_TOKENS

    def _one_pool(
        self, device: DevicePlan, idle: int, host: HostPlan, write_back: bool, keeps: _Keeps
    ) -> int:
        doubles = any(keeps) and not write_back
        blocks = host.blocks + device.pages * write_back
        # Windows that wait on the device take no room.
        fixed = device.pages - idle * host.window_blocks * (not doubles) * (
            host.blocks > device.pages or write_back
        )
        pool = OnePool(blocks, fixed, host.window_blocks, idle, doubles)
        ends: set[Point] = set()
        hits = 0
        for path, seen, usable, from_turns in self._requests:
            on_device, end = _held(seen, device.pages), path[-1][1]
            on_host = max((run.stop for run in seen if run.turn >= pool.oldest), default=0)
            held = min(max(on_device, on_host), usable)
            hits += (hit := pool.deepest(path, held, on_device))
            pool.begin_turn(end, from_turns)
            if hit:
                is_over = (start := _point(path, hit)) in ends and hit < end
                ends.discard(start)
                pool.add(start, not is_over or keeps.earlier_ends)
            if hit < held:
                pool.add(_point(path, held), True)
            for page in range(hit + self._chunk, end + 1, self._chunk):
                pool.add(_point(path, max(page - 1, 1)), keeps.before_chunk_ends)
                pool.add(_point(path, page), keeps.chunk_ends)
            if hit < end - 1:
                pool.add(_point(path, end - 1), keeps.before_ends)
            pool.add(path[-1], True)
            ends.add(path[-1])
            pool.end_turn()
        return hits * LOGICAL_PAGE_TOKENS

    def unsent_pages(self, decode_pages: int) -> int:
        """That a decode with its own cache already has."""
        return sum(
            min(_held(request.seen, decode_pages), pages_before_window(tokens))
            for request, tokens in zip(self._requests, self._lengths, strict=True)
        )


class _Windows:
    """Our host pool takes the windows where turns end or fork; stock's takes all."""

    def __init__(self, on_device: int, on_host: int, ours: bool, write_back: bool) -> None:
        both = on_device + on_host if write_back else max(on_device, on_host)
        self._recent_limit = on_device if ours else both
        self._kept_limit = on_host * ours
        self._recent: OrderedDict[Point, None] = OrderedDict()
        self._kept: OrderedDict[Point, bool] = OrderedDict()  # whether it ends a turn
        self._pages: defaultdict[Branch, list[int]] = defaultdict(list)

    def deepest(self, path: list[Point], limit: int, recent_limit: int) -> int:
        """A window that the host does not keep leaves the device with its page."""
        for branch, stop in reversed(path):
            pages = self._pages[branch]
            for at in reversed(range(bisect_right(pages, min(stop, limit)))):
                if pages[at] <= recent_limit or (branch, pages[at]) in self._kept:
                    return pages[at]
        return 0

    def resume(self, point: Point, goes_on: bool) -> None:
        is_over = goes_on and self._kept.get(point, False)
        self.add(point, is_kept=not is_over, ends_turn=self._kept.get(point, False))
        if is_over:
            self._kept.move_to_end(point, last=False)

    def add(self, point: Point, is_kept: bool, ends_turn: bool = False) -> None:
        recent, kept = self._recent, self._kept
        if point not in recent and point not in kept:
            insort(self._pages[point[0]], point[1])
        recent[point] = None
        recent.move_to_end(point)
        if is_kept and self._kept_limit:
            kept[point] = ends_turn and kept.get(point, True)
            kept.move_to_end(point)
            if len(kept) > self._kept_limit:
                self._forget(kept.popitem(last=False)[0], recent)
        if len(recent) > self._recent_limit:
            self._forget(recent.popitem(last=False)[0], kept)

    def _forget(self, point: Point, other: "OrderedDict[Point, Any]") -> None:
        if point not in other:
            self._pages[point[0]].remove(point[1])


def _held(seen: list[_Run], capacity: int) -> int:
    """How many of a prompt's pages a cache of `capacity` pages still has."""
    held = 0
    for start, stop, newer, _ in seen:
        held = min(stop, start + max(capacity - newer, 0))
        if held < stop:
            break
    return held


def _point(path: list[Point], page: int) -> Point:
    return next((branch, page) for branch, stop in path if page <= stop)


def _with_reuse(turns: Sequence[Turn]) -> list[_Request]:
    counts = _Counts(len(turns))  # of pages, by the turn that last used them
    # For each branch, how far each turn reached and which it was: the newest last.
    uses: defaultdict[Branch, list[tuple[int, int]]] = defaultdict(list)
    requests = []
    for now, turn in enumerate(turns):
        path, runs = turn.path(), []
        for branch, stop in path:
            start, stack = branch.start, uses[branch]
            while stack and start < stop:
                reach, then = stack[-1] if stack[-1][0] > stop else stack.pop()
                runs.append((start, min(reach, stop), then))
                start = reach
            stack.append((stop, now))
        seen, earlier = [], defaultdict[int, int](int)
        for start, stop, then in runs:
            seen.append(_Run(start, stop, counts.after(then) + earlier[then], then))
            earlier[then] += stop - start
        for then, count in earlier.items():
            counts.add(then, -count)
        counts.add(now, turn.pages)
        usable = min(turn.pages, (turn.prompt_tokens - 1) // LOGICAL_PAGE_TOKENS)
        requests.append(_Request(path, seen, usable, earlier))
    return requests


class _Counts:
    """A Fenwick tree of sums over what follows an index."""

    def __init__(self, size: int) -> None:
        self._sums = [0] * (size + 1)

    def add(self, index: int, count: int) -> None:
        while index > 0:
            self._sums[index] += count
            index -= index & -index

    def after(self, index: int) -> int:
        total, index = 0, index + 1
        while index < len(self._sums):
            total += self._sums[index]
            index += index & -index
        return total
