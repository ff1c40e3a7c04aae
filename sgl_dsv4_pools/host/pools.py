"""The two host pools: pages of compressed KV, and windows with their state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from sgl_dsv4_pools.compat.pools import BufInfos, SWATokenToKVPoolAllocator
from sgl_dsv4_pools.geometry.host import HostRank
from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels.host_copy import Mirror
from sgl_dsv4_pools.kernels.memory import page_rows
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

HostIds = npt.NDArray[np.int64]


class Buffer(NamedTuple):
    layer: int  # counted from the stage's first; the model waits for it there
    rows: torch.Tensor  # [device pages, bytes a page] uint8


class DeviceBuffers(NamedTuple):
    """What a host page and a host window each hold, in layer order."""

    pages: list[Buffer]
    windows: list[Buffer]

    @classmethod
    def of(cls, pool: TokenToKVPool, drafts: Sequence[TokenToKVPool] = ()) -> "DeviceBuffers":
        def buffers(
            owner: TokenToKVPool, entries: Sequence[Entry], infos: BufInfos
        ) -> list[Buffer]:
            regions = (Region(*fields) for fields in zip(*infos, strict=True))
            return [
                # Nothing in a draft waits for a layer, so its windows come with the first.
                Buffer((entry.layer - pool.layout.layers.start) * (owner is pool), rows)
                for entry, region in zip(entries, regions, strict=True)
                for rows in [page_rows(region, torch.device(pool.device))]
            ]

        pages = buffers(pool, pool.layout.kv_entries, pool.get_contiguous_buf_infos())
        windows = []
        for owner in (pool, *drafts):
            entries = [entry for entry in owner.layout.state_entries if entry.component == "window"]
            windows += buffers(owner, entries, owner.get_state_buf_infos())
        return cls(*(sorted(group, key=lambda buffer: buffer.layer) for group in (pages, windows)))

    def sizes(self, allocator: SWATokenToKVPoolAllocator) -> HostRank:
        page_bytes, window_bytes = (sum(b.rows.shape[1] for b in group) for group in self)
        return HostRank(
            page_bytes=page_bytes,
            window_bytes=window_bytes,
            device_pages=ceil_div(allocator.size_full, LOGICAL_PAGE_TOKENS),
            device_windows=ceil_div(allocator.size_swa, LOGICAL_PAGE_TOKENS),
        )


class HostPool(LogicalHostPool):
    """Host rows, handed out as SGLang's token indices.

    Slots join the free list when first needed. Listing them all, as SGLang does, would take
    2.4 GB on each rank of a shared copy of 1.28 TB.
    """

    def __init__(
        self, rows: torch.Tensor, buffers: Sequence[Buffer], release: Callable[[], None]
    ) -> None:
        super().__init__(len(rows) * LOGICAL_PAGE_TOKENS, LOGICAL_PAGE_TOKENS, "page_first")
        self.num_pages, self.page_bytes = rows.shape
        self.size_per_token = self.page_bytes / LOGICAL_PAGE_TOKENS
        self.layers = [buffer.layer for buffer in buffers]
        columns = rows.split([buffer.rows.shape[1] for buffer in buffers], 1) if buffers else ()
        self.mirrors = [Mirror(b.rows, host) for b, host in zip(buffers, columns, strict=True)]
        self.destroy = release

    def clear(self) -> None:
        self.free_slots = torch.empty(0, dtype=torch.int64)
        self.release_slots: list[torch.Tensor] = []
        self.num_release_slots = self._listed = 0

    def available_size(self) -> int:
        return super().available_size() + self.size - self._listed

    def alloc(self, need_size: int) -> torch.Tensor | None:
        short = need_size - super().available_size()
        if 0 < short <= self.size - self._listed:
            self.free(torch.arange(self._listed, self._listed + short))
            self._listed += short
        return super().alloc(need_size)


def page_ids(host_indices: torch.Tensor) -> HostIds:
    return host_indices.numpy()[::LOGICAL_PAGE_TOKENS] // LOGICAL_PAGE_TOKENS
