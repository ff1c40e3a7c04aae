"""The radix cache and HiCache."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.compat.decode import TreeCore
from sgl_dsv4_pools.compat.model import ModelConfig, TpModelWorker
from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.config.features import EARLY_SEND, HOST, RETRACTION, STORAGE_CHECK
from sgl_dsv4_pools.config.releases import FULL_RELEASE

_HOST, _STORAGE, _HYBRID = (HOST,), (STORAGE_CHECK,), "srt.mem_cache.hybrid_cache"
_HOST_POOLS = "srt.mem_cache.memory_pool_host"
_MOONCAKE = "srt.mem_cache.storage.mooncake_store.mooncake_store"

requires("srt.mem_cache.hicache_storage", "PoolName.KV PoolName.SWA", needed_by=(*_HOST, *_STORAGE))
requires(
    "srt.mem_cache.hicache_storage",
    "SidecarPoolSpec PoolHitPolicy.ALL_PAGES PoolHitPolicy.TRAILING_PAGES",
    needed_by=_HOST,
)
requires("srt.mem_cache.unified_cache.components.ComponentType", "FULL SWA", needed_by=_HOST)
requires("srt.mem_cache.base_prefix_cache", "IncLockRefResult.to_dec_params", needed_by=_HOST)
requires("srt.speculative.base_spec_worker", "HiCacheDraftMode.SIDECAR", needed_by=_HOST)
requires("srt.mem_cache.pool_host.base", "host_memory_budget_scope", needed_by=_HOST)
requires("srt.mem_cache.host_memory", "available_host_memory_bytes", needed_by=(HOST, RETRACTION))
requires("srt.layers.cp.base", "is_cp_sharded_padded", needed_by=_HOST, since=FULL_RELEASE)
requires(
    "srt.mem_cache.unified_radix_cache.UnifiedRadixCache",
    "cache_unfinished_req insert_req",
    needed_by=_HOST,
    before="0.5.22",
)
# A storage backend asks a pool for its memory by this name, and passes over one that lacks it.
requires(
    _HOST_POOLS,
    "DeepSeekV4PagedHostPool.get_hybrid_pool_buffer",
    needed_by=_HOST,
    since=FULL_RELEASE,
)
requires(_MOONCAKE, "load_mooncake_store_config", needed_by=_HOST, since=FULL_RELEASE)


@describes("srt.mem_cache.cache_init_params.", needed_by=_HOST)
class CacheInitParams(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    page_size: int
    eviction_policy: str
    enable_session_radix_cache: bool
    mtp_draft_device_pools: Sequence[Any]
    tp_cache_group: object
    attn_cp_cache_group: object
    attn_tp_cache_group: object
    pp_cache_group: object


@describes("srt.speculative.base_spec_worker.", needed_by=_HOST)
class HiCacheDraftPlan(Protocol):
    mode: Enum
    device_pools: Sequence[Any]


@describes("srt.mem_cache.kv_cache_builder", needed_by=_HOST)
class DraftFunctions(Protocol):
    @staticmethod
    def maybe_register_hicache_draft(*, tree_cache: object, draft_plan: object) -> None: ...


@describes("srt.mem_cache.hicache_auto_size", needed_by=_HOST)
class SizingFunctions(Protocol):
    @staticmethod
    def auto_size_hicache(params: CacheInitParams, draft_plan: object, enabled: bool) -> object: ...


@describes("srt.mem_cache.registry", needed_by=_HOST)
class RegistryFunctions(Protocol):
    @staticmethod
    def create_unified_radix_cache(ctx: object, cache_class: type | None) -> object: ...


@describes(f"{_HYBRID}.hybrid_pool_assembler", needed_by=_HOST)
class AssemblerFunctions(Protocol):
    StackBuildResult: type
    build_pool_entry: Callable[..., object]

    @staticmethod
    def _deepseek_v4_num_host_pages(
        params: object, kvcache: object, page_size: int, swa_page_size: int, **by_release: object,
    ) -> tuple[int, int, int]: ...  # fmt: skip
    @staticmethod
    def register_stack_strategy(strategy: object) -> None: ...
    @staticmethod
    def _evict_swa_for_device_alloc(cache: object, required_size: int) -> None: ...
    @staticmethod
    def _swa_allocation_callbacks(*allocator: object) -> dict[str, object]: ...


@describes(f"{_HYBRID}.hybrid_pool_assembler._DeepSeekV4Strategy", needed_by=_HOST)
class StackStrategy(Protocol):
    def matches(self, kvcache: object, components: object) -> bool: ...
    def build(self, *, cache: object, **more: object) -> object: ...


@describes(f"{_HOST_POOLS}.", needed_by=_HOST)
class LogicalHostPool(Protocol):
    size_per_token: float
    page_size: int

    def alloc(self, need_size: int) -> Tensor | None: ...
    def free(self, indices: Tensor) -> int: ...
    def available_size(self) -> int: ...
    def clear(self) -> None: ...
    def destroy(self) -> None: ...
    def get_page_buffer_meta(self, indices: Tensor) -> tuple[list[int], list[int]]: ...
    def get_data_page(self, index: int, flat: bool = True) -> Tensor: ...
    def get_dummy_flat_data_page(self) -> Tensor: ...
    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None: ...


@describes("srt.mem_cache.pool_host.group.", needed_by=(*_HOST, *_STORAGE))
class PoolEntry(Protocol):
    name: str
    host_pool: LogicalHostPool


@describes("srt.mem_cache.pool_host.group.", needed_by=(*_HOST, *_STORAGE))
class HostPoolGroup(Protocol):
    entries: Sequence[PoolEntry]
    entry_map: Mapping[str, PoolEntry]


@describes("srt.mem_cache.device_pool_info.", needed_by=_HOST, since=FULL_RELEASE)
class DevicePoolInfo(Protocol):
    pool_name: str


@describes("srt.mem_cache.pool_host.common", needed_by=(HOST, RETRACTION))
class PinningFunctions(Protocol):
    _cuda_host_register: Callable[[Tensor, int], None]
    _cuda_host_unregister: Callable[[Tensor], None]


@describes("srt.mem_cache.l2_transfer.", needed_by=_HOST)
class L2Transfer(Protocol):
    host_pool: Any
    host_indices: Tensor
    device_indices: Tensor


@describes("srt.mem_cache.l2_transfer.", needed_by=_HOST)
class TransferCompletion(Protocol):
    finish_event: Any


@describes("srt.managers.cache_controller.", needed_by=_HOST)
class LayerLoadingEvent(Protocol):
    start_event: object
    load_events: list[object]

    def complete(self, layer_index: int) -> None: ...


@describes("srt.managers.cache_controller.", needed_by=_HOST)
class LayerDoneCounter(Protocol):
    num_layers: int
    events: list[LayerLoadingEvent]


@describes("srt.mem_cache.l2_transfer.", needed_by=(HOST, EARLY_SEND))
class L2TransferEngine(Protocol):
    host_to_device_stream: object
    device_to_host_stream: object

    def submit_device_to_host(self, transfers: object, *by_release: object) -> object: ...
    def submit_host_to_device(
        self, transfers: object, transfer_layer_id_max: int, start_event: object,
        on_layer_done: object,
    ) -> object: ...  # fmt: skip


@describes(f"{_HYBRID}.hybrid_cache_controller.", needed_by=_HOST)
class CacheOperation(Protocol):
    host_indices: Tensor
    device_indices: Tensor
    pool_transfers: object


@describes(f"{_HYBRID}.hybrid_cache_controller.", needed_by=_HOST)
class HybridCacheController(Protocol):
    l2_transfer_engine: L2TransferEngine
    layer_done_counter: LayerDoneCounter
    mem_pool_host: HostPoolGroup

    def attach_storage_backend(self, storage_backend: str, **options: object) -> None: ...
    def _move_op_indices(self, op: CacheOperation) -> tuple[Tensor, Tensor, object]: ...
    def _move_write_operation(self, op: CacheOperation) -> tuple[Tensor, Tensor, object]: ...
    def _transfer_num_bytes(self, op: CacheOperation) -> float: ...


@describes("srt.mem_cache.unified_radix_cache.", needed_by=_HOST)
class UnifiedRadixCache(Protocol):
    _enable_metrics_flag: bool
    disable: bool
    is_write_back: bool

    def init_hicache(self, server_args: object, params: CacheInitParams) -> None: ...
    def inc_host_lock_ref(self, node_id: int) -> Any: ...
    def dec_host_lock_ref(self, node_id: int, params: object) -> object: ...
    def _execute_kv_backup(
        self, node_id: int, device_value: Tensor, comp_xfers: object, sidecar_xfers: object,
        **by_release: object,
    ) -> Tensor | None: ...  # fmt: skip
    def evict_host(self, num_tokens: int, component_type: object) -> int: ...


@describes(
    "srt.mem_cache.unified_radix_cache.UnifiedRadixCache", needed_by=_HOST, since=FULL_RELEASE
)
class CheckpointingRadixCache(Protocol):
    """`sglang_0_5.watch_checkpoints` has another way to this."""

    def checkpoint_into_tree(self, req: object, up_to: int, **kwargs: object) -> None: ...


@describes("srt.managers.cache_controller.", needed_by=_HOST, since=FULL_RELEASE)
class PrefetchAck(Protocol):
    pool_hits: dict[str, int] | None


@describes(
    f"{_HYBRID}.hybrid_cache_controller.HybridCacheController", needed_by=_HOST, since=FULL_RELEASE
)
class PrefetchController(Protocol):
    """Only for storage, which our pools serve from this release."""

    prefetch_completion_sync_groups: object
    parse_storage_backend_extra_config: Callable[[str], Sequence[object]]

    def _reduce_prefetch_ack(self, ack: PrefetchAck) -> None: ...
    def _host_pool_schema(self, groups: object) -> list[str]: ...


@describes(f"{_HYBRID}.hybrid_cache_controller.HybridCacheController", needed_by=_STORAGE)
class StorageController(Protocol):
    storage_backend: Any
    storage_backend_type: str | None
    mem_pool_host: HostPoolGroup

    def attach_storage_backend(self, storage_backend: str, **options: object) -> None: ...


@describes("srt.mem_cache.unified_radix_cache.UnifiedRadixCache", needed_by=_STORAGE)
class StorageCache(Protocol):
    cache_controller: StorageController
    tree_core: TreeCore


@describes("srt.mem_cache.hicache_storage.", needed_by=_STORAGE)
class PoolTransfer(Protocol):
    keys: list[str] | None


@describes("srt.mem_cache.hicache_storage.", needed_by=_STORAGE)
class PoolTransferResult(Protocol):
    kv_hit_pages: int


@describes("srt.mem_cache.hicache_storage.", needed_by=_STORAGE)
class HiCacheStorage(Protocol):
    """The controller moves pages by calls whose names begin with `batch_`, and by no others."""

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: object, **more: object
    ) -> PoolTransferResult: ...
    def batch_set_v2(self, transfers: object, **more: object) -> object: ...
    def batch_set_v1(self, keys: list[str], host_indices: Tensor, **more: object) -> object: ...
    def batch_set(self, keys: list[str], values: object, **more: object) -> object: ...
    def clear(self) -> object: ...


@describes("srt.mem_cache.hicache_storage.", needed_by=_STORAGE)
class HiCacheStorageExtraInfo(Protocol):
    prefix_keys: list[str] | None
    extra_info: dict[str, Any] | None


@describes("srt.mem_cache.hicache_storage.", needed_by=_STORAGE)
class HiCacheFile(Protocol):
    file_path: str
    config_suffix: str


@describes(f"{_MOONCAKE}.", needed_by=(*_HOST, *_STORAGE), since=FULL_RELEASE)
class MooncakeStoreConfig(Protocol):
    local_buffer_size: int
    standalone_storage: bool


@describes(f"{_MOONCAKE}.", needed_by=_STORAGE)
class MooncakeStore(Protocol):
    store: Any
    config: MooncakeStoreConfig
    config_prefix: str | None
    mla_suffix: str
    _replicate_config_cls: Any


@describes("srt.managers.io_struct.", needed_by=_STORAGE)
class BeginWeightUpdateReqOutput(Protocol):
    success: bool


@describes(
    "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager",
    needed_by=_STORAGE,
)
class StorageUpdater(Protocol):
    """Updates from tensors, a process group or a plugin happen between the last two methods."""

    tp_worker: TpModelWorker
    offload_tags: set[str]

    def update_weights_from_disk(self, recv_req: object) -> object: ...
    def update_weights_from_ipc(self, recv_req: object) -> object: ...
    def flush_cache_after_weight_update(self, recv_req: object, *by_release: object) -> object: ...
    def begin_weight_update(self, recv_req: object) -> object: ...
    def end_weight_update(self, recv_req: object) -> object: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=_STORAGE)
class StorageScheduler(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    model_config: ModelConfig
    tree_cache: StorageCache
    weight_updater: StorageUpdater
    forward_ct: int

    def flush_cache(self, empty_cache: bool, **by_release: object) -> bool: ...
