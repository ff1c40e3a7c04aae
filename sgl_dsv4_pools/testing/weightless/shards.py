"""How the weightless model reads the pages that other ranks hold, under sharded KV."""

from functools import cache

import torch

from sgl_dsv4_pools.sharding.group import ShardGroup
from sgl_dsv4_pools.sharding.server.pool import PageShardPool
from sgl_dsv4_pools.sharding.server.ranks import barrier_timeout_s, shard_group


def fetch_pages(pool: PageShardPool, name: str, layer: int, ids: torch.Tensor) -> torch.Tensor:
    """On GPUs as a real server's prefill does, and on a CPU over gloo. Every rank calls it."""
    if ids.is_cuda:
        assert pool.peers_of is not None
        return pool.peers_of(pool).fetch_pages(name, layer, ids)
    by_rank = _group().all_gather(pool.own_pages(name, layer)[pool.shard.local(ids)])
    return by_rank[ids % pool.shard.world, torch.arange(len(ids))]


@cache
def _group() -> ShardGroup:
    return shard_group(barrier_timeout_s())
