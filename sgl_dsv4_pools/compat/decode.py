"""Decode's queues: its prefix cache and its retractions."""

from collections.abc import Iterable
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.compat.connectors import KVManager
from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.config.features import DECODE_CACHE, RETRACTION, STORAGE_CHECK

_QUEUE = "srt.disaggregation.decode.DecodePreallocQueue"

requires(
    "srt.managers.scheduler_components.pool_stats_observer",
    "SchedulerPoolStatsObserver.get_pool_stats PoolStats.get_max_pool_usage",
    needed_by=(RETRACTION,),
)


@describes("srt.mem_cache.kv_cache_builder", needed_by=(DECODE_CACHE,))
class CacheBuilderFunctions(Protocol):
    @staticmethod
    def validate_decode_radix_cache(
        *, model_config: object, token_to_kv_pool: object, **rest: object
    ) -> None: ...


@describes(_QUEUE, needed_by=(DECODE_CACHE,))
class DecodeCachePreallocQueue(Protocol):
    kv_manager: KVManager

    def _keep_insert_boundary(self) -> bool: ...


@describes("srt.disaggregation.decode.DecodeTransferQueue", needed_by=(DECODE_CACHE,))
class DecodeCacheTransferQueue(Protocol):
    def _commit_transfer_to_req(self, decode_req: object) -> None: ...


@describes(
    "srt.mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface",
    needed_by=(DECODE_CACHE, STORAGE_CHECK),
)
class TreeCore(Protocol):
    is_eagle: bool


@describes("srt.mem_cache.unified_radix_cache.UnifiedRadixCache", needed_by=(DECODE_CACHE,))
class DecodeRadixCache(Protocol):
    tree_core: TreeCore

    def checkpoint_into_tree(self, req: object, up_to: int, **kwargs: object) -> None: ...


@describes("srt.disaggregation.common.conn.CommonKVReceiver", needed_by=(DECODE_CACHE,))
class DecodeCacheReceiver(Protocol):
    def send_metadata(
        self, kv_indices: object, aux_index: int, state_indices: object, decode_prefix_len: int,
        *rest: object,
    ) -> None: ...  # fmt: skip


@describes("srt.mem_cache.common.", needed_by=(RETRACTION,))
class RetractionBackup(Protocol):
    cpu_tensors: object


@describes("srt.managers.io_struct.", needed_by=(RETRACTION,))
class PauseGenerationReqInput(Protocol):
    mode: str


@describes("srt.mem_cache.common", needed_by=(RETRACTION,))
class RetractionFunctions(Protocol):
    @staticmethod
    def backup_kv_cache(req: object, *rest: object) -> bool: ...
    @staticmethod
    def restore_kv_cache(req: object, *rest: object) -> None: ...
    @staticmethod
    def release_kv_cache(req: object, *rest: object) -> None: ...
    @staticmethod
    def discard_kv_cache_backup(req: object, tree_cache: object) -> None: ...
    @staticmethod
    def retraction_needs_rebootstrap(token_to_kv_pool_allocator: object) -> bool: ...


@describes(_QUEUE, needed_by=(RETRACTION,))
class RetractionQueue(Protocol):
    kv_manager: KVManager
    req_to_token_pool: Any
    retracted_queue: Iterable[object]

    def add(self, req: object, is_retracted: bool, is_rebootstrap: bool) -> None: ...
    def hold_rebootstrap(self, req: object) -> None: ...
    def state_transfer_payloads(
        self, req: object, *, total_prefix_len: int, seq_len: int, **rest: object
    ) -> list[Any]: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(RETRACTION,))
class RetractionScheduler(Protocol):
    disagg_decode_prealloc_queue: RetractionQueue
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    forward_stream: object
    pool_stats_observer: Any

    def _get_new_prebuilt_batch(self, running_batch: object) -> object: ...
    def pause_generation(self, recv_req: object) -> None: ...
