"""What reading other ranks' host tiers, and keeping one over a restart, use of SGLang."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import HOST_DIR, NEIGHBOURS

_NODE, _CACHES = (NEIGHBOURS, HOST_DIR), "srt.mem_cache"
_UNIFIED, _ADMISSION = f"{_CACHES}.unified_cache", "srt.managers.scheduler_components"

requires("srt.runtime_context", "get_lora get_model", needed_by=_NODE)
requires("srt.server_args.ServerArgs", "model_path lora_paths", needed_by=_NODE)
requires("srt.model_executor.forward_batch_info.ForwardMode", "is_extend", needed_by=_NODE)
requires("srt.lora.lora_registry.LoRARef", "lora_path", needed_by=_NODE)
requires(f"{_ADMISSION}.prefill_admission", "AddReqResult.CONTINUE", needed_by=_NODE)
requires(f"{_CACHES}.base_prefix_cache", "EvictParams MatchPrefixParams", needed_by=_NODE)
requires(f"{_CACHES}.common", "storage_prefetch_end", needed_by=_NODE)
requires(f"{_CACHES}.utils", "storage_namespace_seed", needed_by=_NODE)
requires(f"{_CACHES}.cpp_utils.native_hash", "get_native_hash.register", needed_by=_NODE)
requires(f"{_CACHES}.hicache_storage", "PoolTransfer PoolTransferResult", needed_by=_NODE)
requires(f"{_UNIFIED}.cache_action", "BackupKV", needed_by=_NODE)
requires(f"{_UNIFIED}.components", "CacheTransferPhase.PREFETCH", needed_by=_NODE)
requires(f"{_CACHES}.unified_radix_cache._OngoingWriteThrough", "publish_node_ids", needed_by=_NODE)
requires("srt.managers.io_struct", "ShutdownReq sock_send", needed_by=(HOST_DIR,))
requires(
    "srt.managers.tokenizer_manager",
    "collect_scheduler_processes wait_for_schedulers_to_exit",
    needed_by=(HOST_DIR,),
)


@describes(f"{_CACHES}.radix_cache.", needed_by=_NODE)
class RadixKey(Protocol):
    extra_key: str | None
    cache_salt: str | None
    is_bigram: bool
    media_identity: Any

    def __len__(self) -> int: ...
    def __getitem__(self, idx: slice) -> "RadixKey": ...
    def raw_token_ids(self) -> Sequence[int]: ...
    def page_aligned(self, page_size: int) -> "RadixKey": ...


@describes(f"{_CACHES}.radix_cache.MediaPrefixIdentity", needed_by=_NODE)
class MediaIdentity(Protocol):
    boundaries: tuple[object, ...]


@describes(f"{_CACHES}.base_prefix_cache.", needed_by=_NODE)
class MatchResult(Protocol):
    best_match_node: int
    last_visited_node_id: int | None
    full_kv_hit_length: int


@describes(f"{_CACHES}.base_prefix_cache.", needed_by=_NODE)
class InsertResult(Protocol):
    prefix_len: int
    last_device_node: int | None
    inserted_host_node: int | None
    host_insert_dropped: bool
    cache_actions: list[object]


@describes(f"{_UNIFIED}.unified_tree_core.", needed_by=_NODE)
class StorageBackupSpec(Protocol):
    host_value: Tensor
    token_ids: Sequence[int]
    hash_value: list[str] | None
    comp_xfers: Mapping[object, Sequence[Any]]


@describes(f"{_UNIFIED}.unified_tree_core_interface.", needed_by=_NODE)
class TreePathNodeInfo(Protocol):
    node_id: int
    path_end: int
    full_value_len: int | None


@describes(f"{_CACHES}.events.KVCacheEventRecorder", needed_by=_NODE)
class EventRecorder(Protocol):
    enabled: bool


@describes(f"{_UNIFIED}.unified_tree_core_interface.UnifiedTreeCoreInterface", needed_by=_NODE)
class NodeTreeCore(Protocol):
    """Both the Python tree and the Rust one have these. An id of no node raises `KeyError`."""

    is_eagle: bool
    enable_storage: bool
    kv_events: EventRecorder

    def is_backuped(self, node_id: int) -> bool: ...
    def needs_incremental_component_backup(self, node_id: int) -> bool: ...
    def get_parent_node_id(self, node_id: int) -> int: ...
    def get_last_hash_value(self, node_id: int) -> str | None: ...
    def prefetch_anchor_info(self, node_id: int) -> tuple[str | None, str | None]: ...
    def collect_path_info(
        self, end_node_ids: Sequence[int]
    ) -> Sequence[Sequence[TreePathNodeInfo]]: ...
    def get_component_device_value(self, node_id: int, component_type: object) -> Tensor | None: ...
    def component_has_host_value_only(self, node_id: int, component_type: object) -> bool: ...
    def build_storage_backup_spec(
        self, node_id: int, pass_prefix_keys: bool
    ) -> StorageBackupSpec | None: ...
    def insert_host(
        self, node_id: int, key: RadixKey, host_value: Tensor, hash_value: list[str], **more: object
    ) -> InsertResult: ...
    def commit_hicache_transfers(
        self, node_id: int, phase: object, comp_xfers: object, *, cache_actions: list[object],
        insert_result: object, pool_storage_result: object,
    ) -> None: ...  # fmt: skip


@describes(f"{_CACHES}.unified_radix_cache.UnifiedRadixCache", needed_by=_NODE)
class NodeRadixCache(Protocol):
    enable_storage: bool
    ongoing_write_through: Mapping[int, Any]

    def check_hicache_events(self) -> None: ...
    def insert(self, params: object) -> InsertResult: ...
    def match_prefix(self, params: object) -> MatchResult: ...
    def evict(self, params: object) -> object: ...
    def full_evictable_size(self) -> int: ...
    def root_node_handle(self, extra_key: str | None) -> int: ...
    def flush_pending_backups(self) -> None: ...
    def writing_check(self, write_back: bool, **more: object) -> None: ...
    def take_events(self) -> list[object]: ...
    def reset(self) -> None: ...
    def release_host_resources(self) -> None: ...
    def _apply_cache_actions(self, actions: list[object]) -> None: ...
    def _queue_write_through_backup(self, action: object) -> None: ...
    def _finish_write_through_ack(self, ack_id: int) -> None: ...
    def _commit_load_back(
        self, node_id: int, device_indices: Tensor, kv_xfer: object, comp_xfers: object
    ) -> None: ...


@describes("srt.managers.req.Req", needed_by=_NODE)
class NodeReq(Protocol):
    origin_input_ids: Sequence[int]
    full_untruncated_fill_ids: Sequence[int]
    multimodal_inputs: object
    input_embeds: object
    positional_embed_overrides: object
    session: object
    is_retracted: bool
    prefix_len: int
    host_hit_length: int
    storage_prefetch_retry_attempts: int

    def refresh_fill_ids(self) -> None: ...
    def _compute_max_prefix_len(self, input_len: int) -> int: ...


@describes("srt.managers.schedule_batch.ScheduleBatch", needed_by=_NODE)
class NodeBatch(Protocol):
    is_extend_in_batch: bool
    forward_mode: Any


@describes("srt.managers.scheduler.Scheduler", needed_by=_NODE)
class NodeScheduler(Protocol):
    waiting_queue: Sequence[NodeReq]
    chunked_req: object
    idle_sleeper: object
    chunked_prefill_size: int | None

    def _prefetch_kvcache(self, req: NodeReq, storage_hit_end: int | None) -> object: ...
    def run_batch(self, batch: NodeBatch, *args: object) -> object: ...


@describes(f"{_ADMISSION}.prefill_admission.PrefillAdder", needed_by=_NODE)
class NodeAdder(Protocol):
    def add_one_req(self, req: NodeReq, *args: object) -> object: ...


@describes("srt.entrypoints.engine.", needed_by=(HOST_DIR,))
class Engine(Protocol):
    def shutdown(self) -> None: ...


@describes("srt.managers.tokenizer_manager.TokenizerManager", needed_by=(HOST_DIR,))
class StoppingTokenizer(Protocol):
    _subprocess_watchdog: Any
    gracefully_exit: bool
    send_to_scheduler: Any
