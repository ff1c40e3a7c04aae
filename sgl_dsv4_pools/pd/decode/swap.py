"""Copying one request's pages and state to host memory and back, without waiting for the GPU."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

import torch

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.sharding import WHOLE, PageShard
from sgl_dsv4_pools.kernels.gather import ALIGNMENT_BYTES
from sgl_dsv4_pools.kernels.host_copy import (
    SKIPPED,
    HostPages,
    Mirror,
    PageBatch,
    PageCopy,
    copy_pages_reference,
)

# The copy kernel addresses host memory in blocks. Ours are this short, and a page takes many.
BLOCK_BYTES = 128


class Holding(Enum):
    """How the ranks of a TP group hold a buffer."""

    ALIKE = auto()  # so each saves a part of one copy
    SHARDED = auto()  # each has the pages that it owns
    APART = auto()  # each has other bytes in the same page, as of a draft's own heads


class Buffers(NamedTuple):
    """Device buffers that share their page ids: [pages, bytes a page] uint8 each."""

    rows: Sequence[torch.Tensor]
    holding: Holding
    ids_at: int  # which of a request's lists of ids is theirs

    @property
    def page_blocks(self) -> int:
        return ceil_div(sum(rows.shape[1] for rows in self.rows), BLOCK_BYTES)


class Swap:
    """`share` is this rank's place among the `sharers` that map `host`."""

    def __init__(
        self,
        groups: Sequence[Buffers],
        host: torch.Tensor,
        share: int = 0,
        sharers: int = 1,
        shard: PageShard = WHOLE,
    ) -> None:
        self._groups, self._share, self._sharers, self._shard = groups, share, sharers, shard
        self._mirrors = [list(_mirrors(group, host)) for group in groups]
        self._kernels = [PageCopy(each, ()) for each in self._mirrors if each[0].device.is_cuda]
        for kernel in self._kernels:  # build it now, not while requests wait
            kernel((range(0), range(0)), (PageBatch(), PageBatch()), False)

    def size_bytes(self, counts: Sequence[int]) -> int:
        """`counts` are the lengths of a request's lists of ids."""
        return BLOCK_BYTES * sum(self._blocks_of(group, counts) for group in self._groups)

    def copy(self, ids: Sequence[torch.Tensor], start_bytes: int, to_host: bool) -> None:
        """On the current stream."""
        counts = list(map(len, ids))
        sizes = (self._blocks_of(group, counts) for group in self._groups)
        starts = accumulate(sizes, initial=start_bytes // BLOCK_BYTES)
        for at, (group, start) in enumerate(zip(self._groups, starts, strict=False)):
            if not counts[group.ids_at]:
                continue
            pages = self._route(group, ids[group.ids_at], start, to_host)
            if not self._kernels:
                copy_pages_reference(self._mirrors[at], pages, to_host)
                continue
            batch = PageBatch(pages.slots.data_ptr(), pages.routes.data_ptr(), *pages.routes.shape)
            stream = torch.cuda.current_stream().cuda_stream
            self._kernels[at](
                (range(len(group.rows)), range(0)), (batch, PageBatch()), to_host, stream
            )

    def _blocks_of(self, group: Buffers, counts: Sequence[int]) -> int:
        copies = self._sharers if group.holding is Holding.APART else 1
        return copies * counts[group.ids_at] * group.page_blocks

    def _route(self, group: Buffers, ids: torch.Tensor, start: int, to_host: bool) -> HostPages:
        """All on the ids' device, as reading them would wait for it."""
        places = torch.arange(len(ids), device=ids.device)
        if group.holding is Holding.APART:
            start += self._share * len(ids) * group.page_blocks
        blocks = start + places * group.page_blocks
        if group.holding is Holding.SHARDED:
            blocks, ids = blocks.where(self._shard.owns(ids), SKIPPED), self._shard.local(ids)
        elif group.holding is Holding.ALIKE and to_host and self._sharers > 1:
            blocks = blocks.where(places % self._sharers == self._share, SKIPPED)
        slots = (ids * LOGICAL_PAGE_TOKENS)[:, None].expand(-1, LOGICAL_PAGE_TOKENS).contiguous()
        return HostPages(slots.view(-1), torch.stack((places, blocks), 1))


class RequestRows:
    """Buffers of a few bytes for each request, such as DSpark's mark of its first SWA row.

    They are too narrow for the copy kernel, so a request's rows wait on the device.
    """

    def __init__(self, groups: Sequence[Buffers]) -> None:
        self._buffers = [(rows, group.ids_at) for group in groups for rows in group.rows]

    def save(self, ids: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [rows.index_select(0, ids[at]) for rows, at in self._buffers]

    def restore(self, ids: Sequence[torch.Tensor], saved: Sequence[torch.Tensor]) -> None:
        for (rows, at), values in zip(self._buffers, saved, strict=True):
            rows.index_copy_(0, ids[at], values)


def _mirrors(group: Buffers, host: torch.Tensor) -> Iterator[Mirror]:
    """Their rows overlap, so that a page can start at any block."""
    num_starts, column = max(len(host) // BLOCK_BYTES - group.page_blocks + 1, 0), 0
    for rows in group.rows:
        if (size := rows.shape[1]) % ALIGNMENT_BYTES:  # the kernel's rule, kept on a CPU too
            raise ValueError(f"pages must be aligned to {ALIGNMENT_BYTES} B, got {size} B a page")
        yield Mirror(rows, host.as_strided((num_starts, rows.shape[1]), (BLOCK_BYTES, 1), column))
        column += rows.shape[1]
