"""The two host pools: pages of compressed KV, and SWA pages with their state."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from sgl_dsv4_pools.compat.pools import BufInfos, SWATokenToKVPoolAllocator
from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.geometry.host_budget import HostRank
from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.kernels.host_copy import Mirror, PeerBuffer
from sgl_dsv4_pools.pools.registration import as_regions
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

HostIds = npt.NDArray[np.int64]
_PAGE_SLOTS = torch.arange(LOGICAL_PAGE_TOKENS, device="cpu")


class Buffer(NamedTuple):
    layer: int  # counted from the stage's first; the model waits for it there
    rows: torch.Tensor  # [device pages, bytes kept of a page] uint8
    name: str  # its entry's
    is_draft: bool
    trimmed_bytes: int = 0  # of each device page, before those that are kept
    peers: tuple[PeerBuffer, ...] = ()


class DeviceBuffers(NamedTuple):
    """What a KV page and an SWA page each hold on the host, in layer order."""

    pages: list[Buffer]
    swa_pages: list[Buffer]

    @classmethod
    def of(
        cls, pool: TokenToKVPool, drafts: Sequence[TokenToKVPool] = (), trims: bool = False
    ) -> "DeviceBuffers":
        def buffers(
            owner: TokenToKVPool, entries: Sequence[Entry], infos: BufInfos
        ) -> list[Buffer]:
            is_draft, found = owner is not pool, []
            for entry, region in zip(entries, as_regions(*infos), strict=True):
                # Nothing in a draft waits for a layer, so its SWA pages come with the first.
                layer = 0 if is_draft else entry.layer - pool.layout.layers.start
                start = owner.layout.unread_bytes(entry) if trims and entry.component != "kv" else 0
                rows = page_rows(region, torch.device(pool.device))[:, start:]
                found.append(Buffer(layer, rows, entry.name, is_draft, start))
            return found

        pages = buffers(pool, pool.layout.kv_entries, pool.get_contiguous_buf_infos())
        swa_pages = []
        # Under encoder replay the model and its draft keep their windows by request.
        for owner in (pool, *drafts) if pool.request_window is None else ():
            entries = [entry for entry in owner.layout.state_entries if entry.component == "window"]
            swa_pages += buffers(owner, entries, owner.get_state_buf_infos())
        return cls(
            *(sorted(group, key=lambda buffer: buffer.layer) for group in (pages, swa_pages))
        )

    @property
    def device(self) -> torch.device:
        """A pipeline stage with no compressed layer has SWA pages alone."""
        return (self.pages or self.swa_pages)[0].rows.device

    def sizes(self, allocator: SWATokenToKVPoolAllocator) -> HostRank:
        page_bytes, swa_page_bytes = (sum(b.rows.shape[1] for b in group) for group in self)
        swa_tokens = allocator.size_swa if self.swa_pages else 0
        return HostRank(
            page_bytes=page_bytes,
            swa_page_bytes=swa_page_bytes,
            device_pages=ceil_div(allocator.size_full, LOGICAL_PAGE_TOKENS),
            device_swa_pages=ceil_div(swa_tokens, LOGICAL_PAGE_TOKENS),
            trimmed_bytes=sum(buffer.trimmed_bytes for buffer in self.swa_pages),
        )


class Blocks:
    """Rows of host memory, of one size. Pages and SWA pages may draw on the same ones.

    Each sharing rank owns one stretch of them, and they are handed out from all in turn.
    """

    def __init__(self, rows: torch.Tensor, first_number: int = 0, sharers: int = 1) -> None:
        self.rows, self.stretch = rows, max(ceil_div(len(rows), sharers), 1)
        self.first_number = first_number  # among all the blocks of a host copy
        self.on_free: Callable[[HostIds | slice], None] = lambda numbers: None
        self.clear()

    def clear(self) -> None:
        self.on_free(slice(self.first_number, self.first_number + len(self.rows)))
        self._free = self._stacked_in_turn(np.arange(len(self.rows)))
        self.num_free = self._num_stacked = len(self.rows)

    def take(self, count: int) -> HostIds:
        # Ranks must choose alike, and SGLang's tree frees in an order that differs by process.
        if len(returned := self._free[self._num_stacked : self.num_free]):
            returned[:] = self._stacked_in_turn(returned)
        self.num_free = self._num_stacked = self.num_free - count
        return self._free[self.num_free : self.num_free + count][::-1].copy()

    def take_these(self, ids: HostIds) -> None:
        free = self._free[: self.num_free]
        self.num_free = self._num_stacked = self.num_free - len(ids)
        self._free[: self.num_free] = free[~np.isin(free, ids)]

    def give_back(self, ids: HostIds) -> None:
        self.on_free(ids + self.first_number)
        self._free[self.num_free : self.num_free + len(ids)] = ids
        self.num_free += len(ids)

    def _stacked_in_turn(self, ids: HostIds) -> HostIds:
        return ids[np.lexsort((ids, ids % self.stretch))[::-1]]


class Piece(NamedTuple):
    """The part of a device buffer's page that lies in one block."""

    buffer: Buffer
    column: int
    mirror: Mirror


