"""Writes checkable bytes into the SWA buffers of a DSpark draft's stages, and checks them.

A draft changes how fast a server answers and never what, so no answer would show a fault in its
cache. Each of its rows is therefore made from the target's row of the same position, and the
target spoils its digest if the two no longer agree.
"""

import zlib
from typing import Any

import torch

from sgl_dsv4_pools.geometry.pages import WINDOW_TOKENS
from sgl_dsv4_pools.testing.weightless.records import pattern, store, swa_records

_NAME = "draft_window"
_KEY_BYTES = 8


class DraftWindows:
    """`key_layer` is the target's layer from which the draft's rows are made."""

    def __init__(self, target_pool: Any, key_layer: int, draft_pool: Any) -> None:
        self._pool, self._key_layer = draft_pool, key_layer
        self._keys = swa_records(target_pool, key_layer)
        stages = range(len(draft_pool.compression_ratios))
        self._stages = [swa_records(draft_pool, stage) for stage in stages]

    def write(
        self, tokens: torch.Tensor, positions: torch.Tensor, swa_slots: torch.Tensor, flip: str = ""
    ) -> None:
        """`flip` may name one stage too, as in "draft_window/2"."""
        keys = _first_words(pattern("window", self._key_layer, tokens, positions, self._keys))
        for stage, records in enumerate(self._stages):
            rows = pattern(_NAME, stage, keys, positions, records)
            if flip in (_NAME, f"{_NAME}/{stage}"):
                rows[-1:, -1] ^= 1
            store(records, swa_slots, rows)

    def damage(self, request: int, slots: torch.Tensor) -> int:
        """0 if all that a draft reads after these token slots is right, or else a digest."""
        positions = torch.arange(len(slots), device=slots.device)[-WINDOW_TOKENS:]
        swa_slots = self._pool.translate_loc_from_full_to_swa(slots[positions]).long()
        keys = _first_words(_rows(self._keys, swa_slots))
        # The draft reads nothing below this position, which only encoder replay may raise.
        damage = int(self._pool.swa_valid_from[request])
        for stage, records in enumerate(self._stages):
            rows = _rows(records, swa_slots)
            if not torch.equal(rows, pattern(_NAME, stage, keys, positions, records)):
                damage += 1 + zlib.crc32(rows.cpu().numpy())
        return damage


def _rows(records: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return records[slots // records.shape[1], slots % records.shape[1]]


def _first_words(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :_KEY_BYTES].flatten().clone().view(torch.int64)
