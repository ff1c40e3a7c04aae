import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools import ConfigError
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.geometry.sharding_library import QueryReplication, Shards

FLASH = PRESETS["flash"]


@given(st.integers(1, 8), st.sampled_from([1, 2, 16, 64]), st.integers(0, 1200))
def test_each_rank_sees_its_records_in_order(world, block, count):
    shards = Shards(world, block)
    for rank in range(world):
        held = [record for record in range(count) if shards.owner(record) == rank]
        assert shards.visible(rank, count) == shards.visible(rank, torch.tensor(count)) == len(held)
        assert [shards.local(record) for record in held] == list(range(len(held)))
        assert [shards.record(rank, local) for local in range(len(held))] == held


@pytest.mark.parametrize("sizes", [(0, 64), (65, 64), (2, 0), (2, 48), (2, 128), ("2", 64)])
def test_unusable_shards_are_refused(sizes):
    with pytest.raises(ConfigError):
        Shards(*sizes)


def test_query_replication_is_off_until_layers_are_listed():
    off, every = (QueryReplication(FLASH, Shards(8), 64, *more) for more in ((), ("all",)))
    assert (off.heads(2, 1), off.weight_bytes(1024), off.activation_bytes(9)) == (
        range(8, 16),
        0,
        0,
    )
    assert [len(every.heads(layer, 1)) for layer in (0, 2, 3, 43)] == [8, 64, 8, 8]
    assert every.weight_bytes(1024) == 21 * 56 * 512 * 1024


@pytest.mark.parametrize("layers", [True, None, "*", "2", [44], [-1], [True]])
def test_an_allowlist_is_explicit(layers):
    with pytest.raises(ConfigError, match='spell out "all"'):
        QueryReplication(FLASH, Shards(8), 64, layers)
