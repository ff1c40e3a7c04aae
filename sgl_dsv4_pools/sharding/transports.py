"""Three ways to move the records that a rank has selected into its slab."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.kernels.deduplicate import (
    UniqueRecords,
    deduplicate,
    deduplicate_reference,
    scratch_words,
)
from sgl_dsv4_pools.kernels.records import (
    SLOT_BITS,
    MoveJob,
    Plane,
    RecordMove,
    move_records_reference,
    page_and_place,
)
from sgl_dsv4_pools.sharding.group import ShardGroup
from sgl_dsv4_pools.sharding.peer_memory import PeerMemory

Layers = Mapping[int, Sequence[Plane]]

_SLOT_MASK = (1 << SLOT_BITS) - 1
_WORD_BYTES = 8  # of an int64, such as a record id
_SLAB_ALIGNMENT_BYTES = 256
_COPIED_PERCENT = 125  # of an even share of a selection, in one copy of the copy engine


class RecordTransport(ABC):
    """Allocates when built; `connect` then finds the peers.

    Records are listed by turn: this rank's own, then its next neighbour's, and so round. So the
    ranks do not all start on the same peer.
    """

    def __init__(self, layers: Layers, capacity: int, shards: Shards, rank: int) -> None:
        self._layers, self._capacity, self._shards, self._rank = layers, capacity, shards, rank
        self._world = world = shards.world
        self._planes = planes = next(iter(layers.values()))
        self._device, self.nbytes = planes[0].pages.device, 0
        self._record_bytes = sum(plane.width for plane in planes)
        self._num_slots = min(len(plane.pages) for plane in planes) * PAGE_KEYS * world
        self._wanted = UniqueRecords(
            ids=self._allocate(capacity, torch.int64),
            starts=self._allocate(world + 1, torch.int64),
            strays=self._allocate(1, torch.int64),
        )

        # The slab is one allocation, with a part for each buffer that the planes lie in.
        self._num_pages = ceil_div(capacity, PAGE_KEYS)
        sizes = {plane.pages.data_ptr(): plane.pages.shape[1] for plane in planes}
        spans = [_round_up(self._num_pages * n, _SLAB_ALIGNMENT_BYTES) for n in sizes.values()]
        self._slab = self._allocate(sum(spans))
        buffers = {
            at: part[: self._num_pages * size].view(-1, size)
            for (at, size), part in zip(sizes.items(), self._slab.split(spans), strict=True)
        }
        self.slab = [plane._replace(pages=buffers[plane.pages.data_ptr()]) for plane in planes]

    @abstractmethod
    def connect(self, group: ShardGroup) -> None: ...

    @abstractmethod
    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        """`slots` is flat. Returns each one's slot in the slab."""

    @abstractmethod
    def received_bytes(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def check(self) -> None:
        """Raise for what the device has seen. A stray slot waits till now, to stall no peer."""
        if self._wanted.strays.item():
            self._wanted.strays.zero_()
            raise ConfigError(f"a selection named a slot outside the pool's {self._num_slots:,}")

    def _counts_by_turn(self) -> list[int]:
        return self._wanted.starts.diff().tolist()

    def _counts_from_peers(self) -> list[int]:
        return self._counts_by_turn()[1:]

    def _allocate(self, count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        self.nbytes += count * dtype.itemsize
        return torch.zeros(count, dtype=dtype, device=self._device)

    def _packed(self, memory: torch.Tensor) -> list[Plane]:
        """`memory` as whole records, end to end."""
        pages, planes, offset = memory.view(-1, PAGE_KEYS * self._record_bytes), [], 0
        for plane in self._planes:
            planes.append(Plane(pages, plane.width, offset, self._record_bytes))
            offset += plane.width
        return planes


class Distributed(RecordTransport):
    """Three all-to-alls: how many, which, and the records."""

    def connect(self, group: ShardGroup) -> None:
        self._group = group

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        group = self._group
        indices = deduplicate_reference(
            slots, self._shards, self._rank, self._num_slots, self._wanted
        )
        by_turn = self._counts_by_turn()
        we_want = [by_turn[(owner - self._rank) % self._world] for owner in range(self._world)]
        they_want, layers = group.all_to_all(torch.tensor([[n, layer] for n in we_want])).T.tolist()
        if set(layers) != {layer}:
            raise group.fail(f"the ranks fetched different layers: {layers}")

        before_us = sum(we_want[: self._rank])  # a collective's parts are in order of rank
        our_slots = (self._wanted.ids[: sum(we_want)] & _SLOT_MASK).roll(before_us)
        at = page_and_place(group.all_to_all(our_slots, we_want, they_want))
        for_them = torch.cat([plane.records[at] for plane in self._layers[layer]], 1)
        records = group.all_to_all(for_them, they_want, we_want).roll(-before_us, 0)
        if len(records):
            self._unpack(records)
        return indices

    def received_bytes(self) -> int:
        return sum(self._counts_from_peers()) * (self._record_bytes + _WORD_BYTES)

    def close(self) -> None:
        """It holds nothing of its peers'."""

    def _unpack(self, records: torch.Tensor) -> None:
        to_whole_pages = (0, 0, 0, -len(records) % PAGE_KEYS)
        packed = self._packed(torch.nn.functional.pad(records, to_whole_pages))
        places = torch.arange(len(records), device=self._device)
        for source, target in zip(packed, self.slab, strict=True):
            move_records_reference(source, places, target)


class _OverPeerMemory(RecordTransport):
    def __init__(self, layers: Layers, capacity: int, shards: Shards, rank: int) -> None:
        super().__init__(layers, capacity, shards, rank)
        self._scratch = self._allocate(scratch_words(capacity, self._world), torch.int64)

    def connect(self, group: ShardGroup) -> None:
        self._peers = PeerMemory(group, self._device, self._exported())

    def check(self) -> None:
        self._peers.check()
        super().check()

    def close(self) -> None:
        self._peers.close()

    @abstractmethod
    def _exported(self) -> list[torch.Tensor]:
        """What the peers may read."""

    def _deduplicate(
        self, slots: torch.Tensor, box_ids: torch.Tensor | None = None, limit: int = 0
    ) -> torch.Tensor:
        pool = (self._shards, self._rank, self._num_slots)
        return deduplicate(slots, *pool, self._wanted, self._scratch, box_ids, limit)

    def _into_slab(self, source: Sequence[Plane], ids: torch.Tensor) -> RecordMove:
        bounds = self._wanted.starts[0].data_ptr(), self._wanted.starts[-1].data_ptr()
        job = MoveJob(ids.data_ptr(), *bounds, self._slab.data_ptr())
        return RecordMove(source, self.slab, [job], self._peers.fault_at)

    def _table(self, addresses: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.tensor(addresses, dtype=torch.int64, device=self._device)


class Direct(_OverPeerMemory):
    """One kernel reads the peers' pools."""

    def connect(self, group: ShardGroup) -> None:
        super().connect(group)
        self._gather = self._into_slab(self._planes, self._wanted.ids)
        by_rank = self._table(self._peers.addresses).view(self._world, len(self._layers), -1)
        self._sources = dict(zip(self._layers, by_rank.transpose(0, 1).contiguous(), strict=True))

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        indices = self._deduplicate(slots)
        self._peers.barrier(layer)  # their records are written
        self._gather(self._sources[layer])
        self._peers.barrier(layer)  # ours are read
        return indices

    def received_bytes(self) -> int:
        return sum(self._counts_from_peers()) * self._record_bytes

    def _exported(self) -> list[torch.Tensor]:
        return [plane.records for planes in self._layers.values() for plane in planes]


class CopyEngine(_OverPeerMemory):
    """Each owner packs an outbox for each rank, which copies it over and unpacks it.

    A graph fixes a copy's size, so each is a little over an even share of the selection. Where
    one owner holds more than that, the unpacking kernel reads the rest from its outbox.
    """

    def __init__(self, layers: Layers, capacity: int, shards: Shards, rank: int) -> None:
        super().__init__(layers, capacity, shards, rank)
        world, size = self._world, self._record_bytes
        self._box_bytes = _round_up(self._num_pages * PAGE_KEYS * size, _WORD_BYTES)
        self._outboxes = self._allocate(world * self._box_bytes).view(world, -1)
        share_bytes = _round_up(self._share(capacity) * size, _WORD_BYTES)
        self._inboxes = self._allocate(world * share_bytes).view(world, -1)
        self._box_ids = self._allocate(capacity, torch.int64)
        self._copied = 0  # records from each peer, in the last fetch

    def connect(self, group: ShardGroup) -> None:
        super().connect(group)
        jobs, self._their_boxes = [], []
        for turn in range(self._world):
            peer = (self._rank + turn) % self._world
            ids_at, starts_at, outboxes_at = self._peers.addresses[peer]
            our_turn = (self._rank - peer) % self._world  # in that peer's list
            start_at = starts_at + our_turn * _WORD_BYTES
            outbox_at = self._outboxes[peer].data_ptr()
            jobs.append(MoveJob(ids_at, start_at, start_at + _WORD_BYTES, outbox_at))
            self._their_boxes.append(outboxes_at + self._rank * self._box_bytes)
        packed = self._packed(self._outboxes[0])
        self._pack = RecordMove(self._planes, packed, jobs, self._peers.fault_at)
        self._pools = {
            layer: self._table([[plane.records.data_ptr() for plane in planes]] * self._world)
            for layer, planes in self._layers.items()
        }
        self._unpack = self._into_slab(packed, self._box_ids)
        # A box id names a turn's copy, or past `world` its outbox. Our own needs no copy.
        copies = [self._their_boxes[0], *(box.data_ptr() for box in self._inboxes[1:])]
        self._boxes = self._table(
            [[box + plane.offset for plane in packed] for box in copies + self._their_boxes]
        )

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        self._copied = self._share(len(slots))
        indices = self._deduplicate(slots, self._box_ids, self._copied)
        # Passing this also says that every rank has emptied its outboxes of the last fetch.
        self._peers.barrier(layer)
        self._pack(self._pools[layer])
        self._peers.barrier(layer)
        for inbox, box in zip(self._inboxes[1:], self._their_boxes[1:], strict=True):
            self._peers.copy(inbox[: self._copied * self._record_bytes], box)
        self._unpack(self._boxes)
        return indices

    def received_bytes(self) -> int:
        counts = self._counts_from_peers()
        return sum(max(n, self._copied) * self._record_bytes + n * _WORD_BYTES for n in counts)

    def _exported(self) -> list[torch.Tensor]:
        return [self._wanted.ids, self._wanted.starts, self._outboxes]

    def _share(self, entries: int) -> int:
        return min(ceil_div(entries * _COPIED_PERCENT, self._world * 100), entries)


TRANSPORTS: dict[str, type[RecordTransport]] = {
    "direct": Direct,
    "copy-engine": CopyEngine,
    "distributed": Distributed,
}


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
