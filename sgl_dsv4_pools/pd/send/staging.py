"""The staging buffer, and packing pages into its slots."""

from collections.abc import Sequence

import numpy as np
import torch

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels.gather import RowGather, gather_rows_reference
from sgl_dsv4_pools.kernels.memory import page_rows
from sgl_dsv4_pools.pd.send.plan import Ints
from sgl_dsv4_pools.pd.send.slots import Slots

NUM_SLOTS = 2  # one on the wire, one being packed


class Staging:
    """Staging in host memory, packed by the calling thread."""

    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        self.buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self.slot_bytes = size_bytes // NUM_SLOTS
        self.slots = Slots(NUM_SLOTS)
        self._entries = [page_rows(region, device) for region in regions]

    def start_pack(self, slot: int, pages: Ints, rows: range) -> None:
        out = self.buffer[slot * self.slot_bytes : (slot + 1) * self.slot_bytes]
        gather_rows_reference(self._entries, torch.from_numpy(pages), rows, out)

    def finish_pack(self, slot: int) -> None:
        """Return once the slot holds its batch."""


class CudaStaging(Staging):
    """Staging on the GPU, packed on a stream of its own so that no forward pass is awaited."""

    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        super().__init__(regions, size_bytes, device)
        self._gather = RowGather(self._entries)
        # The kernel reads the ids from pinned memory, which saves a copy call a request.
        shape = (NUM_SLOTS, len(self._entries[0]))
        self._page_ids = torch.zeros(shape, dtype=torch.int64, pin_memory=True).numpy()
        self._page_ids_at = [ids.ctypes.data for ids in self._page_ids]
        # High priority: a pack is microseconds of work, and must not queue behind a prefill.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._packed = [torch.cuda.Event() for _ in range(NUM_SLOTS)]
        for slot in range(NUM_SLOTS):  # build the kernel and the events before any request
            self.start_pack(slot, np.zeros(1, np.int64), range(1))
            torch.cuda.synchronize(device)

    def start_pack(self, slot: int, pages: Ints, rows: range) -> None:
        self._page_ids[slot, : len(pages)] = pages
        out = self.buffer.data_ptr() + slot * self.slot_bytes
        self._gather(self._page_ids_at[slot], len(pages), rows, out, self.stream.cuda_stream)
        self._packed[slot].record(self.stream)

    def finish_pack(self, slot: int) -> None:
        self._packed[slot].synchronize()
