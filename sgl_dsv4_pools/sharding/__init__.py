"""The c4 records and their indexer keys, sharded over ranks: a library for one's own program.

These names need torch and Triton. Those of `sharding.pools` need SGLang too. `sharding.server`
is the same idea inside SGLang's server, which gives out pages by other rules.
"""

from sgl_dsv4_pools.geometry.sharding_library import QueryReplication, Shards
from sgl_dsv4_pools.kernels.records import Plane
from sgl_dsv4_pools.kernels.scores import Queries
from sgl_dsv4_pools.sharding.attention import ShardedAttention
from sgl_dsv4_pools.sharding.exchange import Exchange
from sgl_dsv4_pools.sharding.group import PeerError, ShardGroup
from sgl_dsv4_pools.sharding.selection import select

__all__ = [
    "Exchange",
    "PeerError",
    "Plane",
    "Queries",
    "QueryReplication",
    "ShardGroup",
    "ShardedAttention",
    "Shards",
    "select",
]
