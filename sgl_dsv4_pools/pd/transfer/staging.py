"""The staging buffer, in slots: one is on the transport while the next is packed."""

from collections.abc import Sequence

import torch

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.transfer.copier import copier_for
from sgl_dsv4_pools.pd.transfer.turns import Turns


class Staging:
    num_slots = 2

    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        self.buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self.slot_bytes = size_bytes // self.num_slots
        self.turns = Turns()
        self.copier = copier_for(device, max(r.length_bytes // r.item_bytes for r in regions))

    def slot_of(self, pack_number: int) -> int:
        """Its address."""
        return self.buffer.data_ptr() + pack_number % self.num_slots * self.slot_bytes
