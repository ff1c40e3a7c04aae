"""SGLang's V4 pool, addressed as a whole and holding one rank's c4 pages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.sharding.server.c4_share import C4SharePool


class PageShardPool(C4SharePool):
    peers: Callable[[], Any]  # the way to the other ranks' pages

    @classmethod
    def of(
        cls, shard: PageShard, peers: Callable[[Any], Any] | None = None
    ) -> type["PageShardPool"]:
        """SGLang calls the constructor."""
        return type(cls.__name__, (cls,), {"shard": shard, "peers": lambda p: peers and peers(p)})

    @cached_property
    def c4_layers(self) -> list[int]:
        return self.layout.model.owners(4, self.layout.layers)

    def own_pages(self, name: str, layer: int) -> torch.Tensor:
        buffers, at = self._place(name, layer)
        return buffers[at].view(torch.uint8)

    @contextmanager
    def standing_in(self, name: str, layer: int, pages: torch.Tensor) -> Iterator[None]:
        """Meanwhile SGLang reads `pages` for this entry."""
        buffers, at = self._place(name, layer)
        own, buffers[at] = buffers[at], pages.view(buffers[at].dtype)
        try:
            yield
        finally:
            buffers[at] = own

    def _place(self, name: str, layer: int) -> tuple[list[torch.Tensor], int]:
        keys = self.index_pools[4].index_k_with_scale_buffer
        return self.c4_kv_pool.kv_buffer if name == "c4" else keys, self.c4_layers.index(layer)

    def _num_shares(self) -> int:
        return self.shard.world
