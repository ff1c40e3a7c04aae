"""Counting hits by where their pages came from."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np
from prometheus_client import Counter

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import HostIds


class Source(IntEnum):
    OWN = 0
    NEIGHBOUR = 1
    EARLIER_RUN = 2


class HitSources:
    """A page counts for where it came from the first time that it is loaded, and then as own."""

    def __init__(self, num_blocks: int, labels: Mapping[str, str] | None) -> None:
        self._by_block = np.zeros(num_blocks, np.uint8)
        self.tokens = dict.fromkeys(Source, 0)
        self._counters = {}
        if labels is not None:
            counter = Counter(
                "sglang:dsv4_pools_host_hit_tokens_total",
                "Tokens loaded from the host tier, by where their pages came from.",
                (*labels, "source"),
            )
            self._counters = {s: counter.labels(**labels, source=s.name.lower()) for s in Source}

    def note(self, blocks: HostIds | slice, source: Source) -> None:
        self._by_block[blocks] = source

    def count_load(self, blocks: HostIds) -> None:
        pages = np.bincount(self._by_block[blocks], minlength=len(Source)).tolist()
        self.note(blocks, Source.OWN)
        for source in Source:
            self.tokens[source] += (tokens := pages[source] * LOGICAL_PAGE_TOKENS)
            if counter := self._counters.get(source):
                counter.inc(tokens)
