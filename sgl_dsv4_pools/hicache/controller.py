"""Our pools and copies, assembled into SGLang's HiCache controller."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    SidecarPoolSpec,
)
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as stock
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.runtime_context import get_memory

from sgl_dsv4_pools.compat.hicache import CacheInitParams, CacheOperation, PrefetchAck
from sgl_dsv4_pools.config.features import STORAGE_BACKENDS
from sgl_dsv4_pools.hicache.fence import Fence
from sgl_dsv4_pools.hicache.host_pools import Blocks, DeviceBuffers, HostPool
from sgl_dsv4_pools.hicache.radix_cache import HostCache
from sgl_dsv4_pools.hicache.shared_region import HostCopy
from sgl_dsv4_pools.hicache.storage.objects import StoredPool, stock_anchor, stored_pools
from sgl_dsv4_pools.hicache.transfer_engine import CopyEngine, CudaCopyEngine, LayerEvents

_EVERY_PAGE = torch.iinfo(torch.int32).max


class HostController(HybridCacheController):
    # Of the transfers that SGLang would store with a node's KV pages.
    choose_stored: Callable[[Sequence[PoolTransfer]], list[PoolTransfer]] = list

    def use(self, engine: CopyEngine, stored: Mapping[PoolName, StoredPool]) -> None:
        self.l2_transfer_engine, self.stored = engine, stored
        counter = self.layer_done_counter
        stream = engine.host_to_device_stream
        counter.events = [LayerEvents(counter.num_layers, stream) for _ in counter.events]

    @property
    def takes_storage(self) -> bool:
        return bool(self.stored)

    def attach_storage_backend(self, storage_backend: str, **options: Any) -> None:
        if not self.takes_storage or storage_backend not in STORAGE_BACKENDS:
            raise ValueError(
                f"dsv4-pools: the host pools are chosen at start-up, and these do not serve "
                f"{storage_backend}. Start with --hicache-storage-backend {storage_backend}, or "
                "with --dsv4-pools-disable host."
            )
        options["host_pools"] = [
            replace(entry, host_pool=self.stored.get(entry.name, entry.host_pool))
            for entry in self.mem_pool_host.entries
        ]
        pages = self.mem_pool_host.entry_map[PoolName.KV].host_pool
        self.storage_host_pool = stock_anchor() if storage_backend == "fast_file" else pages
        super().attach_storage_backend(storage_backend, **options)

    def write_storage(
        self, *node: object, extra_pools: Sequence[PoolTransfer] | None = None, **more: object
    ) -> int:
        chosen = self.choose_stored(extra_pools or ())
        return super().write_storage(*node, extra_pools=chosen or None, **more)

    def _reduce_prefetch_ack(self, ack: PrefetchAck) -> None:
        """A stage with no c4 layer has no state to read, which SGLang counts as a failed read.

        That stage would then keep a prefix that the others drop, and the server would stop.
        """
        if ack.pool_hits is not None:
            names = self._host_pool_schema(self.prefetch_completion_sync_groups)
            held = self.mem_pool_host.entry_map
            ack.pool_hits |= {name: _EVERY_PAGE for name in names if name not in held}
        super()._reduce_prefetch_ack(ack)

    def _move_op_indices(self, op: CacheOperation) -> tuple[torch.Tensor, torch.Tensor, object]:
        """Our copies read the indices where they are."""
        return op.host_indices, op.device_indices, op.pool_transfers

    _move_write_operation = _move_op_indices

    def _transfer_num_bytes(self, op: CacheOperation) -> int:
        return int(super()._transfer_num_bytes(op))  # a page's bytes do not divide by its tokens


def build_stack(
    cache: HostCache,
    params: CacheInitParams,
    buffers: DeviceBuffers,
    copy: HostCopy,
    load_cache_event: object,
    storage: Mapping[str, Any],
) -> stock.StackBuildResult:
    """`storage` holds the arguments of `attach_storage_backend`, and is empty without one."""
    allocator = params.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    num_layers = len(pool.layout.layers)
    engine, (pages, swa_pages) = _engine(buffers, copy, num_layers, torch.device(pool.device))
    # SGLang sets these two as well, but from a table that start-up cannot check.
    cache.full_kv_pool_host, cache.swa_kv_pool_host = pages, swa_pages
    stored = stored_pools((pages, swa_pages), engine.fence) if storage else {}
    sidecars = {name: view for name, view in stored.items() if name != PoolName.SWA}
    layers = {
        "layer_mapping": {layer: layer for layer in range(num_layers)},
        "transfer_layer_id_max": num_layers,
    }
    entry = partial(stock.build_pool_entry, **layers)
    entries = [entry(name=PoolName.KV, host_pool=pages, device_pool=pool, is_anchor=True)]
    host_pools = {ComponentType.FULL: pages}
    if cache.keeps_swa_pages:
        host_pools[ComponentType.SWA] = swa_pages
        entries.append(
            entry(
                name=PoolName.SWA,
                host_pool=swa_pages,
                device_pool=pool.swa_kv_pool,
                host_evict_fn=lambda tokens: cache.evict_host(tokens, ComponentType.SWA),
                device_evict_fn=lambda tokens: stock._evict_swa_for_device_alloc(cache, tokens),
                **stock._swa_allocation_callbacks(allocator.swa_attn_allocator),
            )
        )
    entries += [entry(name=n, host_pool=view, device_pool=None) for n, view in sidecars.items()]
    group = HostPoolGroup(entries)
    controller = HostController(
        allocator,
        group,
        params.page_size,
        params.tp_cache_group,
        load_cache_event,
        attn_cp_group=params.attn_cp_cache_group,
        attn_tp_group=params.attn_tp_cache_group,
        pp_group=params.pp_cache_group,
        write_policy=get_memory().hicache_write_policy,
        io_backend="kernel",
        transfer_layer_id_max=num_layers,
        enable_storage_metrics=cache._enable_metrics_flag,
    )
    controller.use(engine, stored)
    if storage:
        controller.attach_storage_backend(**storage)
    return stock.StackBuildResult(
        host_pool_group=group,
        cache_controller=controller,
        component_host_pools=host_pools,
        sidecars=[
            SidecarPoolSpec(name, PoolName.KV, PoolHitPolicy.ALL_PAGES)
            if view.source is pages
            else SidecarPoolSpec(name, PoolName.SWA, PoolHitPolicy.TRAILING_PAGES)
            for name, view in sidecars.items()
        ],
        pools_desc="dsv4-pools pages + windows",
    )


def _engine(
    buffers: DeviceBuffers, copy: HostCopy, num_layers: int, device: torch.device
) -> tuple[CopyEngine, list[HostPool]]:
    def release() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()  # a copy may still be using the memory
        if copy.exchange:
            copy.exchange.close()
        copy.memory.close()

    plan, sizes, memory = copy.plan, copy.sizes, copy.memory.bytes
    areas = [
        Blocks(memory[start : start + count * size].view(count, size), first, sizes.sharers)
        for (start, count, size), first in zip(sizes.areas(plan), (0, plan.pages), strict=False)
    ]
    buffers = copy.exchange.buffers if copy.exchange else buffers
    swa_width = (plan.swa_page_blocks or 1) if buffers.swa_pages else 0
    pools = [
        HostPool(areas[0], 1, buffers.pages, release),
        HostPool(areas[-1], swa_width, buffers.swa_pages, release),
    ]
    progress = memory[: sizes.progress_bytes]
    fence = Fence(progress, copy.share, plan.blocks) if sizes.sharers > 1 else None
    engine = CudaCopyEngine if device.type == "cuda" else CopyEngine
    return engine(pools, num_layers, fence, copy.exchange), pools
