"""A prefill batch, whose rows select nearly every record: SGLang runs on a copy of its pages."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sgl_dsv4_pools.compat.attention import ForwardBatch
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.sharding.server.peers import MappedPages
from sgl_dsv4_pools.sharding.server.pool import PageShardPool


class PrefillPages:
    """One forward pass. `table` is its page table, as the copies lie."""

    def __init__(
        self, pool: PageShardPool, peers: MappedPages, batch: ForwardBatch, table: torch.Tensor
    ) -> None:
        self._pool, self._peers, self.table = pool, peers, torch.zeros_like(table)
        ids, row, page = [], 0, 1  # page 0 is reserved in the slab too
        lengths = zip(batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist(), strict=False)
        for rows, tokens in lengths:
            if not rows:
                continue
            count, row = ceil_div(tokens, LOGICAL_PAGE_TOKENS), row + rows
            ids.append(table[row - 1, :count])
            copies = torch.arange(page, page + count, dtype=table.dtype, device=table.device)
            self.table[row - rows : row, :count] = copies
            page += count
        self._ids = torch.cat(ids) if ids else table.new_zeros(1)

    @contextmanager
    def gathered(self, name: str, layer: int) -> Iterator[None]:
        """Meanwhile SGLang reads the copies for this entry."""
        self._peers.fetch_pages(name, layer, self._ids)
        with self._pool.standing_in(name, layer, self._peers.slabs[name]):
            yield
