"""Copy scattered pages between device buffers and pinned host memory, with no staging.

A host page holds the same logical page of many device buffers, in one row or in several blocks.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.device.launch import DirectLaunch
from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels.gather import ALIGNMENT_BYTES

# At most this many SMs are taken from the model. A prime, so that each gets pieces of every size.
PROGRAMS = 31
MAX_PEERS = 16
SKIPPED = -1  # in place of a host block that another rank copies
_WARPS = 4
_LINE_BYTES = 128
_PIECE_WORDS = tl.constexpr(1024)
_PEER_LANES = tl.constexpr(MAX_PEERS)
_LINE = tl.constexpr(_LINE_BYTES)
_PAGE_TOKENS = tl.constexpr(LOGICAL_PAGE_TOKENS)


class PeerBuffer(NamedTuple):
    """Another rank's copy of a device buffer, into which a load writes too."""

    shift: int  # from an address of ours to theirs
    slots_at: int  # int64 [j]: the first token index of the page where it wants page j


class Mirror(NamedTuple):
    """One device buffer and its columns of the host pages: [pages, bytes a page] uint8 each."""

    device: torch.Tensor
    host: torch.Tensor
    peers: tuple[PeerBuffer, ...] = ()  # equally many for all the mirrors of a copy
    block: int = 0  # which of a host page's blocks holds it


class HostPages(NamedTuple):
    """The pages to move. A route is (j, h0, h1, ...): page j of `slots`, and its host blocks."""

    slots: torch.Tensor  # [pages * 256] int64: SGLang's token indices on the device
    routes: torch.Tensor  # [pages moved, 1 + blocks a page] int64


def copy_pages_reference(mirrors: Sequence[Mirror], pages: HostPages, to_host: bool) -> None:
    for block, group in groupby(mirrors, lambda mirror: mirror.block):
        routes = pages.routes[pages.routes[:, 1 + block] != SKIPPED]
        if len(routes):
            _copy_block(list(group), pages.slots, routes[:, 0], routes[:, 1 + block].cpu(), to_host)


def _copy_block(
    mirrors: Sequence[Mirror],
    slots: torch.Tensor,
    places: torch.Tensor,
    on_host: torch.Tensor,
    to_host: bool,
) -> None:
    on_device = slots[places * LOGICAL_PAGE_TOKENS] // LOGICAL_PAGE_TOKENS
    for mirror in mirrors:
        # Torch copies element by element, and a CPU server's scheduler waits for it.
        device, host = mirror.device.view(torch.int64), mirror.host.view(torch.int64)
        if to_host:
            host.index_copy_(0, on_host, device.index_select(0, on_device).cpu())
            continue
        loaded = host.index_select(0, on_host).to(device.device)
        device.index_copy_(0, on_device, loaded)
        for peer in mirror.peers:
            _write_to_peer(device, peer, places, loaded)


def _write_to_peer(
    ours: torch.Tensor, peer: PeerBuffer, places: torch.Tensor, loaded: torch.Tensor
) -> None:
    """`ours` is the int64 buffer whose shape the peer's has."""
    span_bytes = 8 * ((len(ours) - 1) * ours.stride(0) + ours.shape[1])
    memory = page_rows(Region(ours.data_ptr() + peer.shift, span_bytes, span_bytes), ours.device)
    theirs = memory.view(torch.int64).as_strided(ours.shape, ours.stride())
    first_slots = page_rows(Region(peer.slots_at, 8 * len(ours), 8), ours.device)
    wanted = first_slots.view(torch.int64)[places, 0] // LOGICAL_PAGE_TOKENS
    theirs.index_copy_(0, wanted, loaded)


class PageBatch(NamedTuple):
    """The same by address, for one of a `PageCopy`'s two groups of mirrors."""

    slots_at: int = 0
    routes_at: int = 0
    num_pages: int = 0
    route_words: int = 0


class PageCopy:
    """The same on a GPU, for two groups of mirrors that each have their own page ids."""

    def __init__(self, first: Sequence[Mirror], second: Sequence[Mirror]) -> None:
        pieces = [_pieces(mirror) for mirror in (*first, *second)]
        starts = list(accumulate(map(len, pieces), initial=0))
        self._starts = starts, starts[len(first) :]
        rows = [row for rows in pieces for row in rows]
        mirror = (first or second)[0]
        device, self._num_peers = mirror.device.device, len(mirror.peers)
        self._table = torch.tensor(rows, dtype=torch.int64, device=device)
        self._table_at, self.device_bytes = self._table.data_ptr(), self._table.nbytes
        self._launch = DirectLaunch(_copy_pages, num_warps=_WARPS)
        self._store = DirectLaunch(_store_word, num_warps=1)

    def __call__(
        self,
        mirrors: Sequence[range],
        batches: Sequence[PageBatch],
        to_host: bool,
        stream: int = 0,
    ) -> None:
        arguments = [self._table_at, int(to_host), self._num_peers]
        for group in (0, 1):
            starts, chosen = self._starts[group], mirrors[group]
            start = starts[chosen.start]
            arguments += (start, starts[chosen.stop] - start, *batches[group])
        self._launch(PROGRAMS, stream, *arguments)

    def store(self, address: int, value: int, stream: int = 0) -> None:
        """Write one int64 once the stream's earlier copies have landed."""
        self._store(1, stream, address, value)


