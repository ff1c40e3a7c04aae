"""What a rank's manager is built with."""

import json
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
from sgl_dsv4_pools.compat.feature import Context, stop_server
from sgl_dsv4_pools.config.features import HANDOFF
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.geometry.sharding import WHOLE, PageShard
from sgl_dsv4_pools.pd.health import Health, health_of
from sgl_dsv4_pools.pools.registration import as_regions
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.protocol.checks import items_held
from sgl_dsv4_pools.protocol.description import NO_SPECULATION, STATE_KEY, Description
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
    def health(self) -> Health:
        return health_of(tuple(self.metric_labels.items()))


def options_of(context: Context) -> Options:
    """Once the scheduler has its pools."""
    pool, active = context.scheduler.token_to_kv_pool_allocator.get_kvcache(), context.active
    return Options(
        active,
        pool.layout,
        describe(pool, context.server.backend, sends_shards=HANDOFF in active),
        context.staging_bytes,
        context.metric_labels,
        stop_server,
        lambda: context.weights,
        context.settings.map_fabric,
        pool.shard,
        pool.addressed_pages,
    )


def add_description(context: Context, reply: Any, *_: object, **__: object) -> None:
    """After `get_internal_state`, for `/server_info`."""
    options = options_of(context)
    state = reply.internal_state[STATE_KEY] = json.loads(options.description.encode())
    state |= {"weights": context.weights, "features": context.active}
    state["not_ready"] = options.health.why_not_ready()
    state["peers"] = options.health.peers()._asdict()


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
    regions = chain(kv_regions_of(args), *state_regions_of(args))
    return [region for region in regions if region.length_bytes]


def kv_regions_of(args: KVArgs) -> list[Region]:
    return as_regions(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)


def state_regions_of(args: KVArgs) -> list[list[Region]]:
    """By component."""
    return list(map(as_regions, args.state_data_ptrs, args.state_data_lens, args.state_item_lens))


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
