import pytest
import torch
from support.connectors import DEVICE

from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.kernels.deduplicate import (
    UniqueRecords,
    deduplicate,
    deduplicate_reference,
    scratch_words,
)

MANY = 60_000 if DEVICE == "cuda" else 700


@pytest.mark.parametrize(
    ("shards", "entries", "low", "high", "num_slots"),
    [
        (Shards(1), 0, 0, 1, 64),
        (Shards(3, 4), 128, -1, 40, 192),
        (Shards(8), MANY, -1, MANY, 1 << 20),
        (Shards(8, 1), MANY, 1 << 33, 1 << 34, 1 << 34),
        (Shards(2), 300, -5, 300, 256),
    ],
)
def test_the_kernels_list_what_their_reference_does(shards, entries, low, high, num_slots):
    torch.manual_seed(0)
    slots, rank = torch.randint(low, high, (entries,), device=DEVICE), shards.world // 2
    ours, wanted = (
        UniqueRecords(*(slots.new_zeros(n) for n in (entries + 1, shards.world + 1, 1)))
        for _ in range(2)
    )
    scratch = slots.new_full((scratch_words(entries, shards.world),), 7)
    places = deduplicate(slots, shards, rank, num_slots, ours, scratch)
    reference = deduplicate_reference(slots, shards, rank, num_slots, wanted)
    assert torch.equal(ours.starts, wanted.starts)
    assert int(ours.strays) == int(wanted.strays) == (low < -1)
    assert torch.equal(ours.ids[places], wanted.ids[reference])
    assert torch.equal(ours.ids >> 40, wanted.ids >> 40)  # the owners' turns
