"""Tensors over memory that SGLang's connectors know only by address."""

import ctypes
from types import SimpleNamespace

import torch

from sgl_dsv4_pools.geometry.regions import Region


def page_rows(region: Region, device: torch.device) -> torch.Tensor:
    """A registered region as [pages, bytes a page]."""
    size = region.length_bytes // region.item_bytes * region.item_bytes
    if device.type == "cuda":
        array = {"shape": (size,), "typestr": "|u1", "data": (region.address, False), "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
    else:
        memory = (ctypes.c_uint8 * size).from_address(region.address)
        flat = torch.frombuffer(memory, dtype=torch.uint8)
    return flat.view(-1, region.item_bytes)
