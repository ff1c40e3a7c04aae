"""A prefill rank that holds some of the c4 pages, and sends those to every decode rank."""

from dataclasses import replace
from typing import Any

from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.protocol.description import Description


def as_shard_sender(manager: Any, shard: PageShard) -> type:
    """A prefill's manager class that sends one shard's pages to every decode rank.

    To decode, the shards are CP ranks.
    """
    given = manager.options
    description = Description({**given.description.fields, "cp_shards": shard.world > 1})

    class ShardManager(manager):
        kv_shard_rank, kv_shard_size = shard  # SGLang's sender filters
        options = replace(given, description=description)
        attn_tp_rank, attn_tp_size = _fixed(0), _fixed(1)
        attn_cp_rank, attn_cp_size = _fixed(shard.rank), _fixed(shard.world)

        def _should_skip_cp_replicated_state_transfer(self) -> bool:
            return shard.rank != 0

    return ShardManager


def _fixed(value: int) -> property:
    """It keeps this value, whatever SGLang's constructor assigns."""
    return property(lambda _: value, lambda *_: None)
