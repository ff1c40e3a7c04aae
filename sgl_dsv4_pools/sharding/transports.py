"""Three ways to move the records that a rank has picked into its slab."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.kernels.picks import Listing, list_picks, list_picks_reference, scratch_words
from sgl_dsv4_pools.kernels.records import (
    SLOT_BITS,
    MoveJob,
    Plane,
    RecordMove,
    move_records_reference,
)
from sgl_dsv4_pools.sharding.group import ShardGroup
from sgl_dsv4_pools.sharding.ipc import PeerMemory

_SLOT = (1 << SLOT_BITS) - 1
_WORD = 8
_ALIGN_BYTES = 256


class RecordTransport:
    """Allocates when built; `connect` then meets the peers.

    Picks are listed by turn, so the ranks do not all start on the same peer.
    """

    def __init__(
        self, layers: Mapping[int, Sequence[Plane]], capacity: int, shards: Shards, rank: int
    ) -> None:
        self._layers, self._capacity, self._shards, self._rank = layers, capacity, shards, rank
        self._world = world = shards.world
        self._planes = planes = next(iter(layers.values()))
        self._device, self.nbytes = planes[0].pages.device, 0
        self._record_bytes = sum(plane.width for plane in planes)
        self._num_slots = min(len(plane.pages) for plane in planes) * PAGE_KEYS * world
        self._listing = Listing(*(self._allocate(n, torch.int64) for n in (capacity, world + 1, 1)))

        self._num_pages = ceil_div(capacity, PAGE_KEYS)
        sizes = {plane.pages.data_ptr(): plane.pages.shape[1] for plane in planes}
        spans = [ceil_div(self._num_pages * n, _ALIGN_BYTES) * _ALIGN_BYTES for n in sizes.values()]
        self._slab = self._allocate(sum(spans))
        buffers = {
            at: part[: self._num_pages * size].view(-1, size)
            for (at, size), part in zip(sizes.items(), self._slab.split(spans), strict=True)
        }
        self.slab = [plane._replace(pages=buffers[plane.pages.data_ptr()]) for plane in planes]

    def connect(self, group: ShardGroup) -> None:
        self._group = group

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        """`slots` is flat. Returns each one's slot in the slab."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise for what the device has seen. A stray slot waits till now, to stall no peer."""
        if self._listing.strays.item():
            self._listing.strays.zero_()
            raise ConfigError(f"a selection named a slot outside the pool's {self._num_slots:,}")

    def received_bytes(self) -> int:
        return sum(self._counts()[1:]) * (self._record_bytes + _WORD)

    def close(self) -> None:
        """Let go of the peers."""

    def _counts(self) -> list[int]:
        return self._listing.starts.diff().tolist()

    def _allocate(self, count: int, dtype: Any = torch.uint8) -> torch.Tensor:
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

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        listing = self._listing
        indices = list_picks_reference(slots, self._shards, self._rank, self._num_slots, listing)
        group, by_turn = self._group, self._counts()
        wanted = [by_turn[(owner - self._rank) % self._world] for owner in range(self._world)]
        asked, layers = group.swap(torch.tensor([[n, layer] for n in wanted])).T.tolist()
        if set(layers) != {layer}:
            raise group.fail(f"the ranks fetched different layers: {layers}")
        before_us = sum(wanted[: self._rank])  # a collective's parts are in order of rank
        slots = group.swap((listing.picks[: sum(wanted)] & _SLOT).roll(before_us), wanted, asked)
        at = slots // PAGE_KEYS, slots % PAGE_KEYS
        ours = torch.cat([plane.records[at] for plane in self._layers[layer]], 1)
        records = group.swap(ours, asked, wanted).roll(-before_us, 0)
        padding = (0, 0, 0, -len(records) % PAGE_KEYS)
        packed = self._packed(torch.nn.functional.pad(records, padding))
        places = torch.arange(len(records), device=self._device)
        for source, target in zip(packed, self.slab, strict=True) if len(records) else ():
            move_records_reference(source, places, target)
        return indices


