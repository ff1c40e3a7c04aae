import random
from dataclasses import replace

import pytest
from sglang.srt.disaggregation.base.conn import KVPoll
from support import SMALL, V41
from support.connectors import DEVICE, eventually, hand_over

from sgl_dsv4_pools import ConfigError
from sgl_dsv4_pools.sharding import Shards
from sgl_dsv4_pools.sharding.pools import ShardedPool, with_shards
from sgl_dsv4_pools.testing.rigs.process_object import on_all
from sgl_dsv4_pools.testing.rigs.runtime import build_pool, publish_settings


def pool(shards, rank=0, tokens=1 << 15, shape=SMALL, **more):
    publish_settings(DEVICE)
    return build_pool(ShardedPool, shape, tokens, DEVICE, shards=shards, shard_rank=rank, **more)


@pytest.mark.parametrize("kv_layout", ["v4", "v41", "v41_new"])
@pytest.mark.parametrize("world", [1, 2, 8])
def test_every_entry_registers_one_page_a_stripe(world, kv_layout):
    held = pool(Shards(world), world - 1, kv_layout=kv_layout)
    _, lengths, sizes = held.get_contiguous_buf_infos()
    assert {n / size for n, size in zip(lengths, sizes, strict=True)} == {128 // world + 1}
    assert len(held.c4_kv_pool.kv_buffer[0]) == 128 // world + 4
    assert len(held.get_index_k_with_scale_buffer(2)) == 128 // world + 4
    assert sum(plane.width for plane in held.planes[2]) == held.get_extra_key_bytes_per_token(2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pool(Shards(4), tokens=1280), "whole stripes of 1,024"),
        (lambda: pool(Shards(4), rank=4), "from 0 to 3"),
        (lambda: pool(Shards(2), shape=V41), "V4.1"),
        (lambda: with_shards(object, pool(Shards(2, 16))), "whole pages"),
        (lambda: with_shards(object, pool(Shards(2))), "pairing"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


@pytest.mark.connectors
@pytest.mark.parametrize("world", [2, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_shards_fill_a_replicated_decode(cluster, world):
    settings = {"flags": ("--tp-size", str(world)), "variables": {"TEST_SHARDS": str(world)}}
    prefills = [
        cluster.start("support.shard_ranks:ShardedPrefill", rank=rank, num_pages=161, **settings)
        for rank in range(world)
    ]
    decode = cluster.decode(plugin=True)
    on_all(prefills[1:], "scramble_state")

    def striped(num_pages, **more):
        stripes = random.Random(num_pages).sample(range(1, 160 // world + 1), 160 // world)
        pages = [stripe * world + place for stripe in stripes for place in range(world)]
        return replace(cluster.request(num_pages, 1, 1, **more), source=pages[:num_pages])

    for request in (striped(61, num_chunks=5, last_page_tokens=77), striped(1)):
        assert hand_over(prefills, [decode], request) == [True]

    on_all([*prefills, decode], "open", request := striped(9))
    on_all(prefills[:-1], "send", request)
    assert not eventually(lambda: decode.call("poll", request.room) != KVPoll.WaitingForInput, 1)
    prefills[-1].stop()
    assert eventually(lambda: decode.call("poll", request.room) == KVPoll.Failed)
