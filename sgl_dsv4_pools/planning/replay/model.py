"""A model of the prefix cache's hits on recorded conversations, quick enough to draw a curve.

A hit needs a prompt's pages and the SWA page at their end. Pages leave least recently used
first, so one pass gives, for every size at once, which are still held. SWA pages are replayed.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.geometry.device_budget import DevicePlan
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, pages_before_window
from sgl_dsv4_pools.planning.replay.contents import CacheContents, Point, Room
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn


class _Run(NamedTuple):
    start: int
    stop: int
    newer: int  # the pages that have been used since, and would leave after, its first


class _Request(NamedTuple):
    path: list[Point]
    seen: list[_Run]  # its pages that earlier prompts had
    usable: int  # pages that may be a hit: the last token is always computed
    from_turns: dict[int, int]  # `seen`, counted by the turn that last used it


class Replay:
    def __init__(self, turns: Sequence[Turn], chunk_tokens: int) -> None:
        self.tokens = sum(turn.prompt_tokens for turn in turns)
        self._chunk = max(chunk_tokens // LOGICAL_PAGE_TOKENS, 1)
        self._lengths = [turn.prompt_tokens for turn in turns if turn.pages]
        self._requests = _with_reuse([turn for turn in turns if turn.pages])
        self._hit_tokens: dict[Room, int] = {}

    def hit_tokens(self, device: DevicePlan, host: HostPlan, write_back: bool) -> int:
        room = self._room(device, host, write_back)
        if room not in self._hit_tokens:
            self._hit_tokens[room] = self._replayed(room)
        return self._hit_tokens[room]

    def _replayed(self, room: Room) -> int:
        cache, hits = CacheContents(room), 0
        for path, seen, usable, from_turns in self._requests:
            held = _held(seen, cache.num_pages)
            hit = min(held, usable)
            cache.begin_turn(path, from_turns, held)
            if room.swa_pages:  # with none, the model computes a hit's window again
                hit = cache.deepest_swa_page(path, hit)
                for page in self._swa_pages_used(hit, held, usable, path[-1][1]):
                    cache.use_swa_page(_point(path, page))
            hits += hit
            cache.evict()
        return hits * LOGICAL_PAGE_TOKENS

    def restart_tokens(self) -> int:
        """Those that were computed in the first half of the traffic and are used in the second."""
        middle = len(self._requests) // 2
        return LOGICAL_PAGE_TOKENS * sum(
            count
            for request in self._requests[middle:]
            for turn, count in request.from_turns.items()
            if turn < middle
        )

    def _room(self, device: DevicePlan, host: HostPlan, write_back: bool) -> Room:
        """Written through, the host repeats the device's pages; written back, it adds to them."""
        idle = max(device.swa_pages - self._chunk, device.swa_pages // 2)  # a chunk needs its own
        combined = operator.add if write_back else max
        if not host.swa_page_blocks:
            return Room(combined(device.pages, host.pages), combined(idle, host.swa_pages))
        blocks = combined(device.pages + idle * host.swa_page_blocks, host.blocks)
        return Room(
            pages=device.pages,
            swa_pages=combined(idle, host.reserved_swa_pages),
            blocks=blocks,
            swa_page_blocks=host.swa_page_blocks,
            most_pages=combined(device.pages, host.blocks),
            most_swa_pages=combined(idle, host.blocks // host.swa_page_blocks),
        )

    def _swa_pages_used(self, hit: int, held: int, usable: int, end: int) -> Iterator[int]:
        """SGLang checkpoints after each chunk, and where only an SWA page was missing.

        A checkpoint keeps one SWA page, or two if it falls on a page's edge.
        """
        if hit:
            yield hit
        on_edge = {min(held, usable), *range(hit + self._chunk, usable + 1, self._chunk)}
        if usable < end:
            on_edge.add(end)
        pages = {end, *on_edge, *(page - 1 for page in on_edge)}
        yield from sorted(page for page in pages if page > hit)

    def unsent_pages(self, decode_pages: int) -> int:
        """That a decode with its own cache already has."""
        return sum(
            min(_held(request.seen, decode_pages), pages_before_window(tokens))
            for request, tokens in zip(self._requests, self._lengths, strict=True)
        )


def _held(seen: list[_Run], capacity: int) -> int:
    """How many of a prompt's pages a cache of `capacity` pages still has."""
    held = 0
    for start, stop, newer in seen:
        held = min(stop, start + max(capacity - newer, 0))
        if held < stop:
            break
    return held


def _point(path: list[Point], page: int) -> Point:
    for branch, stop in path[:-1]:
        if page <= stop:
            return branch, page
    return path[-1][0], page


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
            seen.append(_Run(start, stop, counts.after(then) + earlier[then]))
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
