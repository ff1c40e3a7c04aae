"""Decode's page allocation: take a prompt's pages from the fewest free runs."""

from collections import deque
from collections.abc import Callable
from itertools import takewhile

import torch

from sgl_dsv4_pools.compat.pools import Event, PagedTokenToKVPoolAllocator

_PADDING = 1 << 40  # ids from here up fill a fixed shape, and are ordered last


def fewest_runs_first(free_pages: torch.Tensor, needed: int | torch.Tensor) -> torch.Tensor:
    """`free_pages` reordered so that its first `needed` lie in the fewest runs.

    The smallest run that holds them all leads; failing that, the longest runs do.
    No shape here depends on a value, so nothing waits for the device.
    """
    pages = free_pages.sort().values
    count = len(pages)
    run_id = pages - torch.arange(count, device=pages.device)  # constant along a run
    # 32-bit, which halves the passes of the sort below.
    run_end = torch.searchsorted(run_id, run_id, right=True, out_int32=True)
    run_length = run_end - torch.searchsorted(run_id, run_id, out_int32=True)
    rank = torch.where(run_length >= needed, run_length, 2 * count - run_length)
    rank.masked_fill_(pages >= _PADDING, 2 * count)
    return pages.index_select(0, rank.argsort(stable=True))


class _GraphedOrder:
    """`fewest_runs_first` as one CUDA graph: launching its kernels one by one takes 0.4 ms."""

    def __init__(self, num_pages: int, device: torch.device) -> None:
        self._padding = _PADDING + torch.arange(num_pages, device=device)
        self._pages = self._padding.clone()
        self._needed = torch.ones((), dtype=torch.int32, device=device)
        fewest_runs_first(self._pages, self._needed)  # a capture may not load kernels
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._ordered = fewest_runs_first(self._pages, self._needed)

    def __call__(self, free_pages: torch.Tensor, needed: int) -> torch.Tensor:
        count = len(free_pages)
        torch.cat((free_pages, self._padding[count:]), out=self._pages)
        self._needed.fill_(needed)
        self._graph.replay()
        return self._ordered[:count].clone()


class BestFit:
    """Steers SGLang's paged allocator, which always serves from the head of its free list.

    That allocator parks freed pages until it runs short. We take them back sooner, to
    rejoin runs, but only once no forward pass can still be writing to them: a peer's
    writes are not ordered with our streams.
    """

    def __init__(
        self,
        allocator: PagedTokenToKVPoolAllocator,
        forward_stream: torch.Stream | None = None,
        least_of_ranks: Callable[[int], int] = int,
    ) -> None:
        """`least_of_ranks` is for ranks that must give a request the same pages."""
        self._allocator, self._least_of_ranks = allocator, least_of_ranks
        self._forward_stream = forward_stream
        self._order: Callable[[torch.Tensor, int], torch.Tensor] = fewest_runs_first
        if allocator.free_pages.is_cuda:
            self._order = _GraphedOrder(allocator.num_pages, allocator.free_pages.device)
        # The last tensor that each free parked, with an event behind the forwards then queued.
        self._frees: deque[tuple[torch.Tensor, Event | None]] = deque()
        self._release = allocator._release_page_ids
        allocator._release_page_ids = self._release_and_mark  # type: ignore[method-assign]

    def prepare(self, num_tokens: int) -> None:
        """Order the free list for a prompt of `num_tokens` that is about to be allocated."""
        allocator = self._allocator
        whole_pages, rest = divmod(num_tokens, allocator.page_size)
        self._reclaim_idle_pages()
        # With this few left the allocator is about to merge, which would undo our order.
        if whole_pages + 2 > len(allocator.free_pages):
            allocator.merge_and_sort_free()
        allocator.free_pages = self._order(allocator.free_pages, whole_pages + bool(rest))

    def _release_and_mark(self, *page_ids: torch.Tensor) -> None:
        if not self._allocator.staged_pages:  # the allocator has merged or been cleared
            self._frees.clear()
        self._release(*page_ids)
        if self._allocator.staged_pages:
            stream = self._forward_stream
            event = None if stream is None else stream.record_event()
            self._frees.append((self._allocator.staged_pages[-1], event))

    def _reclaim_idle_pages(self) -> None:
        allocator = self._allocator
        guard, parked = allocator._staged_guard_event, allocator.staged_pages
        if not parked:
            return
        places = {id(pages): at + 1 for at, pages in enumerate(parked)}
        ended = takewhile(lambda free: free[1] is None or free[1].query(), self._frees)
        idle_counts = [places.get(id(last), 0) for last, _ in ended]
        is_guarded = guard is not None and not guard.query()
        if count := self._least_of_ranks(0 if is_guarded else max(idle_counts, default=0)):
            while self._frees and places.get(id(self._frees[0][0]), 0) <= count:
                self._frees.popleft()
            idle, allocator.staged_pages = parked[:count], parked[count:]
            allocator.num_staged_pages -= sum(pages.numel() for pages in idle)
            allocator.free_pages = torch.cat((allocator.free_pages, *idle))