def _pieces(mirror: Mirror) -> list[tuple[int, ...]]:
    """A page in even pieces: (device address, stride, host address, stride, 8-byte words, block),
    and then each peer's two numbers."""
    device, host, peers, block = mirror
    size = device.shape[1]
    device_at, host_at = device.data_ptr(), host.data_ptr()
    device_stride, host_stride = device.stride(0), host.stride(0)
    if any(n % ALIGNMENT_BYTES for n in (device_at, device_stride, host_at, host_stride, size)):
        raise ValueError(f"pages must be aligned to {ALIGNMENT_BYTES} B, got {size} B a page")
    count = ceil_div(size, _PIECE_WORDS.value * 8 - _LINE_BYTES)
    step = ceil_div(size, count * _LINE_BYTES) * _LINE_BYTES
    of_peers = [number for peer in peers for number in peer]
    pieces = []
    for at in range(0, size, step):
        words = min(step, size - at) // 8
        pieces.append(
            (device_at + at, device_stride, host_at + at, host_stride, words, block, *of_peers)
        )
    return pieces


_GROUP_ARGUMENTS = ("start", "pieces", "slots_at", "routes_at", "count", "width")


@triton.jit(
    do_not_specialize=[
        "table_at",
        "to_host",
        "peers",
        *(f"{name}{group}" for group in (0, 1) for name in _GROUP_ARGUMENTS),
    ]
)
def _copy_pages(
    table_at: tl.uint64,
    to_host: tl.int32,
    peers: tl.int32,
    start0: tl.int32,
    pieces0: tl.int32,
    slots_at0: tl.uint64,
    routes_at0: tl.uint64,
    count0: tl.int32,
    width0: tl.int32,
    start1: tl.int32,
    pieces1: tl.int32,
    slots_at1: tl.uint64,
    routes_at1: tl.uint64,
    count1: tl.int32,
    width1: tl.int32,
) -> None:
    words_type: tl.constexpr = tl.pointer_type(tl.int64)
    items0 = pieces0 * count0
    for item in range(tl.program_id(0), items0 + pieces1 * count1, tl.num_programs(0)):
        first = item < items0
        index, pieces = tl.where(first, item, item - items0), tl.where(first, pieces0, pieces1)
        row = tl.where(first, start0, start1) + index % pieces
        piece = table_at.to(words_type) + row * (6 + 2 * peers)
        route = tl.where(first, routes_at0, routes_at1).to(words_type)
        route += index // pieces * tl.where(first, width0, width1)
        place, block = tl.load(route), tl.load(route + 1 + tl.load(piece + 5))
        slots = tl.where(first, slots_at0, slots_at1).to(words_type)
        page = tl.load(slots + place * _PAGE_TOKENS) // _PAGE_TOKENS
        device = tl.load(piece) + page * tl.load(piece + 1)
        host = tl.load(piece + 2) + block * tl.load(piece + 3)
        source = tl.multiple_of(tl.where(to_host != 0, device, host).to(words_type), 16)
        target = tl.multiple_of(tl.where(to_host != 0, host, device).to(words_type), 16)
        # Lanes start on a line of host memory: reads that straddle lines cost 4% of the link.
        lead = tl.multiple_of((host % _LINE // 8).to(tl.int32), 2)
        at = tl.arange(0, _PIECE_WORDS) - lead
        words = tl.multiple_of(tl.where(block >= 0, tl.load(piece + 4), 0), 2)
        inside = (at >= 0) & (at < words)
        values = tl.load(source + at, mask=inside, eviction_policy="evict_first")
        tl.store(target + at, values, mask=inside)
        if (to_host == 0) & (peers > 0) & (block >= 0):
            # All peers' pages at once, as each is a read over the link.
            lanes = tl.arange(0, _PEER_LANES)
            lists = tl.load(piece + 7 + 2 * lanes, mask=lanes < peers, other=0).to(words_type)
            wanted = tl.load(lists + place, mask=lanes < peers, other=0) // _PAGE_TOKENS
            shifts = tl.load(piece + 6 + 2 * lanes, mask=lanes < peers, other=0)
            targets = tl.load(piece) + shifts + wanted * tl.load(piece + 1)
            for peer in range(peers):
                theirs = tl.sum(tl.where(lanes == peer, targets, 0)).to(words_type)
                tl.store(tl.multiple_of(theirs, 16) + at, values, mask=inside)


@triton.jit(do_not_specialize=["address", "value"])
def _store_word(address: tl.uint64, value: tl.int64) -> None:
    tl.store(address.to(tl.pointer_type(tl.int64)), value)
