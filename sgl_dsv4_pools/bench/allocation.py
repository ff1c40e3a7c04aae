"""Decode's page allocation, on SGLang's real allocator. Runs in a child process."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.pools.best_fit import BestFit
from sgl_dsv4_pools.testing.rigs.process_object import PeerSpec

DECODING_AT_ONCE = 8


class AllocatorReplay:
    """Admits requests in order. While 8 are decoding, or the pool is full, a random one ends."""

    def __init__(self, spec: PeerSpec) -> None:
        self._device, self._pool_pages = spec.device, spec.num_pages - 1

    def run(
        self, requests: Sequence[tuple[int, int]], best_fit: bool
    ) -> tuple[list[list[int]], float, bool]:
        """`requests` are (prompt pages, pages added while decoding).

        Returns each prompt's pages, the median ms that allocating them held the thread,
        and whether no page was lost or handed out twice.
        """
        size = LOGICAL_PAGE_TOKENS
        allocator = PagedTokenToKVPoolAllocator(
            self._pool_pages * size, size, torch.uint8, self._device, None, need_sort=True
        )
        stream = torch.cuda.Stream() if self._device == "cuda" else None
        steering = BestFit(allocator, stream) if best_fit else None
        live: list[torch.Tensor] = []
        rng, prompts, times_ms, sound = random.Random(0), [], [], True
        for prompt_pages, grown_pages in requests:
            needed = (prompt_pages + grown_pages) * size
            while len(live) >= DECODING_AT_ONCE or allocator.available_size() < needed:
                allocator.free_page_ids(live.pop(rng.randrange(len(live))))
            if stream:
                torch.cuda.synchronize()
            began = time.perf_counter()
            if steering:
                steering.prepare(prompt_pages * size)
            slots = allocator.alloc(prompt_pages * size)
            times_ms.append((time.perf_counter() - began) * 1e3)
            prompts.append((slots[::size] // size).tolist())
            live.append(torch.cat((slots, allocator.alloc(grown_pages * size)))[::size] // size)
            sound &= self._each_page_once(allocator, live)
        return prompts, statistics.median(times_ms), sound

    def _each_page_once(self, allocator: Any, live: list[torch.Tensor]) -> bool:
        pages = torch.cat((allocator.get_all_free_pages(), *live)).sort().values
        return torch.equal(pages.cpu(), torch.arange(1, self._pool_pages + 1))
