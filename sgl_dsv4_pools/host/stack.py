"""Our pools and copies, assembled into SGLang's HiCache controller."""

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as stock
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.runtime_context import get_memory

from sgl_dsv4_pools.compat.hicache import CacheInitParams, CacheOperation
from sgl_dsv4_pools.host.cache import HostCache
from sgl_dsv4_pools.host.engine import CudaEngine, Engine, LayerEvents
from sgl_dsv4_pools.host.fence import Fence
from sgl_dsv4_pools.host.pools import DeviceBuffers, HostPool
from sgl_dsv4_pools.host.ranks import HostCopy


class Controller(HybridCacheController):
    def use(self, engine: Engine) -> None:
        self.l2_transfer_engine = engine
        counter = self.layer_done_counter
        stream = engine.host_to_device_stream
        counter.events = [LayerEvents(counter.num_layers, stream) for _ in counter.events]

    def attach_storage_backend(self, *_: object, **__: object) -> None:
        raise ValueError(
            "dsv4-pools: a storage backend needs SGLang's own host pools, which are chosen at "
            "start-up. Start with --hicache-storage-backend, or with --dsv4-pools-disable host."
        )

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
) -> stock.StackBuildResult:
    allocator = params.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    num_layers = len(pool.layout.layers)
    engine, (pages, windows) = _engine(buffers, copy, num_layers, torch.device(pool.device))
    layers = {
        "layer_mapping": {layer: layer for layer in range(num_layers)},
        "transfer_layer_id_max": num_layers,
    }
    group = HostPoolGroup(
        [
            stock.build_pool_entry(
                name=PoolName.KV, host_pool=pages, device_pool=pool, is_anchor=True, **layers
            ),
            stock.build_pool_entry(
                name=PoolName.SWA,
                host_pool=windows,
                device_pool=pool.swa_kv_pool,
                host_evict_fn=lambda tokens: cache.evict_host(tokens, ComponentType.SWA),
                device_evict_fn=lambda tokens: stock._evict_swa_for_device_alloc(cache, tokens),
                **stock._swa_allocation_callbacks(allocator.swa_attn_allocator),
                **layers,
            ),
        ]
    )
    controller = Controller(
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
    )
    controller.use(engine)
    return stock.StackBuildResult(
        host_pool_group=group,
        cache_controller=controller,
        component_host_pools={ComponentType.FULL: pages, ComponentType.SWA: windows},
        pools_desc="dsv4-pools pages + windows",
    )


def _engine(
    buffers: DeviceBuffers, copy: HostCopy, num_layers: int, device: torch.device
) -> tuple[Engine, list[HostPool]]:
    def release() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()  # a copy may still be using the memory
        copy.memory.close()

    sizes, memory = copy.sizes, copy.memory.bytes
    pools, start = [], sizes.progress_bytes
    row_bytes = (sizes.page_bytes, sizes.window_bytes)
    for count, size, held in zip(copy.plan, row_bytes, buffers, strict=True):
        pools.append(
            HostPool(memory[start : start + count * size].view(count, size), held, release)
        )
        start += count * size
    progress = memory[: sizes.progress_bytes]
    fence = Fence(progress, copy.share, copy.plan) if sizes.sharers > 1 else None
    engine = CudaEngine if device.type == "cuda" else Engine
    return engine(pools, num_layers, fence, copy.share, sizes.sharers), pools
