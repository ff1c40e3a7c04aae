"""The PD connectors, and the messages and tables that they keep."""

from collections.abc import Iterator, Sequence
from threading import Lock
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import HANDOFF, LAYOUT_CHECK, PAIRING, RETRACTION
from sgl_dsv4_pools.protocol.messages import Address

PageIds = npt.NDArray[np.int32 | np.int64]
StateIds = Sequence[PageIds]  # by state component
RankRow = dict[str, Any]  # what a prefill's bootstrap server says of one of its ranks
Key = object  # of a registered buffer
Handle = object  # of a posted write

_PD = (HANDOFF, PAIRING)  # one manager serves both
_COMMON, _NIXL = "srt.disaggregation.common.conn.", "srt.disaggregation.nixl.conn."
_MOONCAKE = "srt.disaggregation.mooncake.conn."
_TRANSPORT = "srt.disaggregation.transport.base"

requires(
    "srt.disaggregation.base.conn.KVPoll",
    "Bootstrapping WaitingForInput Success Failed",
    needed_by=(*_PD, LAYOUT_CHECK),
)
requires(
    "srt.disaggregation.base.conn.StateType",
    "SWA DSV4_REQUEST_STATE",
    needed_by=(*_PD, RETRACTION),
)
requires("srt.disaggregation.base.conn.StateType", "REQUEST_ROW", needed_by=(RETRACTION,))
requires(
    "srt.disaggregation.utils", "DisaggregationMode.PREFILL KVClassType.MANAGER", needed_by=_PD
)
requires("srt.utils.network", "NetworkAddress.to_tcp", needed_by=_PD)
requires(_TRANSPORT, "Status.DONE Status.FAILED Status.PENDING", needed_by=_PD)
requires("srt.mem_cache.utils", "maybe_init_custom_mem_pool", needed_by=(*_PD, LAYOUT_CHECK))
requires(
    "srt.distributed.device_communicators.mooncake_transfer_engine",
    "get_mooncake_transfer_engine MooncakeTransferEngine.batch_transfer_sync "
    "MooncakeTransferEngine.get_session_id",
    needed_by=_PD,
)
requires(
    "srt.distributed.device_communicators.kv_transfer_engine",
    "TransferIntent.FOREGROUND",
    needed_by=_PD,
)
requires("srt.disaggregation.common.bootstrap", "DeferredBootstrap.fail", needed_by=(PAIRING,))
requires(
    "srt.managers.scheduler_components.request_list", "IndexedReqList.items", needed_by=(PAIRING,)
)


@describes("srt.disaggregation.utils", needed_by=_PD)
class PDFunctions(Protocol):
    @staticmethod
    def get_kv_class(transfer_backend: object, class_type: object) -> type: ...


@describes("srt.disaggregation.base.conn.", needed_by=_PD)
class KVArgs(Protocol):
    gpu_id: int
    num_draft_entries: int
    kv_layer_ids: list[int]
    kv_data_ptrs: list[int]
    kv_data_lens: list[int]
    kv_item_lens: list[int]
    aux_data_lens: list[int]
    aux_item_lens: list[int]
    state_types: list[str]
    state_data_ptrs: list[list[int]]
    state_data_lens: list[list[int]]
    state_item_lens: list[list[int]]


@describes(_NIXL, _MOONCAKE, needed_by=_PD)
class KVArgsRegisterInfo(Protocol):
    """A decode rank's buffers."""

    endpoint: str
    dst_port: int
    dst_kv_ptrs: list[int]
    dst_kv_item_lens: list[int]
    dst_state_item_lens: list[list[int]]


@describes(f"{_NIXL}KVArgsRegisterInfo", needed_by=_PD)
class NixlRegisterInfo(KVArgsRegisterInfo, Protocol):
    dst_num_slots: int | None
    dst_state_data_lens: list[list[int]]
    dst_kv_mem_kinds: list[str]
    dst_homogeneous_mem_kind: str | None


@describes(f"{_MOONCAKE}KVArgsRegisterInfo", needed_by=_PD)
class MooncakeRegisterInfo(KVArgsRegisterInfo, Protocol):
    dst_tp_rank: int
    dst_attn_tp_size: int


@describes(_NIXL, _MOONCAKE, needed_by=_PD)
class TransferInfo(Protocol):
    """Where a decode rank wants one request."""

    room: int
    endpoint: str
    dst_port: int
    is_dummy: bool
    dst_kv_indices: PageIds
    dst_state_indices: StateIds
    dst_aux_index: int


