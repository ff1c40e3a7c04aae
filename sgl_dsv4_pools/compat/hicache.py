"""The radix cache and HiCache."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes
from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.config.features import HOST, STORAGE_CHECK
from sgl_dsv4_pools.config.releases import FULL_RELEASE

_HOST, _STORAGE, _HYBRID = (HOST,), (STORAGE_CHECK,), "srt.mem_cache.hybrid_cache"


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
    _DeepSeekV4Strategy: type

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


@describes("srt.mem_cache.pool_host.common", needed_by=_HOST)
class PinningFunctions(Protocol):
    _cuda_host_register: Callable[[Tensor, int], None]
    _cuda_host_unregister: Callable[[Tensor], None]


@describes("srt.mem_cache.l2_transfer.", needed_by=_HOST)
class L2Transfer(Protocol):
    host_pool: Any
    host_indices: Tensor
    device_indices: Tensor


@describes("srt.mem_cache.l2_transfer.", needed_by=_HOST)
class L2TransferEngine(Protocol):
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
    load_queue: list[CacheOperation]
    load_fence_stream: object

    def start_loading(self) -> int: ...
    def _move_op_indices(self, op: CacheOperation) -> tuple[Tensor, Tensor, object]: ...
    def _move_write_operation(self, op: CacheOperation) -> tuple[Tensor, Tensor, object]: ...
    def _transfer_num_bytes(self, op: CacheOperation) -> float: ...


@describes("srt.mem_cache.unified_radix_cache.", needed_by=_HOST)
class UnifiedRadixCache(Protocol):
    _enable_metrics_flag: bool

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


@describes(
    f"{_HYBRID}.hybrid_cache_controller.HybridCacheController", needed_by=_HOST, since=FULL_RELEASE
)
class PrefetchController(Protocol):
    """Only for storage, which our pools serve from this release."""

    prefetch_completion_sync_groups: object

    def _reduce_prefetch_ack(self, ack: object) -> None: ...
    def _host_pool_schema(self, groups: object) -> list[str]: ...


@describes(f"{_HYBRID}.hybrid_cache_controller.HybridCacheController", needed_by=_STORAGE)
class StorageController(Protocol):
    storage_backend: Any
    storage_backend_type: str | None
    mem_pool_host: Any

    def attach_storage_backend(self, storage_backend: str, **options: object) -> None: ...


@describes("srt.mem_cache.unified_radix_cache.UnifiedRadixCache", needed_by=_STORAGE)
class StorageCache(Protocol):
    cache_controller: StorageController
    tree_core: Any


@describes("srt.mem_cache.hicache_storage.", needed_by=_STORAGE)
class HiCacheStorage(Protocol):
    """The controller moves pages by calls whose names begin with `batch_`, and by no others."""

    def batch_exists_v2(self, keys: list[str], pool_transfers: object, **more: object) -> Any: ...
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


@describes("srt.mem_cache.storage.mooncake_store.mooncake_store.", needed_by=_STORAGE)
class MooncakeStore(Protocol):
    store: Any
    config: Any
    config_prefix: str | None
    mla_suffix: str
    _replicate_config_cls: Any


@describes(
    "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager",
    needed_by=_STORAGE,
)
class StorageUpdater(Protocol):
    """Updates from tensors, a process group or a plugin happen between the last two methods."""

    tp_worker: Any
    offload_tags: set[str]

    def update_weights_from_disk(self, recv_req: object) -> object: ...
    def update_weights_from_ipc(self, recv_req: object) -> object: ...
    def flush_cache_after_weight_update(self, recv_req: object, *by_release: object) -> object: ...
    def begin_weight_update(self, recv_req: object) -> object: ...
    def end_weight_update(self, recv_req: object) -> object: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=_STORAGE)
class StorageScheduler(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    model_config: Any
    tree_cache: StorageCache
    weight_updater: StorageUpdater
    forward_ct: int

    def flush_cache(self, empty_cache: bool, **by_release: object) -> bool: ...
