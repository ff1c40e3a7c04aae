"""The staging buffer, and packing pages into its slots."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels.gather import entry_table, gather_rows, gather_rows_reference
from sgl_dsv4_pools.transfer.plan import Ints
from sgl_dsv4_pools.transfer.slots import Slots

NUM_SLOTS = 2  # one on the wire, one being packed


class Staging:
    """Staging in host memory, packed by the calling thread."""

    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        self.buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self.slot_bytes = size_bytes // NUM_SLOTS
        self.slots = Slots(NUM_SLOTS)
        self._slot_views = self.buffer.split(self.slot_bytes)
        self._entries = [page_rows(region, device) for region in regions]

    def packing(self) -> AbstractContextManager[Any]:
        """The context for `upload` and `start_pack`."""
        return nullcontext()

    def upload(self, pages: Ints) -> torch.Tensor:
        return torch.from_numpy(pages).to(self.buffer.device, non_blocking=True)

    def start_pack(self, slot: int, pages: torch.Tensor, rows: range) -> None:
        gather_rows_reference(self._entries, pages, rows, self._slot_views[slot])

    def finish_pack(self, slot: int) -> None:
        """Return once the slot holds its window."""


class CudaStaging(Staging):
    """Staging on the GPU, packed on a stream of its own so that no forward pass is awaited."""

    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        super().__init__(regions, size_bytes, device)
        self._table = entry_table(self._entries)
        # High priority: a pack is microseconds of work, and must not queue behind a prefill.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._packed = [torch.cuda.Event() for _ in range(NUM_SLOTS)]
        with self.packing():  # build the kernel now, not during the first request
            self.start_pack(0, torch.zeros(1, dtype=torch.int64, device=device), range(1))
        self.finish_pack(0)

    def packing(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def start_pack(self, slot: int, pages: torch.Tensor, rows: range) -> None:
        gather_rows(self._table, pages, rows, self._slot_views[slot])
        self._packed[slot].record(self._stream)

    def finish_pack(self, slot: int) -> None:
        self._packed[slot].synchronize()


def page_rows(region: Region, device: torch.device) -> torch.Tensor:
    """A registered region as [pages, bytes a page]: SGLang gives connectors addresses only."""
    size = region.length_bytes // region.item_bytes * region.item_bytes
    if device.type == "cuda":
        array = {"shape": (size,), "typestr": "|u1", "data": (region.address, False), "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
    else:
        memory = (ctypes.c_uint8 * size).from_address(region.address)
        flat = torch.frombuffer(memory, dtype=torch.uint8)
    return flat.view(-1, region.item_bytes)