@describes(f"{_MOONCAKE}TransferInfo", needed_by=_PD)
class MooncakeTransferInfo(TransferInfo, Protocol):
    mooncake_session_id: str
    dst_device_kv_indices: PageIds | None


@describes(_NIXL, _MOONCAKE, needed_by=_PD)
class BufferKeys(Protocol):
    kv: Sequence[Key]
    state: Sequence[Sequence[Key]]

    def pair(self, *pointers: object) -> Iterator[tuple[Key, int]]: ...


@describes(_NIXL, _MOONCAKE, needed_by=_PD)
class PeerBuffers(Protocol):
    remote: Any
    keys: BufferKeys


@describes(_COMMON, needed_by=_PD)
class PrefillServerInfo(Protocol):
    transfer_backend: str | None
    attn_cp_size: int
    dp_size: int
    pp_size: int
    target_tp_rank: int
    target_cp_ranks: list[int]
    target_pp_ranks: list[int]
    required_prefill_response_num: int


@describes(_COMMON, needed_by=_PD)
class DeferredAbortAckState(Protocol):
    prefill_ranks: set[int]


@describes("srt.disaggregation.common.messages.", needed_by=_PD)
class AbortNotification(Protocol):
    room: int
    generation: int | None
    decode_ip: str
    decode_port: int


@describes("srt.disaggregation.common.utils.", needed_by=_PD)
class TransferKVChunk(Protocol):
    room: int
    is_last_chunk: bool
    prefill_aux_index: int | None


@describes("srt.disaggregation.common.utils.FastQueue", needed_by=_PD)
class ChunkQueue(Protocol):
    def get(self) -> TransferKVChunk: ...
    def put(self, item: object) -> None: ...


@describes(f"{_TRANSPORT}.", needed_by=_PD)
class Copy(Protocol):
    src: Key
    dst: Key
    ranges: npt.NDArray[np.uint64]


@describes(f"{_TRANSPORT}.", needed_by=_PD)
class Result(Protocol):
    status: object
    reason: str


@describes(f"{_TRANSPORT}.", needed_by=_PD)
class Transport(Protocol):
    def write_all(self, remote: object, copies: Sequence[object]) -> list[Handle]: ...
    def status(self, handle: Handle) -> Result: ...
    def status_all(self, handles: Sequence[Handle]) -> Result: ...


@describes("srt.disaggregation.nixl.transport.", needed_by=_PD)
class NixlHandle(Protocol):
    xfer: object
    result: Result | None


@describes("srt.disaggregation.mooncake.transport.", needed_by=_PD)
class MooncakeHandle(Protocol):
    result: Result


@describes("srt.disaggregation.nixl.transport.", needed_by=_PD)
class NixlTransport(Protocol):
    _agent: Any
    _registrations: dict[Key, tuple[int, int, int]]

    def is_loaded(self, remote: object) -> bool: ...
    def write_prepared(self, **blocks: object) -> list[Handle]: ...
    def discard_prepared(self, *, remote: object, layout: str) -> None: ...
    def reload(self, remote: object) -> None: ...


@describes("srt.disaggregation.nixl.transport.", needed_by=_PD)
class NixlRemoteBuffers(Protocol):
    agent_name: str
    bases: dict[Key, int]
    devices: dict[Key, int]


@describes("srt.disaggregation.nixl.transport", needed_by=_PD)
class NixlTransportFunctions(Protocol):
    _mem_kind: object


@describes("srt.disaggregation.mooncake.transport.", needed_by=_PD)
class MooncakeTransport(Protocol):
    _registrations: dict[Key, tuple[int, int]]


@describes("srt.disaggregation.mooncake.transport.", needed_by=_PD)
class MooncakeRemoteBuffers(Protocol):
    session_id: str
    bases: dict[Key, int]


