"""Backups and loads, submitted where SGLang submits its own."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.cache_controller import LayerLoadingEvent
from sglang.srt.mem_cache.l2_transfer import L2TransferEngine, TransferCompletion

from sgl_dsv4_pools.compat.hicache import L2Transfer
from sgl_dsv4_pools.device.stream_barrier import StreamBarrier
from sgl_dsv4_pools.device.upload import Upload
from sgl_dsv4_pools.hicache.broadcast_load import BroadcastLoad
from sgl_dsv4_pools.hicache.fence import BACKUP, BARRIER, LOAD, Fence
from sgl_dsv4_pools.hicache.host_pools import HostIds, HostPool
from sgl_dsv4_pools.kernels.host_copy import (
    SKIPPED,
    HostPages,
    PageBatch,
    PageCopy,
    copy_pages_reference,
)

# Each launch costs the scheduler and idles the link, so layers share one until it holds 8 MiB
# (0.15 ms of the link) and a quarter of what came before (which the model is busy with).
_STAGE_BYTES, _STAGE_GROWTH = 8 << 20, 4


class CopyEngine(L2TransferEngine):
    """Copies with torch, as they are submitted. `pools` are the pages, then the SWA pages."""

    device_bytes = 0  # GPU memory held

    def __init__(
        self,
        pools: Sequence[HostPool],
        num_layers: int,
        fence: Fence | None = None,
        exchange: BroadcastLoad | None = None,
    ) -> None:
        super().__init__("kernel")
        self._pools, self._num_layers = pools, num_layers
        self.fence, self._exchange, self._barrier_numbers = fence, exchange, count(1)
        self._last_backup: tuple[int, torch.Event] = 0, _ClockEvent()  # its number, and its end
        # By pool, for each layer: the mirrors to copy before it, and their bytes a page.
        self._mirrors_before = [_mirrors_before(pool, num_layers) for pool in pools]
        self._bytes_before = [
            [sum(mirror.host.shape[1] for mirror in pool.mirrors[:stop]) for stop in counts]
            for pool, counts in zip(pools, self._mirrors_before, strict=True)
        ]

    def submit_device_to_host(
        self, transfers: Sequence[L2Transfer], after_stream: torch.Stream | None = None
    ) -> TransferCompletion:
        if after_stream is not None:
            self.device_to_host_stream.wait_stream(after_stream)
        return self._submit(BACKUP, transfers, self.device_to_host_stream, None)

    def submit_host_to_device(
        self,
        transfers: Sequence[L2Transfer],
        *,
        transfer_layer_id_max: int,
        start_event: object = None,
        on_layer_done: Callable[[int], None] | None = None,
    ) -> TransferCompletion:
        """It waits for all that the current stream holds, which includes `start_event`."""
        return self._submit(LOAD, transfers, self.host_to_device_stream, on_layer_done)

    def backup_mark(self) -> Callable[[], bool]:
        """Says whether the backups submitted until now have landed, on every rank."""
        number, finish = self._last_backup
        return partial(self.fence.has_landed, BACKUP, number) if self.fence else finish.query

    def _submit(
        self,
        kind: int,
        transfers: Sequence[L2Transfer],
        stream: torch.Stream,
        on_layer_done: Callable[[int], None] | None,
    ) -> TransferCompletion:
        slots: list[Any] = [None] * len(self._pools)
        blocks = [np.zeros((0, pool.width), np.int64) for pool in self._pools]
        for transfer in transfers:
            if (pool := transfer.host_pool) in self._pools:  # the others are storage's views
                at = self._pools.index(pool)
                slots[at] = transfer.device_indices
                blocks[at] = pool.blocks_of(transfer.host_indices)
        number = 0
        if self.fence:
            both = zip(blocks, self._pools, strict=True)
            numbers = [ids.ravel() + pool.blocks.first_number for ids, pool in both]
            number = self.fence.enter(kind, np.concatenate(numbers))
        exchange = self._exchange if kind == LOAD else None
        share = self.fence.share if self.fence and (exchange or kind == BACKUP) else None
        routes = [_routes(ids) for ids in blocks]
        if share is not None:
            pools = zip(routes, self._pools, strict=True)
            routes = [_share_of(each, pool.blocks.stretch, share) for each, pool in pools]

        batches = self._prepare(slots, routes, stream)
        if exchange:
            self._publish(exchange, slots, stream)
            self._barrier(stream)  # from here on no rank's earlier work uses the pages
        start = self._mark(stream)
        stages: Iterable[range] = [range(self._num_layers)]
        if kind == LOAD:
            stages = self._stages([len(ids) for ids in blocks])
        for layers in stages:
            mirrors = [range(at[layers.start], at[layers.stop]) for at in self._mirrors_before]
            self._copy(mirrors, batches, kind == BACKUP, stream)
            if exchange:
                self._barrier(stream)
            if on_layer_done:
                on_layer_done(layers[-1])
        if self.fence:
            self._count(self.fence, kind, number, stream)
        finish = self._mark(stream)
        self._keep(slots, stream)
        if kind == BACKUP:
            self._last_backup = number, finish
        return TransferCompletion(start, finish, True)

    def _stages(self, counts: Sequence[int]) -> Iterator[range]:
        (pages, swa_pages), first, enough = counts, 0, _STAGE_BYTES
        for stop, (page_bytes, swa_page_bytes) in enumerate(zip(*self._bytes_before, strict=True)):
            moved = pages * page_bytes + swa_pages * swa_page_bytes
            if moved >= enough or stop == self._num_layers:
                yield range(first, stop)
                first, enough = stop, moved + max(_STAGE_BYTES, moved // _STAGE_GROWTH)

    def _mark(self, stream: torch.Stream) -> torch.Event:
        return _ClockEvent()

    def _prepare(
        self, slots: list[torch.Tensor], routes: list[HostIds], stream: torch.Stream
    ) -> Any:
        return list(map(HostPages, slots, map(torch.from_numpy, routes)))

    def _keep(self, slots: list[Any], stream: torch.Stream) -> None:
        """Until the copy has read them, which here it has."""

    def _copy(
        self, mirrors: list[range], batches: Any, to_host: bool, stream: torch.Stream
    ) -> None:
        for pool, chosen, pages in zip(self._pools, mirrors, batches, strict=True):
            if len(pages.routes):
                copy_pages_reference(pool.mirrors[chosen.start : chosen.stop], pages, to_host)

    def _count(self, fence: Fence, kind: int, number: int, stream: torch.Stream) -> None:
        fence.landed(kind, number)

    def _publish(self, exchange: BroadcastLoad, slots: list[Any], stream: torch.Stream) -> None:
        exchange.publish(slots)

    def _barrier(self, stream: torch.Stream) -> None:
        """All ranks submit a load at one point of their loop, so it cannot cross a collective."""
        assert self.fence
        self.fence.barrier(next(self._barrier_numbers))


class CudaCopyEngine(CopyEngine):
    """Copies with our kernel, on SGLang's two copy streams."""

    def __init__(self, pools: Sequence[HostPool], *args: Any) -> None:
        super().__init__(pools, *args)
        self.host_to_device_stream = torch.cuda.Stream(priority=-1)  # the model waits for loads
        self._kernel = PageCopy(pools[0].mirrors, pools[1].mirrors)
        streams = self.host_to_device_stream, self.device_to_host_stream
        self._uploads = {stream.cuda_stream: Upload(stream) for stream in streams}
        uploads_bytes = sum(upload.device_bytes for upload in self._uploads.values())
        self.device_bytes = self._kernel.device_bytes + uploads_bytes
        # Build both kernels now, not in the first request.
        self._kernel((range(0), range(0)), (PageBatch(), PageBatch()), False)
        word = torch.zeros(1, dtype=torch.int64, device="cuda")
        self._kernel.store(word.data_ptr(), 0)
        torch.cuda.current_stream().synchronize()
        self._slots_made = torch.Event(word.device)  # finds the current stream without Python
        if fence := self._exchange and self.fence:
            counts = [fence.count_address(BARRIER, share) for share in range(fence.sharers)]
            self._stream_barrier = StreamBarrier(counts.pop(fence.share), counts)

    def _mark(self, stream: torch.Stream) -> torch.Event:
        (event := torch.cuda.Event(enable_timing=True)).record(stream)
        return event

    def _prepare(
        self, slots: list[torch.Tensor], routes: list[HostIds], stream: torch.Stream
    ) -> Any:
        for pool, at in enumerate(slots):
            # Asking is quicker than a conversion that does nothing.
            if not (at is None or (at.is_cuda and at.dtype is torch.int64 and at.is_contiguous())):
                slots[pool] = at.to(stream.device, torch.int64).contiguous()
        self._slots_made.record()
        address = self._uploads[stream.cuda_stream](b"".join(each.data for each in routes))
        self._slots_made.wait(stream)
        return batches_at(slots, routes, address)

    def _keep(self, slots: list[Any], stream: torch.Stream) -> None:
        for at in slots:
            if at is not None:
                at.record_stream(stream)

    def _copy(
        self, mirrors: list[range], batches: Any, to_host: bool, stream: torch.Stream
    ) -> None:
        self._kernel(mirrors, batches, to_host, stream.cuda_stream)

    def _count(self, fence: Fence, kind: int, number: int, stream: torch.Stream) -> None:
        self._kernel.store(fence.count_address(kind, fence.share), number, stream.cuda_stream)

    def _publish(self, exchange: BroadcastLoad, slots: list[Any], stream: torch.Stream) -> None:
        with torch.cuda.stream(stream):
            exchange.publish(slots)

    def _barrier(self, stream: torch.Stream) -> None:
        self._stream_barrier(next(self._barrier_numbers), stream.cuda_stream)


