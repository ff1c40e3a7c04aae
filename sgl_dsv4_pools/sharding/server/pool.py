"""SGLang's V4 pool, addressed as a whole and holding one rank's c4 pages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.sharding.server.c4_share import C4SharePool

if TYPE_CHECKING:
    from sgl_dsv4_pools.sharding.server.peers import MappedPages


class PageShardPool(C4SharePool):
    """An entry's `name` is one of `SHARDED_ENTRIES`."""

    # For a model that reads the other ranks' pages without SGLang's attention backend.
    peers_of: Callable[[PageShardPool], MappedPages] | None

    @classmethod
    def of(
        cls, shard: PageShard, peers_of: Callable[[PageShardPool], MappedPages] | None = None
    ) -> type[PageShardPool]:
        """A subclass that knows its shard, as SGLang calls the constructor."""
        return type(cls.__name__, (cls,), {"shard": shard, "peers_of": peers_of})

    def own_pages(self, name: str, layer: int) -> torch.Tensor:
        return self._buffers_of(name)[self.c4_layers.index(layer)].view(torch.uint8)

    @contextmanager
    def standing_in(self, name: str, layer: int, pages: torch.Tensor) -> Iterator[None]:
        """Meanwhile SGLang reads `pages` for this entry."""
        buffers, at = self._buffers_of(name), self.c4_layers.index(layer)
        own = buffers[at]
        buffers[at] = pages.view(own.dtype)
        try:
            yield
        finally:
            buffers[at] = own

    def _buffers_of(self, name: str) -> list[torch.Tensor]:
        if name == "c4":
            return self.c4_kv_pool.kv_buffer
        return self.index_pools[4].index_k_with_scale_buffer

    def _num_shares(self) -> int:
        return self.shard.world