@describes(_COMMON, needed_by=_PD)
class CommonKVManager(Protocol):
    kv_args: KVArgs
    disaggregation_mode: object
    transfer_backend: str
    local_ip: str
    rank_port: int
    attn_tp_rank: int
    attn_tp_size: int
    kv_shard_rank: int
    kv_shard_size: int
    attn_cp_rank: int
    attn_cp_size: int
    pp_rank: int
    pp_size: int
    enable_all_cp_ranks_for_transfer: bool
    request_status: dict[int, int]
    failure_records: dict[int, str]
    # On prefill.
    bootstrap_timeout: float
    prefill_dp_rank: int
    transfer_infos: dict[int, dict[str, TransferInfo]]
    req_to_decode_prefix_len: dict[int, int]
    deferred_bootstrap: Any
    _staging_outstanding: dict[int, int]
    _socket_cache: dict[str, object]
    # On decode.
    prefill_info_table: dict[str, PrefillServerInfo]
    prefill_response_tracker: dict[int, set[int]]
    addr_to_rooms_tracker: dict[str, set[int]]
    connection_pool: dict[str, list[RankRow]]
    connection_lock: Lock
    _deferred_abort_ack_tracker: dict[int, DeferredAbortAckState]

    def __init__(self, args: KVArgs, disaggregation_mode: object, *rest: object) -> None: ...
    def _register_topology_row(self, url: str, payload: dict[str, object]) -> None: ...
    def _serve_control_messages(self, recv: object, parse: object, handle: object) -> None: ...
    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool: ...
    def _check_prefill_state_entries(self, info: PrefillServerInfo) -> None: ...
    def _resolve_rank_mapping(self, info: PrefillServerInfo) -> None: ...
    def _prefill_unique_rank(self) -> int: ...
    def _should_skip_cp_replicated_state_transfer(self) -> bool: ...
    def prepare_send_state_indices(self, state_indices: StateIds) -> StateIds | None: ...
    def get_mla_kv_ptrs_with_pp(
        self, src_kv_ptrs: Sequence[object], dst_kv_ptrs: list[Any], state_type: str | None = None
    ) -> tuple[object, list[Any], object]: ...
    def update_status(self, bootstrap_room: int, status: int) -> None: ...
    def record_failure(self, bootstrap_room: int, failure_reason: str) -> None: ...
    def _room_notify_targets(self, bootstrap_room: int) -> list[Address]: ...
    def _notify_bootstrap(self, room: int, notification: object) -> None: ...
    def send_kv_status_message(
        self, *, targets: list[Address], bootstrap_room: int, status: int, failure_reason: str
    ) -> None: ...
    def conclude_transfer(
        self, *, bootstrap_room: int, status: int, targets: object, failure_reason: str
    ) -> int | None: ...
    def conclude_failure(
        self, *, bootstrap_room: int, failure_reason: str, targets: list[Address] | None = None
    ) -> None: ...
    def apply_prefill_status(
        self, *, bootstrap_room: int, status: int, prefill_rank: int, failure_reason: str
    ) -> None: ...
    def _handle_node_failure(self, failed_bootstrap_addr: str) -> None: ...
    def _forget_sends(self, bootstrap_room: int) -> None: ...
    def poison_deferred_ack_room(self, room: int) -> None: ...
    def _maybe_ack_drained_abort(self, room: int) -> None: ...
    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool: ...
    def clear_deferred_abort_state(self, bootstrap_room: int) -> None: ...
    def _get_prefill_recompute_session(self) -> Any: ...
    def submit_prefill_recompute(self, kv_receiver: object, payload: object) -> None: ...


@describes(f"{_NIXL}NixlKVManager", f"{_MOONCAKE}MooncakeKVManager", needed_by=_PD)
class KVManager(CommonKVManager, Protocol):
    """What each backend defines for itself, alike."""

    transport: Transport
    transfer_queues: list[object]
    decode_kv_args_table: dict[str, Any]
    _stopped: bool
    _local_keys: BufferKeys
    _peers: dict[str, PeerBuffers]

    def init_engine(self) -> None: ...
    def _is_aux_writer(self, *, dst_tp_rank: int, dst_attn_tp_size: int) -> bool: ...
    def _register_staging_memory(self, ptr: int, size: int) -> None: ...
    def transfer_worker(self, queue: ChunkQueue, *rest: object) -> None: ...
    def add_transfer_request(
        self, bootstrap_room: int, kv_indices: PageIds, index_slice: slice, is_last_chunk: bool,
        aux_index: int | None = None, state_indices: StateIds | None = None,
        num_kv_tokens: int | None = None, *, wait_event: object = None,
        indices_event: object = None, trace_ctx: object = None,
    ) -> None: ...  # fmt: skip


@describes("srt.distributed.device_communicators.mooncake_transfer_engine.", needed_by=(PAIRING,))
class MooncakeTransferEngine(Protocol):
    engine: object

    def constructor(self, *args: object) -> None: ...


