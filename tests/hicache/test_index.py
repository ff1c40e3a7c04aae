import os
from array import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from sgl_dsv4_pools.geometry.host_budget import Area
from sgl_dsv4_pools.hicache.node.hashes import page_hashes
from sgl_dsv4_pools.hicache.node.index import NOT_FOUND, Description, TierIndex, UnreadableIndex

BLOCKS = 24
DESCRIPTION = Description("name", "model", 0, [], [Area(0, BLOCKS, 64)], 1 << 21, 1, 4, True)
KEYS = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, (200, 2))


def new_index():
    with open(os.memfd_create("index"), "r+b") as file:
        return TierIndex.create(file.fileno(), DESCRIPTION)


@given(st.lists(st.lists(st.integers(0, BLOCKS - 1), unique=True), max_size=8))
def test_it_finds_just_what_is_published_and_sees_any_change(rounds):
    index, held, used = new_index(), {}, 0
    for serial, blocks in enumerate(rounds, 1):
        earlier = index.find_all(KEYS[list(held.values())])
        index.withdraw(blocks)
        index.publish(np.array(blocks, np.int64), KEYS[used : used + len(blocks)], serial)
        assert index.is_unchanged(earlier) == held.keys().isdisjoint(blocks)
        held |= {block: used + at for at, block in enumerate(blocks)}
        used += len(blocks)
        expected = np.full(len(KEYS), NOT_FOUND)
        expected[list(held.values())] = list(held)
        assert index.find(KEYS).tolist() == expected.tolist()


def test_a_block_that_gets_the_same_page_again_has_changed():
    index, block = new_index(), np.array([3])
    index.publish(block, KEYS[:1], 1)
    found = index.find_all(KEYS[:1])
    index.withdraw(block)
    index.publish(block, KEYS[:1], 2)
    assert not index.is_unchanged(found)


def test_the_stored_arrays_lie_where_version_1_has_them():
    index = new_index()
    arrays = (index.rows, index.parents, index.namespaces, index.tokens)
    offsets = [each.ctypes.data - index.rows.ctypes.data for each in arrays]
    assert offsets == [0, BLOCKS * 88, BLOCKS * 104, BLOCKS * 360]
    assert index._memory[:16] == b"dsv4tier\1\0\0\0\0\0\0\0"
    index.rows[0, 0] = -1
    assert index._memory[65536:65544] == b"\xff" * 8


def test_a_later_version_is_refused_by_its_number():
    with open(os.memfd_create("index"), "r+b") as file:
        TierIndex.create(file.fileno(), DESCRIPTION).head["version"] = 2
        with pytest.raises(UnreadableIndex, match="version 2, and ours is 1"):
            TierIndex(file.fileno())


@pytest.mark.parametrize("is_bigram", [False, True])
@pytest.mark.parametrize("namespace", [(None, None), ("adapter", "salt")])
def test_page_hashes_are_sglangs(is_bigram, namespace):
    tokens = array("q", range(70_000, 70_000 + 768 + is_bigram))
    key = RadixKey(tokens, namespace[0], is_bigram, cache_salt=namespace[1])
    hashes = get_storage_hash_str(key, None, 256)
    assert page_hashes(key, None) == hashes
    assert page_hashes(key[256:], hashes[0]) == hashes[1:]
