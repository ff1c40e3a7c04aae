"""Our pages and SWA pages, as the objects that SGLang keeps in a storage backend.

SGLang has a host pool for each kind of entry. An object is one page of one pool, layer after layer.
"""

from collections.abc import Sequence

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.runtime_context import get_memory

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.fence import Fence
from sgl_dsv4_pools.hicache.host_pools import Buffer, DeviceBuffers, HostIds, HostPool, Piece
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

_REGISTERED_BYTES = 64 << 30  # a network card limits the size of one region


class StoredPool(LogicalHostPool):
    """One of SGLang's pools, as a view of ours. It hands out no slots."""

    def __init__(self, pool: HostPool, name: PoolName, fence: Fence | None) -> None:
        super().__init__(0, LOGICAL_PAGE_TOKENS, "page_first")
        self.source, self._fence = pool, fence
        self.registers_memory = False  # one view does, for all that share its blocks
        pieces = [piece for piece in pool.pieces if pool_name(piece.buffer) == name]
        runs = _runs(sorted(pieces, key=lambda piece: piece.buffer.is_draft))
        self._blocks, self._columns, self._sizes = np.array(runs).T

    def get_hybrid_pool_buffer(self) -> Sequence[torch.Tensor]:
        rows = self.source.blocks.rows
        return rows.split(_REGISTERED_BYTES // rows.shape[1]) if self.registers_memory else ()

    def get_page_buffer_meta(self, indices: torch.Tensor) -> tuple[list[int], list[int]]:
        rows, blocks = self.source.blocks.rows, self._settled(indices)
        addresses = rows.data_ptr() + blocks * rows.stride(0) + self._columns
        return addresses.ravel().tolist(), self._sizes.tolist() * len(blocks)

    def get_dummy_flat_data_page(self) -> torch.Tensor:
        return torch.zeros(self._sizes.sum(), dtype=torch.uint8)

    def get_data_page(self, index: int, flat: bool = True) -> torch.Tensor:
        return torch.cat(self._parts(index))

    def set_from_flat_data_page(self, index: int, data_page: torch.Tensor) -> None:
        parts = data_page.view(torch.uint8).split(self._sizes.tolist())
        for ours, theirs in zip(self._parts(index), parts, strict=True):
            ours.copy_(theirs)

    def _parts(self, index: int) -> list[torch.Tensor]:
        runs = zip(self._settled(torch.tensor([index]))[0], self._columns, self._sizes, strict=True)
        return [self.source.blocks.rows[block, at : at + size] for block, at, size in runs]

    def _settled(self, indices: torch.Tensor) -> HostIds:
        """One rank stores a page that all have written, and SGLang waits only for its own copy."""
        blocks = self.source.blocks_of(indices)
        if self._fence:
            self._fence.settle(blocks.ravel() + self.source.blocks.first_number)
        return blocks[:, self._blocks]


def stored_pools(pools: Sequence[HostPool], fence: Fence | None) -> dict[PoolName, StoredPool]:
    views = {
        name: StoredPool(pool, name, fence)
        for pool in pools
        for name in dict.fromkeys(pool_name(piece.buffer) for piece in pool.pieces)
    }
    for view in {view.source.blocks: view for view in views.values()}.values():
        view.registers_memory = True
    return views


def stock_anchor() -> LogicalHostPool:
    """As stock SGLang's KV pool, after whose layout and token size `fast_file` names its folder."""
    return LogicalHostPool(0, LOGICAL_PAGE_TOKENS, get_memory().hicache_mem_layout)


def pool_name(buffer: Buffer) -> PoolName:
    return PoolName.SWA if buffer.name == "window" else PoolName(f"deepseek_v4_{buffer.name}")


def unserved_layout(
    pool: TokenToKVPool, buffers: DeviceBuffers, has_sidecar_draft: bool
) -> str | None:
    if not get_memory().hicache_storage_backend:
        return None
    if has_sidecar_draft:  # SGLang stores its pages as objects of their own
        return "storage of a draft with another cache format"
    theirs = {info.pool_name for info in pool.get_device_pool_infos()}
    ours = {pool_name(buffer) for group in buffers for buffer in group}
    return "storage of this cache layout" if theirs != ours or pool.extra_host_regions() else None


def _runs(pieces: Sequence[Piece]) -> list[list[int]]:
    """As block, column and size, with neighbours joined."""
    runs: list[list[int]] = []
    for _, column, mirror in pieces:
        if runs and (runs[-1][0], sum(runs[-1][1:])) == (mirror.block, column):
            runs[-1][2] += mirror.host.shape[1]
        else:
            runs.append([mirror.block, column, mirror.host.shape[1]])
    return runs