@describes(_NIXL[:-1], needed_by=_PD)
class NixlFunctions(Protocol):
    _NixlPostError: type


@describes(_NIXL, needed_by=_PD)
class NixlKVManager(KVManager, Protocol):
    src_mem_kind: str

    def _prepare_state_xfer(self, peer_info: NixlRegisterInfo) -> None: ...
    def _build_transfer_dst_indices(
        self, *, peer_info: NixlRegisterInfo, n_src: int, n_dst: int
    ) -> list[int]: ...
    def send_kvcache(
        self, peer_name: str, prefill_kv_indices: PageIds, dst_kv_indices: PageIds
    ) -> list[Handle]: ...
    def _send_kvcache_generic(
        self, peer_name: str, item_lens: list[int], prefill_data_indices: PageIds,
        dst_data_indices: PageIds, state_type: str | None, force_flat: bool, src_layer_ids: object,
        dst_layer_ids: object, dst_item_lens: list[int] | None, *, src_keys: Sequence[Key],
        dst_keys: Sequence[Key],
    ) -> list[Handle]: ...  # fmt: skip
    def maybe_send_extra(
        self, peer_name: str, prefill_state_indices: StateIds, dst_state_data_ptrs: object,
        dst_state_indices: StateIds, *rest: object, **more: object,
    ) -> Iterator[Handle]: ...  # fmt: skip
    def _transfer_copies(self, peer_name: str, copies: Sequence[object]) -> list[Handle]: ...
    def _reload_invalidated_peers(self, room_transfer_infos: dict[str, object]) -> None: ...
    def _await_handles(self, handles: list[Handle], *, failure_seen: bool) -> tuple[bool, bool]: ...


@describes(_MOONCAKE, needed_by=_PD)
class MooncakeKVManager(KVManager, Protocol):
    enable_custom_mem_pool: bool
    custom_mem_pool_type: str | None
    executors: list[Any]
    engine: object
    max_transfer_batch_indices: int

    def register_buffer_to_engine(self) -> None: ...
    def _validate_peer_state_layout(
        self, registration_info: KVArgsRegisterInfo
    ) -> tuple[bool, str | None]: ...
    def _send_kvcache_generic(
        self, mooncake_session_id: str, item_lens: list[int], prefill_data_indices: PageIds,
        dst_data_indices: PageIds, executor: object, state_type: str | None, force_flat: bool,
        src_layer_ids: object, dst_layer_ids: object, dst_device_data_indices: PageIds | None,
        dst_device_entries: object, dst_item_lens: list[int] | None, bootstrap_room: int | None,
        *, src_keys: Sequence[Key], dst_keys: Sequence[Key],
    ) -> int: ...  # fmt: skip
    def _generic_entry_pairs(
        self, *, num_src_entries: int, num_dst_entries: int, item_lens: list[int],
        dst_item_lens: None, state_type: str | None, force_flat: bool, src_layer_ids: object,
        dst_layer_ids: object,
    ) -> list[tuple[int, int, int]] | None: ...  # fmt: skip
    def maybe_send_extra(
        self, req: MooncakeTransferInfo, prefill_state_indices: StateIds, *rest: object
    ) -> int: ...
    def send_aux(self, req: MooncakeTransferInfo, *rest: object) -> int: ...
    def _transfer_copies(self, mooncake_session_id: str, copies: Sequence[object]) -> int: ...


@describes(_COMMON, needed_by=_PD)
class CommonKVReceiver(Protocol):
    kv_mgr: KVManager
    bootstrap_addr: str
    bootstrap_room: int
    bootstrap_infos: list[RankRow]
    prefill_info: PrefillServerInfo
    prefill_dp_rank: int
    conclude_state: int | None
    abort_notified: bool

    def init(self, prefill_dp_rank: int) -> None: ...
    def poll(self) -> int: ...
    def abort(self) -> None: ...
    def _get_bootstrap_info_from_server(
        self, prefill_dp_rank: int, prefill_cp_rank: int, target_tp_rank: int, target_pp_rank: int
    ) -> RankRow | None: ...
    def _register_kv_args(self) -> bool: ...
    def _send_bootstrap_message(
        self, *, bootstrap_info: RankRow, message: list[bytes], operation: str
    ) -> bool: ...
    def send_metadata(
        self, kv_indices: PageIds, aux_index: int, state_indices: StateIds, *rest: object
    ) -> None: ...
    def invalidate_cached_bootstrap_infos(self) -> None: ...
    def _send_abort_notification(self, *, force_arm: bool = False) -> None: ...


