"""Fetching selected records from the ranks that hold them, into pages that attention can read."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.kernels.barrier import TAG_BITS
from sgl_dsv4_pools.kernels.records import Plane
from sgl_dsv4_pools.sharding.group import ShardGroup, is_capturing, require_current_device
from sgl_dsv4_pools.sharding.peer_memory import NoPeerAccess
from sgl_dsv4_pools.sharding.transports import TRANSPORTS, Distributed, Layers, RecordTransport

logger = logging.getLogger(__name__)

MAX_PLANES = 3
MAX_CAPACITY = 1 << 24
MAX_LAYER = (1 << TAG_BITS) - 1  # a layer's number is the tag of its barriers
# A graph and the peers hold bare addresses, so only `close` may let an exchange's memory go.
_OPEN: set["Exchange"] = set()


class Fetched(NamedTuple):
    """Good until this exchange's next fetch."""

    planes: list[Plane]  # laid out as the layer's own; planes of one buffer share one here too
    indices: torch.Tensor  # int32, shaped as the selection: slots in `planes`, or -1


class Exchange:
    """All ranks build it, fetch the same layers in the same order, and close it.

    `layers` are this rank's shards, each of one to three planes. `capacity` is the most
    entries in one selection. `transport` is "direct", "copy-engine", "distributed", or "auto":
    direct where every rank can map the others' memory.
    """

    def __init__(
        self,
        group: ShardGroup,
        layers: Layers,
        capacity: int,
        transport: str = "auto",
    ) -> None:
        shapes = [[layer, _shape(layers[layer])] for layer in sorted(layers)]
        group.require_same("the capacity and transport", [capacity, transport])
        group.require_same("the layers' planes", shapes)
        if transport not in (*TRANSPORTS, "auto"):
            raise ConfigError(f"transport must be auto, {', '.join(TRANSPORTS)}; got {transport!r}")
        if not 1 <= capacity <= MAX_CAPACITY:
            raise ConfigError(f"capacity must be from 1 to {MAX_CAPACITY:,}, got {capacity:,}")
        _require_usable(layers)
        self._group, self._layers, self.capacity = group, dict(sorted(layers.items())), capacity
        name = transport
        if transport == "auto":
            is_on_gpu = next(iter(layers.values()))[0].pages.is_cuda
            name = "direct" if is_on_gpu else "distributed"
        try:
            self._connect(name)
        except NoPeerAccess as error:
            if transport != "auto":
                raise ConfigError(f'{error}. Pass transport="distributed".') from None
            logger.warning("dsv4-pools: records move through torch.distributed, as %s", error)
            self._connect("distributed")
        _OPEN.add(self)

    def _connect(self, name: str) -> None:
        self.transport, group = name, self._group
        transport = TRANSPORTS[name](self._layers, self.capacity, group.shards, group.rank)
        transport.connect(group)
        self._transport: RecordTransport | None = transport
        self.slab_bytes = transport.nbytes

    def fetch(self, layer: int, slots: torch.Tensor) -> Fetched:
        """`slots` are a replicated pool's, or -1, and may differ by rank. Each moves once.

        A peer's earlier writes on its current stream are seen, and on return none is reading
        this rank's pool. Under graph capture nothing can raise: `check` after each replay.
        """
        transport = self._open()
        if layer not in self._layers:
            raise ConfigError(f"layer {layer} is not among the exchange's {list(self._layers)}")
        device = transport.slab[0].pages.device
        if slots.dtype not in (torch.int32, torch.int64) or slots.device != device:
            raise ConfigError(
                f"slots must be int32 or int64 on {device}, got {slots.dtype} on {slots.device}"
            )
        if slots.numel() > self.capacity:
            raise ConfigError(
                f"a selection of {slots.numel():,} entries is past the capacity of "
                f"{self.capacity:,}. Raise the capacity, or fetch fewer rows at a time."
            )
        if is_capturing(slots) and isinstance(transport, Distributed):
            raise ConfigError('a CUDA graph needs the "direct" or the "copy-engine" transport')
        indices = transport.fetch(layer, slots.contiguous().view(-1))
        if not is_capturing(slots):
            self.check()
        return Fetched(transport.slab, indices.view(slots.shape))

    def check(self) -> None:
        """Wait for the fetches so far, and raise if one of them failed."""
        self._open().check()

    def received_bytes(self) -> int:
        """What the last fetch brought from other ranks, with the lists that asked for it."""
        return self._open().received_bytes()

    def close(self) -> None:
        """Call once no graph that holds a fetch will be replayed again."""
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.close()
            _OPEN.discard(self)

    def _open(self) -> RecordTransport:
        self._group.require_alive()
        if self._transport is None:
            raise ConfigError("this exchange is closed")
        return self._transport


def _shape(planes: Sequence[Plane]) -> list[list[int]]:
    """What ranks and layers must have alike: each plane's buffer, and its place in a page."""
    buffers = [plane.pages.data_ptr() for plane in planes]
    return [
        [buffers.index(at), *plane.pages.shape, plane.width, plane.offset, plane.stride or 0]
        for at, plane in zip(buffers, planes, strict=True)
    ]


def _require_usable(layers: Layers) -> None:
    shapes = [_shape(planes) for planes in layers.values()]
    if not shapes or not 1 <= len(shapes[0]) <= MAX_PLANES or any(s != shapes[0] for s in shapes):
        raise ConfigError(f"give one or more layers, each of the same 1 to {MAX_PLANES} planes")
    if not all(0 <= layer <= MAX_LAYER for layer in layers):
        raise ConfigError(f"layers are numbered from 0 to {MAX_LAYER:,}")
    for planes in layers.values():
        for plane in planes:
            _require_usable_plane(plane)


def _require_usable_plane(plane: Plane) -> None:
    pages, width, offset, _ = plane
    stride = plane.stride or width
    require_current_device(pages)
    is_bytes = pages.dtype == torch.uint8 and pages.ndim == 2 and pages.is_contiguous()
    is_aligned = pages.storage_offset() % torch.int64.itemsize == 0
    if not (is_bytes and is_aligned and len(pages)):
        raise ConfigError("a plane's pages must be a contiguous, aligned 2-D uint8 tensor")
    end = offset + (PAGE_KEYS - 1) * stride + width
    if not 0 < width <= stride or offset < 0 or end > pages.shape[1]:
        raise ConfigError(
            f"{PAGE_KEYS} records of {width} B, {stride} B apart from offset {offset}, "
            f"do not fit a page of {pages.shape[1]:,} B"
        )
