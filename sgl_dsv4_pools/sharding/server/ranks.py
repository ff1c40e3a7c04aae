"""The ranks that shard a server's KV: its attention-TP group."""

import torch
import torch.distributed as dist
from sglang.srt.runtime_context import get_parallel, get_server_args

from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.sharding.group import MAX_TIMEOUT_S, ShardGroup

_WATCHDOG_SHARE = 0.9


def shard_group(timeout_s: float) -> ShardGroup:
    """Every rank calls it together."""
    parallel = get_parallel()
    return ShardGroup(Shards(parallel.attn_tp_size), parallel.attn_tp_group.cpu_group, timeout_s)


def barrier_timeout_s() -> float:
    """A little less than SGLang's watchdog has, which would not name the late rank."""
    return float(min(_WATCHDOG_SHARE * get_server_args().watchdog_timeout, MAX_TIMEOUT_S))


def least_of_ranks(count: int) -> int:
    least = torch.tensor(count)
    dist.all_reduce(least, dist.ReduceOp.MIN, get_parallel().attn_tp_group.cpu_group)
    return int(least)
