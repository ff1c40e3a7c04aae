"""List a selection's records once each, grouped by the rank that holds them.

The groups come in turns: this rank's own, then its next neighbour's, and so round.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.kernels.records import SLOT_BITS

_SLOT_BITS, _ENTRIES = tl.constexpr(SLOT_BITS), tl.constexpr(128)


class UniqueRecords(NamedTuple):
    """int64 each."""

    ids: torch.Tensor  # [capacity]: record ids, of an owner and its local slot
    starts: torch.Tensor  # [world + 1]: where each turn's ids start
    strays: torch.Tensor  # [1]: set by an entry that is neither -1 nor one of `num_slots`


def deduplicate_reference(
    slots: torch.Tensor, shards: Shards, rank: int, num_slots: int, out: UniqueRecords
) -> torch.Tensor:
    """`slots` is flat. Returns each entry's place in `out.ids`, or -1, as int32."""
    held = (slots >= 0) & (slots < num_slots)
    out.strays.bitwise_or_((~held & (slots != -1)).any())
    wanted = slots[held].long()
    turn = (shards.owner(wanted) - rank) % shards.world
    by_turn, places = ((turn << SLOT_BITS) + shards.local(wanted)).unique(return_inverse=True)
    turns = torch.arange(shards.world + 1, device=slots.device)
    torch.searchsorted(by_turn, turns << SLOT_BITS, out=out.starts)
    by_owner = (by_turn + (rank << SLOT_BITS)) % (shards.world << SLOT_BITS)
    out.ids[: len(by_owner)] = by_owner
    return torch.full_like(slots, -1, dtype=torch.int32).masked_scatter_(held, places.int())


def scratch_words(entries: int, world: int) -> int:
    return 2 * _cells(entries) + world


def deduplicate(
    slots: torch.Tensor,
    shards: Shards,
    rank: int,
    num_slots: int,
    out: UniqueRecords,
    scratch: torch.Tensor,
    box_ids: torch.Tensor | None = None,
    limit: int = 0,
) -> torch.Tensor:
    """The same with no sort and no wait for the device, in any order within a turn.

    `scratch` is `scratch_words` int64s. `box_ids` gets a second id for each record: its turn
    (plus `world` from the `limit`th of a turn on) and its place within that turn.
    """
    cells, world = _cells(len(slots)), shards.world
    scratch[: scratch_words(len(slots), world)].zero_()
    places = torch.empty_like(slots, dtype=torch.int32)
    common = (slots, len(slots), places, scratch, cells, rank, world, shards.block, num_slots)
    grid = (max(triton.cdiv(len(slots), _ENTRIES.value), 1),)
    _claim[grid](*common, out.strays)
    _place[grid](
        *common, out.ids, out.starts, box_ids, limit, TURNS=triton.next_power_of_2(world + 1)
    )
    return places


def _cells(entries: int) -> int:
    """Of a hash table that is at most half full."""
    return 2 * triton.next_power_of_2(entries + 1)


_SIZES = ["count", "cells", "rank", "world", "block", "num_slots"]


@triton.jit(do_not_specialize=_SIZES)
def _claim(slots, count, places, table, cells, rank, world, block, num_slots, strays):
    # The table's cells are followed by each cell's place in its turn, then each turn's count.
    at = tl.program_id(0) * _ENTRIES + tl.arange(0, _ENTRIES)
    slot = tl.load(slots + at, mask=at < count, other=-1).to(tl.int64)
    held = (slot >= 0) & (slot < num_slots)
    tl.store(strays + at * 0, 1, mask=~held & (slot != -1))
    key = tl.where(held, slot + 1, -1)  # a swap takes no mask, so the rest share one cell
    cell = (key * 0x5851F42D4C957F2D >> 32) & (cells - 1)
    found = tl.atomic_cas(table + cell, key * 0, key, sem="relaxed")
    searching = tl.sum(((found != 0) & (found != key)).to(tl.int32))
    while searching > 0:
        moves = (found != 0) & (found != key)
        cell = (cell + moves.to(tl.int64)) & (cells - 1)
        found = tl.where(moves, tl.atomic_cas(table + cell, key * 0, key, sem="relaxed"), found)
        searching = tl.sum(((found != 0) & (found != key)).to(tl.int32))
    is_first = found == 0
    turn = (tl.where(held, slot, 0) // block + world - rank) % world
    in_turn = tl.atomic_add(table + 2 * cells + turn, 1, mask=is_first & held, sem="relaxed")
    tl.store(table + cells + cell, in_turn, mask=is_first & held)
    tl.store(places + at, tl.where(held, cell, -1).to(tl.int32), mask=at < count)


@triton.jit(do_not_specialize=[*_SIZES, "limit"])
def _place(
    slots, count, places, table, cells, rank, world, block, num_slots,
    picks, starts, boxed, limit, TURNS: tl.constexpr,
):  # fmt: skip
    turns = tl.arange(0, TURNS)
    counts = tl.load(table + 2 * cells + turns, mask=turns < world, other=0)
    if tl.program_id(0) == 0:
        tl.store(starts + turns, tl.cumsum(counts, 0) - counts, mask=turns <= world)
    at = tl.program_id(0) * _ENTRIES + tl.arange(0, _ENTRIES)
    cell = tl.load(places + at, mask=at < count, other=-1)
    held = cell >= 0
    slot = tl.load(slots + at, mask=held, other=0).to(tl.int64)
    owner, local = slot // block % world, slot // (block * world) * block + slot % block
    turn, in_turn = (owner + world - rank) % world, tl.load(table + cells + cell, mask=held)
    place = tl.sum(tl.where(turns[None, :] < turn[:, None], counts[None, :], 0), 1) + in_turn
    tl.store(picks + place, (owner << _SLOT_BITS) + local, mask=held)
    if boxed is not None:
        box = tl.where(in_turn < limit, turn, turn + world)
        tl.store(boxed + place, (box << _SLOT_BITS) + in_turn, mask=held)
    tl.debug_barrier()  # several threads may hold one entry
    tl.store(places + at, place.to(tl.int32), mask=held)
