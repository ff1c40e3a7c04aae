"""A server's c4 pages, sharded over its attention-TP ranks: who holds one, and what that needs."""

from typing import Any, NamedTuple, TypeAlias

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div

IntOrTensor: TypeAlias = Any  # this package may not import torch

SHARDED_ENTRIES = ("c4", "c4_indexer")
# SGLang's map from a token to its SWA slot, which it does not budget. It grows with the tokens.
MAP_BYTES_A_TOKEN = 8
_LEAST_GATHERED_PAGES = 1024  # so that a short context does not keep prompts out of one batch
# The slabs are budgeted for the default formats, which are the largest.
_PAGE_BYTES = {entry.name: entry.page_bytes for entry in Layout(ModelShape((4,))).kv_entries}
_TOP_K_ENTRY_BYTES = 2 * 8 + 5 * 4  # an int64 candidate in each of two outboxes, and int32 lists


class PageShard(NamedTuple):
    """One rank's share of the pages. Page 0 is reserved, here as in the whole pool."""

    rank: int = 0
    world: int = 1

    def owns(self, page: IntOrTensor) -> IntOrTensor:
        return page % self.world == self.rank

    def local(self, page: IntOrTensor) -> IntOrTensor:
        """Where its owner keeps it."""
        return (page + self.world - 1) // self.world

    def local_slots(self, slots: IntOrTensor) -> IntOrTensor:
        """Where this rank stores these records: another's go to the reserved page."""
        page = slots // PAGE_KEYS
        local = self.local(page) * PAGE_KEYS + slots % PAGE_KEYS
        return local * self.owns(page)  # a mask, as a tensor cannot branch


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
        if chunk is None:
            chunk_tokens = 0
        elif chunk > 0:
            chunk_tokens = chunk
        else:  # chunked prefill is off
            chunk_tokens = context
        return cls(rows, k, ceil_div(context, LOGICAL_PAGE_TOKENS) + 1, chunk_tokens)

    @property
    def gathered_pages(self) -> int:
        """That the prompts of one prefill batch may have together."""
        if not self.chunk_tokens:
            return 0
        return max(self.context_pages, _LEAST_GATHERED_PAGES)

    @property
    def slab_pages(self) -> dict[str, int]:
        """By entry. Each slab takes a prefill batch's pages, behind a reserved one.

        The c4 slab takes a decode batch's records too.
        """
        for_prefill, for_decode = self.gathered_pages + 1, ceil_div(self.rows * self.k, PAGE_KEYS)
        return {"c4": max(for_decode, for_prefill), "c4_indexer": for_prefill}

    @property
    def size_bytes(self) -> int:
        slabs = sum(count * _PAGE_BYTES[name] for name, count in self.slab_pages.items())
        top_k = self.rows * self.k * _TOP_K_ENTRY_BYTES
        # Page tables of int32: two for a decode batch's own pages, or one for a prefill's copies.
        tables = max(2 * self.rows, self.chunk_tokens) * self.context_pages * 4
        return slabs + top_k + tables
