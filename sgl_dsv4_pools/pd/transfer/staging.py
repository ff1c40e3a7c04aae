"""The staging buffer, with the copier that packs it and the order of its users."""

from collections.abc import Sequence

import torch

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.transfer.copier import copier_for
from sgl_dsv4_pools.pd.transfer.turns import Turns


class Staging:
    def __init__(self, regions: Sequence[Region], size_bytes: int, device: torch.device) -> None:
        self.buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self.address, self.size_bytes = self.buffer.data_ptr(), size_bytes
        self.turns = Turns()
        self.copier = copier_for(device, max(r.length_bytes // r.item_bytes for r in regions))