class _OverPeerMemory(RecordTransport):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._scratch = self._allocate(scratch_words(self._capacity, self._world), torch.int64)

    def connect(self, group: ShardGroup) -> None:
        super().connect(group)
        self._peers = PeerMemory(group, self._device, self._shown())

    def check(self) -> None:
        self._peers.check()
        super().check()

    def close(self) -> None:
        self._peers.close()

    def _shown(self) -> list[torch.Tensor]:
        """What the peers may read."""
        raise NotImplementedError

    def _list(self, slots: torch.Tensor, *boxed: Any) -> torch.Tensor:
        sizes = (self._shards, self._rank, self._num_slots)
        return list_picks(slots, *sizes, self._listing, self._scratch, *boxed)

    def _into_slab(self, source: Sequence[Plane], picks: torch.Tensor) -> RecordMove:
        bounds = self._listing.starts[0].data_ptr(), self._listing.starts[-1].data_ptr()
        job = MoveJob(picks.data_ptr(), *bounds, self._slab.data_ptr())
        return RecordMove(source, self.slab, [job], self._peers.fault_address)

    def _table(self, addresses: Any) -> torch.Tensor:
        return torch.tensor(addresses, dtype=torch.int64, device=self._device)


class Direct(_OverPeerMemory):
    """One kernel reads the peers' pools."""

    def connect(self, group: ShardGroup) -> None:
        super().connect(group)
        self._gather = self._into_slab(self._planes, self._listing.picks)
        by_rank = self._table(self._peers.addresses).view(self._world, len(self._layers), -1)
        self._sources = dict(zip(self._layers, by_rank.transpose(0, 1).contiguous(), strict=True))

    def received_bytes(self) -> int:
        return sum(self._counts()[1:]) * self._record_bytes

    def _shown(self) -> list[torch.Tensor]:
        return [plane.records for planes in self._layers.values() for plane in planes]

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        indices = self._list(slots)
        self._peers.meet(layer)  # their records are written
        self._gather(self._sources[layer])
        self._peers.meet(layer)  # ours are read
        return indices


class CopyEngine(_OverPeerMemory):
    """Each owner packs an outbox for each rank, which copies it over and unpacks it.

    A graph fixes a copy's size, so each is a little over an even share of the selection. Where
    one owner holds more than that, the unpacking kernel reads the rest from its outbox.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        world, size = self._world, self._record_bytes
        self._box_bytes = ceil_div(self._num_pages * PAGE_KEYS * size, _WORD) * _WORD
        self._outboxes = self._allocate(world * self._box_bytes).view(world, -1)
        share_bytes = ceil_div(self._share(self._capacity) * size, _WORD) * _WORD
        self._inboxes = self._allocate(world * share_bytes).view(world, -1)
        self._packed_picks = self._allocate(self._capacity, torch.int64)
        self._copied = 0

    def connect(self, group: ShardGroup) -> None:
        super().connect(group)
        jobs, self._their_boxes = [], []
        for peer in ((self._rank + turn) % self._world for turn in range(self._world)):
            picks, starts, outboxes = self._peers.addresses[peer]
            ours = starts + (self._rank - peer) % self._world * _WORD
            jobs.append(MoveJob(picks, ours, ours + _WORD, self._outboxes[peer].data_ptr()))
            self._their_boxes.append(outboxes + self._rank * self._box_bytes)
        packed = self._packed(self._outboxes[0])
        self._pack = RecordMove(self._planes, packed, jobs, self._peers.fault_address)
        self._pools = {
            layer: self._table([[plane.records.data_ptr() for plane in planes]] * self._world)
            for layer, planes in self._layers.items()
        }
        self._unpack = self._into_slab(packed, self._packed_picks)
        boxes = [self._their_boxes[0], *(box.data_ptr() for box in self._inboxes[1:])]
        self._boxes = self._table(
            [[box + plane.offset for plane in packed] for box in boxes + self._their_boxes]
        )

    def received_bytes(self) -> int:
        counts = self._counts()[1:]
        return sum(max(n, self._copied) * self._record_bytes + n * _WORD for n in counts)

    def _shown(self) -> list[torch.Tensor]:
        return [self._listing.picks, self._listing.starts, self._outboxes]

    def _share(self, entries: int) -> int:
        return min(ceil_div(entries * 5, self._world * 4), entries)

    def fetch(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        self._copied = self._share(len(slots))
        indices = self._list(slots, (self._packed_picks, self._copied))
        # Passing this also says that every rank has emptied its outboxes of the last fetch.
        self._peers.meet(layer)
        self._pack(self._pools[layer])
        self._peers.meet(layer)
        for inbox, box in zip(self._inboxes[1:], self._their_boxes[1:], strict=True):
            self._peers.copy(inbox[: self._copied * self._record_bytes], box)
        self._unpack(self._boxes)
        return indices


TRANSPORTS: dict[str, type[RecordTransport]] = {
    "direct": Direct,
    "copy-engine": CopyEngine,
    "distributed": Distributed,
}
