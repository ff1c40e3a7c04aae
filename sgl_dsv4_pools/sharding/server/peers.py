"""The other ranks' pages, mapped into this process, and the slabs that they are read into."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import product

import numpy as np
import numpy.typing as npt
import torch

from sgl_dsv4_pools.config.sharding import FLAG
from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES, ExchangeSizes
from sgl_dsv4_pools.kernels import shard_fetch, shard_select
from sgl_dsv4_pools.kernels.shard_select import TopKIndices
from sgl_dsv4_pools.sharding.group import ShardGroup
from sgl_dsv4_pools.sharding.peer_memory import PeerMemory
from sgl_dsv4_pools.sharding.server.pool import PageShardPool

logger = logging.getLogger(__name__)

Connect = Callable[[list[torch.Tensor]], PeerMemory]  # takes the tensors that peers may read

_ALARM_POLL_S = 0.5


class MappedPages:
    """Every rank makes the same calls, in the same order. What one returns lasts until the next.

    No rank overwrites a record that another has yet to read, as its next step needs that one's
    attention.
    """

    def __init__(self, pool: PageShardPool, sizes: ExchangeSizes, connect: Connect) -> None:
        self.sizes, self._widths = sizes, pool.record_widths
        own = {key: pool.own_pages(*key) for key in product(SHARDED_ENTRIES, pool.c4_layers)}
        self.slabs: dict[str, torch.Tensor] = {}
        for name, num_pages in sizes.slab_pages.items():
            like = own[name, pool.c4_layers[0]]
            self.slabs[name] = like.new_zeros((num_pages, like.shape[1]))
        shape, device = (2, sizes.rows, sizes.k), self.slabs["c4"].device
        self._outboxes = torch.zeros(shape, dtype=torch.int64, device=device)
        self._top_k = torch.zeros(shape, dtype=torch.int32, device=device)  # keys, then slots
        self.memory = connect([self._outboxes, *own.values()])
        # A row for each tensor, with its address on every rank.
        addresses = torch.tensor(self.memory.addresses, device=device).T.contiguous()
        self._outboxes_at, self._pools_at = addresses[0], dict(zip(own, addresses[1:], strict=True))

    def fetch_pages(self, name: str, layer: int, ids: torch.Tensor) -> torch.Tensor:
        """They lie in the entry's slab, from its second page on."""
        _require_room("pages", len(ids), self.sizes.gathered_pages)
        self.memory.barrier(layer)
        out = self.slabs[name][1 : 1 + len(ids)]
        shard_fetch.fetch_pages(self._pools_at[name, layer], ids, out)
        return out

    def write_candidates(
        self, first_row: int, values: torch.Tensor, keys: torch.Tensor, columns: torch.Tensor
    ) -> None:
        _require_room("rows", first_row + len(keys), self.sizes.rows)
        outboxes = self._outboxes[:, first_row:]
        shard_select.write_candidates(values, keys, columns, outboxes, self.memory.barrier_count_at)

    def top_k(self, layer: int, table: torch.Tensor, has_candidates: bool) -> TopKIndices:
        """Waits until every rank has stored this layer's records.

        A layer for which no candidates were written gets the indices of the last that had some.
        """
        self.memory.barrier(layer)
        top_k = TopKIndices(*self._top_k[:, : len(table)])
        if has_candidates:
            box_words, count_at = self._outboxes.stride(0), self.memory.barrier_count_at
            shard_select.merge_candidates(self._outboxes_at, box_words, count_at, table, top_k)
        return top_k

    def fetch_records(
        self, layer: int, top_k: TopKIndices, group: int, places: torch.Tensor
    ) -> None:
        """Into the c4 slab. `places` gets their slots there."""
        sources, slab = self._pools_at["c4", layer], self.slabs["c4"]
        shard_fetch.fetch_records(sources, self._widths, top_k, group, slab, places)


def connect_or_stop(group: ShardGroup, stop: Callable[[], None]) -> Connect:
    """A rank whose barrier fails waits there for good, so no wrong token can follow."""

    def connect(tensors: list[torch.Tensor]) -> PeerMemory:
        alarm = torch.zeros(1, dtype=torch.int64, pin_memory=True)
        memory = PeerMemory(group, tensors[0].device, tensors, alarm)
        threading.Thread(target=watch, args=(memory, alarm.numpy()), daemon=True).start()
        return memory

    def watch(memory: PeerMemory, alarm: npt.NDArray[np.int64]) -> None:
        while not alarm[0]:
            time.sleep(_ALARM_POLL_S)
        cause = memory.cause_of(int(alarm[0]))
        logger.error("dsv4-pools: of those that shard the KV, %s, so this server stops", cause)
        stop()

    return connect


def _require_room(what: str, count: int, most: int) -> None:
    if count > most:
        raise RuntimeError(
            f"dsv4-pools: a batch has {count:,} {what} where the shards' exchange holds {most:,}. "
            f"Start without {FLAG}, and report this message."
        )
