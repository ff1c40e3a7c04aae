"""Handing over where the ranks of prefill, of decode or of both each hold some c4 pages."""

from dataclasses import replace
from typing import Any

from sgl_dsv4_pools.geometry.split import PageShard
from sgl_dsv4_pools.pd.send.plan import PagePairs
from sgl_dsv4_pools.protocol.description import Description


def as_shard_sender(manager: Any, shard: PageShard) -> Any:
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
    """Whatever SGLang's constructor assigns."""
    return property(lambda _: value, lambda *_: None)


def split_pages(
    source: list[int], target: list[int], ours: PageShard, theirs: PageShard
) -> tuple[PagePairs, PagePairs]:
    """For the entries that are split, and for the others.

    SGLang's sender has kept this rank's pages in `source`, and divided their ids by the ranks.
    """
    source = [page * ours.world + ours.rank for page in source]
    wanted = [pair for pair in zip(source, target, strict=True) if theirs.owns(pair[1])]
    split = PagePairs([ours.local(a) for a, _ in wanted], [theirs.local(b) for _, b in wanted])
    return split, PagePairs(source, target)
