"""A server's c4 pages split over its attention-TP ranks: who holds one, and what that needs."""

from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div

SHARDED_ENTRIES = ("c4", "c4_indexer")
# SGLang's map from token to window slot, which it does not budget. It grows with the tokens.
MAP_BYTES_A_TOKEN = 8
_LEAST_GATHERED_PAGES = 1024
_RECORD_PAGE_BYTES, _KEY_PAGE_BYTES = 37_440, 8_448  # in the largest formats


class PageShard(NamedTuple):
    """Its methods take ints or tensors. Page 0 is reserved, here as in the whole pool."""

    rank: int = 0
    world: int = 1

    def owns(self, page: Any) -> Any:
        return page % self.world == self.rank

    def local(self, page: Any) -> Any:
        """Where its owner keeps it."""
        return (page + self.world - 1) // self.world

    def local_slots(self, slots: Any) -> Any:
        """Where this rank stores these records: another's go to the reserved page."""
        page = slots // PAGE_KEYS
        return (self.local(page) * PAGE_KEYS + slots % PAGE_KEYS) * self.owns(page)


WHOLE = PageShard()


class ExchangeSizes(NamedTuple):
    """Enough for any batch of a server, whoever owns the records that it selects."""

    rows: int  # of a decode or verify batch
    k: int
    context_pages: int
    chunk_tokens: int  # of a prefill batch; 0 where there is none

    @classmethod
    def of(
        cls, world: int, requests: int, draft_tokens: int, k: int, context: int, chunk: int | None
    ) -> "ExchangeSizes":
        """`chunk` is None where nothing prefills. A PD prefill warms up by decoding."""
        rows = (requests + world) * max(draft_tokens, 1)  # batches are padded
        chunk_tokens = 0 if chunk is None else chunk if chunk > 0 else context
        return cls(rows, k, ceil_div(context, LOGICAL_PAGE_TOKENS) + 1, chunk_tokens)

    @property
    def gathered_pages(self) -> int:
        """That the prompts of one prefill batch may have together."""
        return self.chunk_tokens and max(self.context_pages, _LEAST_GATHERED_PAGES)

    @property
    def slab_pages(self) -> int:
        """One slab takes a decode batch's records, or a prefill batch's pages."""
        return max(ceil_div(self.rows * self.k, PAGE_KEYS), self.gathered_pages + 1)

    @property
    def size_bytes(self) -> int:
        slabs = self.slab_pages * _RECORD_PAGE_BYTES + (self.gathered_pages + 1) * _KEY_PAGE_BYTES
        picks = self.rows * self.k * (2 * 8 + 5 * 4)  # two outboxes, and lists of int32
        return slabs + picks + max(2 * self.rows, self.chunk_tokens) * self.context_pages * 4
