"""Hooking the host tier into a scheduler."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import register_stack_strategy
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_memory, get_parallel

from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host import HostRequest
from sgl_dsv4_pools.host.ranks import Ranks
from sgl_dsv4_pools.host.tier import HostTier
from sgl_dsv4_pools.plugin import seams


def hook_host_tier(
    settings: Settings, unshared_because: str | None, labels: Mapping[str, str]
) -> HostTier:
    tier = HostTier(_request(settings), _this_rank, unshared_because, labels)

    @contextmanager
    def sizing(*args: Any, **kwargs: Any) -> Iterator[None]:
        try:
            with tier.sizing(*args, **kwargs):
                yield
        except ConfigError as error:
            raise seams.StartupError(f"dsv4-pools: {error}") from None

    seams.apply_hook(seams.HOST_SIZING, HookType.AROUND, sizing)
    seams.apply_hook(seams.HOST_PAGES, HookType.AROUND, tier.num_host_pages)
    seams.apply_hook(seams.RADIX_CACHE, HookType.AROUND, tier.create_cache)
    register_stack_strategy(tier)
    return tier


def _request(settings: Settings) -> HostRequest:
    memory = get_memory()
    # SGLang clears the fraction exactly when it is given a size or a ratio.
    is_sized = memory.hicache_host_memory_fraction is None
    wants_less = memory.hicache_host_memory_mode == "buffer_only"  # its default ratio is lower
    return HostRequest(
        size_gb=memory.hicache_size,
        ratio=memory.hicache_ratio if is_sized or wants_less else None,
        memory_fraction=memory.hicache_host_memory_fraction or settings.host_memory_fraction,
        window_fraction=settings.host_window_fraction,
    )


def _this_rank() -> Ranks:
    parallel = get_parallel()
    world = parallel.world_group
    return Ranks(
        world=world.cpu_group if world.world_size > 1 else None,
        node=parallel.node_rank,
        twins=parallel.attn_tp_group.ranks[0],
        replicas=parallel.dp_size,
    )