class HostPool(LogicalHostPool):
    """Pages or SWA pages of `width` blocks each, named by their first block's token indices.

    SGLang's own list of every free token would take 2.4 GB on each rank of a 1.28 TB copy.
    The width is 0 for the SWA pages of a cache that has none.
    """

    def __init__(
        self, blocks: Blocks, width: int, buffers: Sequence[Buffer], release: Callable[[], None]
    ) -> None:
        self.blocks, self.width = blocks, width
        size = len(blocks.rows) // width * LOGICAL_PAGE_TOKENS if width else 0
        super().__init__(size, LOGICAL_PAGE_TOKENS, "page_first")
        self.size_per_token = sum(b.rows.shape[1] for b in buffers) / LOGICAL_PAGE_TOKENS
        # Storage moves each kind of entry apart, so those lie together where a block holds all.
        in_memory = sorted(buffers, key=lambda buffer: buffer.name) if width == 1 else buffers
        self.pieces = sorted(_laid_out(in_memory, blocks.rows), key=lambda p: p.buffer.layer)
        self.mirrors = [piece.mirror for piece in self.pieces]
        self._by_first = np.zeros((len(blocks.rows) if width > 1 else 0, width), np.int32)
        self.destroy = release

    def clear(self) -> None:
        self.blocks.clear()
        self.num_held = 0

    def available_size(self) -> int:
        return self.blocks.num_free // self.width * LOGICAL_PAGE_TOKENS

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size > self.available_size():
            return None
        return self._hold(self.blocks.take(_whole_pages(need_size) * self.width))

    def adopt(self, groups: Sequence[HostIds]) -> Sequence[torch.Tensor]:
        """Allocate these very blocks. Returns the indices of each group."""
        if not groups:
            return []
        self.blocks.take_these(ids := np.concatenate(groups))
        return self._hold(ids).split([len(g) // self.width * LOGICAL_PAGE_TOKENS for g in groups])

    def _hold(self, ids: HostIds) -> torch.Tensor:
        taken = ids.reshape(-1, self.width)
        self.num_held += len(taken)
        if self.width > 1:
            self._by_first[taken[:, 0]] = taken
        slots = torch.empty(len(taken) * LOGICAL_PAGE_TOKENS, dtype=torch.int64, device="cpu")
        firsts, by_page = torch.from_numpy(taken[:, :1]), slots.view(-1, LOGICAL_PAGE_TOKENS)
        torch.add(_PAGE_SLOTS, firsts, alpha=LOGICAL_PAGE_TOKENS, out=by_page)
        return slots

    def free(self, indices: torch.Tensor) -> int:
        self.num_held -= _whole_pages(len(indices))
        self.blocks.give_back(self.blocks_of(indices.cpu()).ravel())
        return len(indices)

    def blocks_of(self, indices: torch.Tensor) -> HostIds:
        """[pages, width]"""
        first = indices.numpy()[::LOGICAL_PAGE_TOKENS] // LOGICAL_PAGE_TOKENS
        return first[:, None] if self.width == 1 else self._by_first[first].astype(np.int64)

    def block_numbers(self, indices: torch.Tensor) -> HostIds:
        """Among all the blocks of the host copy, page after page."""
        return self.blocks_of(indices).ravel() + self.blocks.first_number

    def rows_of(self, indices: torch.Tensor) -> list[npt.NDArray[np.uint8]]:
        rows = self.blocks.rows.numpy()
        return [rows[block] for block in self.blocks_of(indices).ravel().tolist()]


def _laid_out(buffers: Sequence[Buffer], rows: torch.Tensor) -> Iterator[Piece]:
    at = 0
    for buffer in buffers:
        done, size = 0, buffer.rows.shape[1]
        while done < size:
            block, column = divmod(at + done, rows.shape[1])
            count = min(size - done, rows.shape[1] - column)
            device, host = buffer.rows[:, done : done + count], rows[:, column : column + count]
            yield Piece(buffer, column, Mirror(device, host, buffer.peers, block))
            done += count
        at += size


def _whole_pages(tokens: int) -> int:
    if tokens % LOGICAL_PAGE_TOKENS:
        raise ValueError(f"the host tier holds whole pages, not {tokens} tokens")
    return tokens // LOGICAL_PAGE_TOKENS
