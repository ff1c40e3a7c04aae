"""What a rank's manager is built with."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.utils import maybe_init_custom_mem_pool
from sglang.srt.runtime_context import get_device, get_parallel, get_spec

from sgl_dsv4_pools.compat.connectors import KVArgs
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.geometry.split import WHOLE, PageShard
from sgl_dsv4_pools.pd.trouble import Trouble, trouble_of
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.protocol.checks import items_held
from sgl_dsv4_pools.protocol.description import NO_SPECULATION, Description
from sgl_dsv4_pools.protocol.messages import Bounds
from sgl_dsv4_pools.protocol.weights import WeightDigests


@dataclass(frozen=True)
class Options:
    features: Collection[str]
    layout: Layout  # of this rank
    description: Description
    staging_bytes: int  # 0 turns the gather off
    metric_labels: Mapping[str, str]
    on_dead_thread: Callable[[], None]
    weights: Callable[[], WeightDigests] = dict  # as loaded now
    maps_fabric: bool = False
    shard: PageShard = WHOLE
    addressed_pages: int | None = None  # where the rank holds a shard of them

    @property
    def trouble(self) -> Trouble:
        return trouble_of(tuple(self.metric_labels.items()))


def describe(pool: TokenToKVPool, backend: str, sends_shards: bool = False) -> Description:
    algorithm = get_spec().speculative_algorithm
    all_cp_ranks_send = envs.SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER.get()
    return Description.of(
        pool.layout,
        backend=backend,
        speculation=algorithm.upper().replace("NEXTN", "EAGLE") if algorithm else NO_SPECULATION,
        page_size=pool.page_size,
        sliding_window=pool.sliding_window,
        window_by_request=pool.request_window is not None,
        cp_shards=get_parallel().attn_cp_size > 1 and all_cp_ranks_send,
        kv_shards=pool.shard.world,
        sends_shards=sends_shards,
    )


def bounds_of(args: KVArgs) -> Bounds:
    """How many items every buffer of each kind holds."""
    return Bounds(
        items_held(args.kv_data_lens, args.kv_item_lens) or None,
        tuple(map(items_held, args.state_data_lens, args.state_item_lens)),
        items_held(args.aux_data_lens, args.aux_item_lens),
    )


def regions_of(args: KVArgs) -> list[Region]:
    """The KV entries, then those of the state."""
    kv = (args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
    state = (args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
    columns = (chain(first, *rest) for first, rest in zip(kv, state, strict=True))
    return [region for region in map(Region, *columns) if region.length_bytes]


def device_of(args: KVArgs) -> torch.device:
    return (
        torch.device("cuda", args.gpu_id) if get_device().device == "cuda" else torch.device("cpu")
    )


def reachable_memory() -> AbstractContextManager[None]:
    """Mooncake's NVLink transport reaches only memory from its own allocator."""
    pool = _custom_pool() if get_device().device == "cuda" else None
    return torch.cuda.use_mem_pool(pool) if pool else nullcontext()


@cache  # it must outlive its tensors
def _custom_pool() -> Any:
    return maybe_init_custom_mem_pool("cuda")[1]
