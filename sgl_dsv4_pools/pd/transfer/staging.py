"""The staging buffer: two slots, one on the wire while the other is packed."""

from collections.abc import Sequence

import torch

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.transfer.copier import Copier
from sgl_dsv4_pools.pd.transfer.turns import Turns


class Staging:
    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        self.buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self.slot_bytes = size_bytes // 2
        self.slots = (self.buffer.data_ptr(), self.buffer.data_ptr() + self.slot_bytes)
        self.turns = Turns()
        self.copier = Copier(device, max(r.length_bytes // r.item_bytes for r in regions))
