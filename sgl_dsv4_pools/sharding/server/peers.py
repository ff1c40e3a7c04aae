"""The other ranks' pages: mapped into this process on GPUs, and sent for over gloo on a CPU."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import torch

from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES, ExchangeSizes
from sgl_dsv4_pools.kernels import shard_fetch, shard_select
from sgl_dsv4_pools.kernels.shard_select import Merged
from sgl_dsv4_pools.sharding.group import ShardGroup
from sgl_dsv4_pools.sharding.ipc import PeerMemory
from sgl_dsv4_pools.sharding.server.pool import PageShardPool

logger = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.5


class SentPages:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, pool: PageShardPool, group: ShardGroup) -> None:
        self._pool, self._group = pool, group

    def pages(self, name: str, layer: int, ids: torch.Tensor) -> torch.Tensor:
        shard = self._pool.shard
        every = self._group.gather(self._pool.own_pages(name, layer)[shard.local(ids)])
        return every[ids % shard.world, torch.arange(len(ids))]


class MappedPages:
    """Every rank makes the same calls, in the same order. What one returns lasts until the next.

    No rank overwrites a record that another has yet to read, as its next step needs that one's
    attention.
    """

    def __init__(
        self,
        pool: PageShardPool,
        sizes: ExchangeSizes,
        connect: Callable[[list[torch.Tensor]], PeerMemory],
    ) -> None:
        self.sizes, self._widths, first = sizes, pool.record_widths, pool.c4_layers[0]
        own = {key: pool.own_pages(*key) for key in product(SHARDED_ENTRIES, pool.c4_layers)}
        counts = zip(SHARDED_ENTRIES, (sizes.slab_pages, sizes.gathered_pages + 1), strict=True)
        self.slabs = {n: own[n, first].new_zeros((c, own[n, first].shape[1])) for n, c in counts}
        shape, device = (2, sizes.rows, sizes.k), own["c4", first].device
        self._outboxes = torch.zeros(shape, dtype=torch.int64, device=device)
        self._merged = torch.zeros(shape, dtype=torch.int32, device=device)
        self.memory = connect([self._outboxes, *own.values()])
        addresses = torch.tensor(self.memory.addresses, device=device).T.contiguous()
        self._outboxes_at, self._pools_at = addresses[0], dict(zip(own, addresses[1:], strict=True))

    def pages(self, name: str, layer: int, ids: torch.Tensor) -> torch.Tensor:
        """They lie in the entry's slab, from its second page on."""
        _require_room("pages", len(ids), self.sizes.gathered_pages)
        self.memory.meet(layer)
        out = self.slabs[name][1 : 1 + len(ids)]
        shard_fetch.fetch_pages(self._pools_at[name, layer], ids, out)
        return out

    def offer(
        self, first_row: int, values: torch.Tensor, keys: torch.Tensor, columns: torch.Tensor
    ) -> None:
        _require_room("rows", first_row + len(keys), self.sizes.rows)
        outboxes = self._outboxes[:, first_row:]
        shard_select.offer(values, keys, columns, outboxes, self.memory.meetings_at)

    def picks(self, layer: int, table: torch.Tensor, is_offered: bool) -> Merged:
        """Waits until every rank has stored this layer's records. With no offers, the last ones."""
        self.memory.meet(layer)
        merged = Merged(*self._merged[:, : len(table)])
        if is_offered:
            words = self._outboxes.stride(0)
            shard_select.merge(self._outboxes_at, words, self.memory.meetings_at, table, merged)
        return merged

    def records(self, layer: int, picks: Merged, group: int, places: torch.Tensor) -> None:
        """Into the c4 slab."""
        sources, slab = self._pools_at["c4", layer], self.slabs["c4"]
        shard_fetch.fetch_records(sources, self._widths, picks, group, slab, places)


def connect_or_stop(group: ShardGroup, stop: Callable[[], None]) -> Any:
    """A rank whose meeting fails waits there for good, so no wrong token can follow."""

    def connect(tensors: list[torch.Tensor]) -> PeerMemory:
        alarm = torch.zeros(1, dtype=torch.int64, pin_memory=True)
        memory = PeerMemory(group, tensors[0].device, tensors, alarm)
        threading.Thread(target=watch, args=(memory, alarm.numpy()), daemon=True).start()
        return memory

    def watch(memory: PeerMemory, alarm: Any) -> None:
        while not alarm[0]:
            time.sleep(_LOOK_EVERY_S)
        cause = memory.cause_of(int(alarm[0]))
        logger.error("dsv4-pools: of those that shard the KV, %s, so this server stops", cause)
        stop()

    return connect


def _require_room(what: str, count: int, most: int) -> None:
    if count > most:
        raise RuntimeError(
            f"dsv4-pools: a batch has {count:,} {what} where the shards' exchange holds {most:,}. "
            "Start without --dsv4-pools-shard-kv, and report this message."
        )
