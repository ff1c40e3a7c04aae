"""A pool's buffers as one record a slot, and the bytes that the weightless model puts there."""

import zlib
from typing import Any

import torch


def as_records(buffer: torch.Tensor, slots_a_page: int) -> torch.Tensor:
    """[pages, slots, bytes]: each slot gets an equal share of its page, padding included."""
    return buffer.view(torch.uint8).view(len(buffer), slots_a_page, -1)


def swa_records(pool: Any, layer: int) -> torch.Tensor:
    return as_records(pool.get_swa_raw_buffer(layer), pool.swa_kv_pool.page_size)


def store(records: torch.Tensor, slots: torch.Tensor, data: torch.Tensor) -> None:
    records[slots // records.shape[1], slots % records.shape[1]] = data


def pattern(name: str, layer: int, values: Any, positions: Any, records: Any) -> torch.Tensor:
    """[len(values), bytes a record] of well-mixed bytes."""
    width = records.shape[2]
    seeds = values * 0x9E3779B1 + positions * 0x85EBCA77 + zlib.crc32(f"{name}/{layer}".encode())
    words = seeds[:, None] + torch.arange(width // 8 + 1, device=seeds.device) * 0x27D4EB2F165667C5
    words *= 0x2545F4914F6CDD1D
    words ^= words >> 29
    return words.view(torch.uint8)[:, :width]