@describes(_COMMON, needed_by=(PAIRING, LAYOUT_CHECK))
class CommonKVBootstrapServer(Protocol):
    app: Any

    def _setup_routes(self) -> None: ...


@describes(_COMMON, needed_by=_PD)
class CommonKVSender(Protocol):
    kv_mgr: KVManager
    bootstrap_room: int
    bootstrap_server_url: str
    conclude_state: int | None
    _next_send_wait_event: Any

    def init(self, num_kv_indices: int, aux_index: int | None) -> None: ...


@describes("srt.disaggregation.prefill.", needed_by=(PAIRING,))
class PrefillBootstrapQueue(Protocol):
    kv_manager: KVManager

    def create_sender(self, req: object, num_kv_heads: int) -> None: ...


@describes("srt.disaggregation.decode", needed_by=(PAIRING,))
class DecodeNames(Protocol):
    CLIP_MAX_NEW_TOKEN: int

    @staticmethod
    def pre_alloc_fill_len(req: object) -> int: ...


@describes("srt.disaggregation.decode.", needed_by=(PAIRING,))
class DecodeRequest(Protocol):
    req: Any
    kv_receiver: CommonKVReceiver
    waiting_for_input: bool


@describes("srt.disaggregation.decode.", needed_by=(PAIRING,))
class DecodeTransferQueue(Protocol):
    queue: Any
    _deferred_releases: Any  # of a request and when it failed, and more
    deferred_kv_release_timeout: float

    def constructor(self, *args: object) -> None: ...


@describes("srt.disaggregation.utils.", needed_by=(PAIRING,))
class ReqToMetadataIdxAllocator(Protocol):
    size: int


@describes("srt.disaggregation.decode.", needed_by=(PAIRING,))
class DecodePreallocQueue(Protocol):
    queue: Any
    kv_manager: KVManager
    transfer_queue: DecodeTransferQueue
    req_to_token_pool: Any
    req_to_metadata_buffer_idx_allocator: ReqToMetadataIdxAllocator
    token_to_kv_pool_allocator: Any
    max_total_num_tokens: int
    _prefill_dp_rank_queries: dict[str, Any]

    def _create_receiver_and_enqueue(self, req: object, is_rebootstrap: bool) -> object: ...
    def _init_receiver(self, decode_req: DecodeRequest, prefill_dp_rank: int) -> None: ...
    def _ensure_prefill_info(self, addr_to_reqs: object) -> object: ...
    def prefetch_prefill_dp_rank_queries(self) -> None: ...
    def _update_handshake_waiters(self, *by_stage: object) -> None: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(PAIRING,))
class PDScheduler(Protocol):
    disagg_prefill_bootstrap_queue: PrefillBootstrapQueue | None
    disagg_decode_prealloc_queue: DecodePreallocQueue | None

    def abort_request(self, recv_req: object) -> None: ...
    def pause_generation(self, recv_req: object) -> None: ...
    def continue_generation(self, recv_req: object) -> None: ...


@describes(f"{_COMMON}PrefillServerInfo", needed_by=(LAYOUT_CHECK,))
class LayoutCheckServerInfo(Protocol):
    pp_size: int


@describes(f"{_COMMON}CommonKVManager", needed_by=(LAYOUT_CHECK,))
class LayoutCheckManager(Protocol):
    prefill_info_table: dict[str, LayoutCheckServerInfo]

    def _register_topology_row(self, url: str, payload: object) -> None: ...
    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool: ...
    def record_failure(self, bootstrap_room: int, failure_reason: str) -> None: ...
    def update_status(self, bootstrap_room: int, status: int) -> None: ...


@describes(f"{_COMMON}CommonKVReceiver", needed_by=(LAYOUT_CHECK,))
class LayoutCheckReceiver(Protocol):
    bootstrap_addr: str
    bootstrap_room: int
    bootstrap_infos: list[RankRow]
    prefill_info: LayoutCheckServerInfo
    conclude_state: int | None
    abort_notified: bool

    def init(self, prefill_dp_rank: int) -> None: ...
    def _get_bootstrap_info_from_server(self, prefill_dp_rank: int, *ranks: int) -> object: ...
    def _send_abort_notification(self, **by_release: object) -> None: ...