def batches_at(slots: list[torch.Tensor], routes: list[HostIds], address: int) -> list[PageBatch]:
    """For `routes` that lie end to end at `address`."""
    batches = []
    for at, each in zip(slots, routes, strict=True):
        batches.append(PageBatch(at.data_ptr(), address, *each.shape) if len(each) else PageBatch())
        address += each.nbytes
    return batches


def _mirrors_before(pool: HostPool, num_layers: int) -> list[int]:
    layers = [piece.buffer.layer for piece in pool.pieces]
    return [bisect_left(layers, layer) for layer in range(num_layers + 1)]


def _routes(blocks: HostIds) -> HostIds:
    """Each page's place in the transfer, and then its blocks."""
    routes = np.empty((len(blocks), 1 + blocks.shape[1]), np.int64)
    routes[:, 0], routes[:, 1:] = np.arange(len(blocks)), blocks
    return routes


def _share_of(routes: HostIds, stretch: int, share: int) -> HostIds:
    """By host block, so that two ranks never write the same one, however far apart they are."""
    is_ours = routes[:, 1:] // stretch == share
    routes[:, 1:][~is_ours] = SKIPPED
    return routes[is_ours.any(1)]


class LayerEvents(LayerLoadingEvent):
    """The layers of one launch share an event, recorded on a known stream."""

    def __init__(self, num_layers: int, stream: torch.Stream) -> None:
        super().__init__(num_layers)
        self._stream, self._own, self._first = stream, list(self.load_events), 0
        self.start_event = torch.cpu.Event()  # records nothing, as the engine has its own

    def complete(self, layer_index: int) -> None:
        """With every layer since the last call."""
        (event := self._own[layer_index]).record(self._stream)
        stop = layer_index + 1
        self.load_events[self._first : stop] = [event] * (stop - self._first)
        self._first = stop % len(self._own)


class _ClockEvent(torch.cpu.Event):
    """SGLang times a copy by its events, which on a CPU keep no time."""

    def __init__(self) -> None:
        self.at = time.perf_counter()

    def elapsed_time(self, later: "_ClockEvent") -> float:
        return (later.at - self.at) * 1e3
