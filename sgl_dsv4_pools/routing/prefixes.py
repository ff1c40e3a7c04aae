"""The hashes of a prompt's prefixes, and which DP ranks have been sent each prefix."""

import zlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import takewhile

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS

STEP_PAGES = 8  # prefixes are compared at multiples of this
STEP_TOKENS = STEP_PAGES * LOGICAL_PAGE_TOKENS
_MOST_PREFIXES = 1 << 17  # 268M tokens, which is more than a node's host tiers hold

Prefixes = Sequence[Hashable]  # name a prompt's first step, its first two, and so on


def prefix_hashes(token_ids: Sequence[int], namespace: Sequence[str | None]) -> list[int]:
    """`namespace` is what else SGLang keys its cache by. A collision costs only a hit."""
    tokens = memoryview(token_ids if isinstance(token_ids, array) else array("q", token_ids))
    digest, hashes = zlib.crc32(ascii([part or "" for part in namespace]).encode()), []
    for stop in range(STEP_TOKENS, len(tokens) + 1, STEP_TOKENS):
        digest = zlib.crc32(tokens[stop - STEP_TOKENS : stop], digest)
        hashes.append(digest)
    return hashes


class PrefixIndex:
    """It does not hear of evictions, so a rank may no longer have what it was sent."""

    def __init__(self) -> None:
        self._ranks: OrderedDict[Hashable, tuple[int, ...]] = OrderedDict()

    def match(self, prefixes: Prefixes) -> list[tuple[int, ...]]:
        """For each leading prefix that is known, its ranks, with the latest first."""
        return [self._ranks[key] for key in takewhile(self._ranks.__contains__, prefixes)]

    def add(self, prefixes: Prefixes, rank: int) -> None:
        for key in reversed(prefixes):  # so that a prompt is forgotten from its end
            ranks = self._ranks.pop(key, ())
            if rank not in ranks[:1]:
                ranks = (rank, *(other for other in ranks if other != rank))
            self._ranks[key] = ranks
        while len(self._ranks) > _MOST_PREFIXES:
            self._ranks.popitem(last=False)
