"""The choice of a DP rank: the controller, the ranks' load, and how decode learns prefill's."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import AFFINITY, PREFILL_AFFINITY

_BOTH, _PREFILL = (AFFINITY, PREFILL_AFFINITY), (PREFILL_AFFINITY,)
_CONTROLLER, _LOAD = "srt.managers.data_parallel_controller", "srt.managers.load_snapshot."
FOLLOW_ROOM = "follow_bootstrap_room"

requires("srt.arg_groups.fields.parallel.Parallel", "load_balance_method", needed_by=_BOTH)
requires("srt.disaggregation.utils", "FAKE_BOOTSTRAP_HOST", needed_by=_BOTH)
requires("srt.runtime_context", "get_server_args", needed_by=_PREFILL)
requires("srt.arg_groups.fields.disagg.Disagg", "disaggregation_bootstrap_port", needed_by=_PREFILL)


@describes("srt.managers.io_struct.", needed_by=_BOTH)
class TokenizedGenerateReqInput(Protocol):
    input_ids: Sequence[int] | None
    cache_salt: str | None
    extra_key: str | None
    lora_id: str | None
    session_params: object
    routed_dp_rank: int | None
    disagg_prefill_dp_rank: int | None
    bootstrap_host: str | None
    bootstrap_room: int | None


@describes(_LOAD, needed_by=_PREFILL)
class DisaggregationMetrics(Protocol):
    prefill_inflight_queue_reqs: int


@describes(_LOAD, needed_by=_PREFILL)
class LoadSnapshot(Protocol):
    timestamp: float  # by `time.time`
    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_waiting_uncached_tokens: int
    num_total_tokens: int
    disaggregation: DisaggregationMetrics | None


@describes(f"{_LOAD}ShmLoadSnapshotReader", f"{_LOAD}ZmqShmLoadSnapshotReader", needed_by=_PREFILL)
class LoadSnapshotReader(Protocol):
    def read_all(self) -> list[LoadSnapshot]: ...


@describes(f"{_CONTROLLER}.", needed_by=_BOTH)
class DPBudget(Protocol):
    total_requests: list[int]
    total_tokens: list[int]


@describes(f"{_CONTROLLER}.", needed_by=_BOTH)
class DataParallelController(Protocol):
    dispatching: Callable[[TokenizedGenerateReqInput], None]
    workers: list[object]  # each rank's socket
    dp_budget: DPBudget
    load_snapshot_reader: LoadSnapshotReader

    def constructor(self, server_args: object, *rest: object) -> None: ...
    def _routable_workers(self) -> list[int]: ...


@describes(_CONTROLLER, needed_by=_BOTH)
class ControllerFunctions(Protocol):
    @staticmethod
    def sock_send(socket: object, obj: object, flags: int) -> object:
        """Every load balance method ends in this."""


@describes("srt.disaggregation.common.conn.CommonKVBootstrapServer", needed_by=_PREFILL)
class RoomBootstrapServer(Protocol):
    app: Any
    port: int
    dp_size: int | None
    follow_bootstrap_room: bool | None
    room_to_dp_rank: dict[int, dict[str, Any]]

    def run(self) -> None: ...
    def _handle_query_dp_ranks(self, request: object) -> object: ...
