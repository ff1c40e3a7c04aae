"""One rank's share of the cache in SGLang's pools, and sending it to a replicated decode."""

from functools import cached_property
from typing import Any

import torch

from sgl_dsv4_pools.config.features import PAIRING
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.model import SHARED_RATIOS
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, addressed_page_count
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.kernels.records import Plane, record_planes
from sgl_dsv4_pools.sharding.server.c4_share import C4SharePool
from sgl_dsv4_pools.sharding.server.sender import as_shard_sender

__all__ = ["ShardedPool", "with_shards"]

_C128_RECORDS = LOGICAL_PAGE_TOKENS // 128  # in a page


class ShardedPool(C4SharePool):
    """Takes a replicated pool's arguments, and holds a `shards.world`th of its c4 pages.

    Every rank holds all c128 pages, ordered by their place in a stripe. So the pages that one
    rank sends lie side by side there too, and every entry is addressed by stripe.
    """

    def __init__(self, *, shards: Shards, shard_rank: int, **arguments: Any) -> None:
        stripe_tokens = shards.world * LOGICAL_PAGE_TOKENS
        self.shards, self.shard_rank = shards, shard_rank
        self._tokens = arguments["c128_size"] * 128
        if shard_rank not in range(shards.world):
            raise ConfigError(f"shard_rank must be from 0 to {shards.world - 1}, got {shard_rank}")
        if self._tokens % stripe_tokens:
            raise ConfigError(
                f"a pool over {shards.world} ranks holds whole stripes of {stripe_tokens:,} "
                f"tokens, got {self._tokens:,}. Round it down."
            )
        is_v41 = set(arguments["compression_ratios"]) & set(SHARED_RATIOS)
        if is_v41 or arguments.get("enable_hisparse"):
            raise ConfigError("V4.1's shared layers and HiSparse cannot be sharded")
        super().__init__(**arguments)

    @property
    def addressed_pages(self) -> int:
        return addressed_page_count(self._tokens, self.shards.world * self.page_size)

    @cached_property
    def planes(self) -> dict[int, list[Plane]]:
        """For an `Exchange`: each c4 layer's values and scales."""
        widths = self.record_widths
        return {layer: record_planes(self._pages(layer), widths) for layer in self.c4_layers}

    def local_slots(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        """Where this rank keeps a replicated pool's `slots` of `layer`; -1 where it does not."""
        if layer in self.planes:
            held = self.shards.owner(slots) == self.shard_rank
            return torch.where(held & (slots >= 0), self.shards.local(slots), -1)
        page, world = slots // _C128_RECORDS, self.shards.world
        row = page % world * self.addressed_pages + page // world
        return torch.where(slots >= 0, row * _C128_RECORDS + slots % _C128_RECORDS, -1)

    def as_pages(self, layer: int, pages: torch.Tensor | None = None) -> torch.Tensor:
        """The layer's records, or `pages` fetched from them, in the shape that attention takes."""
        pages = self._pages(layer) if pages is None else pages
        records = self.get_extra_key_page_size(layer)
        size = self.get_extra_key_bytes_per_token(layer)
        return pages[:, : records * size].view(self.dtype).view(len(pages), records, 1, size)

    def _pages(self, layer: int) -> torch.Tensor:
        return self.get_extra_key_buffer(layer).view(torch.uint8)

    def _num_shares(self) -> int:
        return self.shards.world

    def _kv_allocations(self) -> list[Region]:
        regions = super()._kv_allocations()
        for at, entry in enumerate(self.layout.kv_entries):
            if entry.name == "c128":
                address, length, size = regions[at]
                before = self.shard_rank * self.addressed_pages * size
                regions[at] = Region(address + before, length - before, size)
        return regions


def with_shards(manager: type, pool: ShardedPool) -> type:
    """A prefill's KV manager class, with this plugin's pairing, as one shard's transfer rank.

    Its senders take a replicated pool's page ids. To decode, the shards are CP ranks.
    """
    shards = pool.shards
    options = getattr(manager, "options", None)
    if shards.block != PAGE_KEYS:
        raise ConfigError(
            f"a KV transfer moves whole pages, and blocks of {shards.block} records cut them up. "
            f"Use Shards({shards.world}, {PAGE_KEYS})."
        )
    if options is None or PAIRING not in options.features:
        raise ConfigError("a sharded KV transfer needs the pairing feature. Do not disable it.")
    return as_shard_sender(manager, PageShard(pool.shard_rank, shards.world))
