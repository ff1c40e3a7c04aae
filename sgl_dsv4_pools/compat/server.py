"""The launcher and the scheduler."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.compat.connectors import CommonKVSender
from sgl_dsv4_pools.compat.model import ModelConfig, TpModelWorker
from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.config.features import (
    EARLY_SEND,
    GATHER,
    HOST,
    LAYOUT_CHECK,
    PAIRING,
    POOLS,
    SHARD,
    WEIGHTS_CHECK,
    WINDOW_FIT,
)

# In place of a feature. None turns `/dsv4_pools/ready` off, and only the launcher imports it.
READY_ROUTE = "ready route"
_CACHE = "srt.mem_cache.unified_radix_cache.UnifiedRadixCache"

requires("srt.entrypoints.http_server", "app get_global_state", needed_by=(READY_ROUTE,))
requires(
    "srt.managers.tokenizer_manager.TokenizerManager",
    "get_internal_state",
    needed_by=(READY_ROUTE,),
)
requires("srt.mem_cache.allocation", "retire_window", needed_by=(WINDOW_FIT,))
requires(_CACHE, "supports_prefix_sharing", needed_by=(WINDOW_FIT,))
requires("srt.mem_cache.radix_cache", "RadixKey.from_req", needed_by=(EARLY_SEND,))
requires(
    "srt.managers.scheduler_components.prefill_admission", "AddReqResult.OTHER", needed_by=(SHARD,)
)


@describes("srt.entrypoints.http_server._GlobalState", needed_by=(READY_ROUTE,))
class HttpServerState(Protocol):
    tokenizer_manager: object


@describes("srt.server_args.", needed_by=())  # hooked with the flag off too
class ServerArgs(Protocol):
    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> None: ...
    @staticmethod
    def from_cli_args(args: Namespace) -> "ServerArgs": ...


@describes("srt.managers.scheduler.", needed_by=(POOLS,))
class Scheduler(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    model_config: ModelConfig
    tree_cache: object
    chunked_prefill_size: int | None
    forward_stream: object
    weight_updater: Any

    def constructor(self, server_args: ServerArgs, port_args: object) -> None: ...
    def init_model_config(self) -> None: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(PAIRING, LAYOUT_CHECK))
class SchedulerState(Protocol):
    def get_internal_state(self, recv_req: object) -> object: ...


@describes("srt.managers.io_struct.", needed_by=(PAIRING, LAYOUT_CHECK))
class GetInternalStateReqOutput(Protocol):
    internal_state: dict[str, Any]


@describes("srt.managers.io_struct.", needed_by=(PAIRING,))
class GenerateReqInput(Protocol):
    bootstrap_room: list[int] | int | None


@describes("srt.managers.io_struct.", needed_by=(PAIRING,))
class AbortReq(Protocol):
    rid: str
    abort_message: str | None


@describes("srt.mem_cache.kv_cache_configurator.", needed_by=(GATHER, HOST))
class KVCacheConfigurator(Protocol):
    def _profile_available_bytes(self, pre_model_load_memory: float) -> int: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(WINDOW_FIT,))
class SWAFitScheduler(Protocol):
    tree_cache: Any
    chunked_prefill_size: int | None
    max_req_input_len: int

    def wait_for_launched_forward(self) -> None: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(EARLY_SEND,))
class EarlySendScheduler(Protocol):
    tree_cache: Any
    device_module: Any
    inflight_steps: Any
    waiting_queue: Any
    chunked_req: object
    disagg_prefill_bootstrap_queue: Any

    def process_batch_result_disagg_prefill(self, batch: Any, result: Any) -> None: ...
    def checkpoint_disagg_prefill(self, req: "Req") -> None: ...
    def maybe_send_cached_prefix(self, req: "Req", allow_send: bool = True) -> None: ...
    def send_kv(self, req: "Req", end_idx: int | None = None) -> None: ...


@describes(_CACHE, needed_by=(EARLY_SEND,))
class EarlySendCache(Protocol):
    disable: bool
    tree_core: "EarlySendTreeCore"
    cache_controller: Any


@describes(
    "srt.mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface",
    needed_by=(EARLY_SEND,),
)
class EarlySendTreeCore(Protocol):
    is_eagle: bool

    def match_full_device_prefix(self, key: object) -> Sequence[Any]: ...


@describes("srt.managers.tokenizer_manager.", needed_by=(PAIRING,))
class TokenizerManager(Protocol):
    def constructor(self, server_args: ServerArgs, *rest: object) -> None: ...
    def generate_request(self, obj: object, request: object) -> object: ...
    def _dispatch_to_scheduler(self, obj: object) -> object: ...


@describes("srt.managers.req.", needed_by=(PAIRING, WINDOW_FIT, EARLY_SEND))
class Req(Protocol):
    disagg_kv_sender: CommonKVSender
    host_hit_length: int
    bootstrap_room: int
    disagg_prefill_dp_rank: int | None
    prefix_len: int
    origin_input_ids: Sequence[int]


@describes("srt.managers.scheduler_components.prefill_admission.", needed_by=(WINDOW_FIT,))
class PrefillAdder(Protocol):
    can_run_list: list[Req]
    chunked_req_waits: bool

    def add_chunked_req(self, req: Req, *rest: object) -> Req | None: ...


@describes("srt.managers.scheduler_components.weight_updater.", needed_by=(WEIGHTS_CHECK,))
class SchedulerWeightUpdaterManager(Protocol):
    """Updates from tensors or a process group happen in a session, which the last method ends."""

    tp_worker: TpModelWorker
    offload_tags: set[str]

    def update_weights_from_disk(self, recv_req: object) -> object: ...
    def update_weights_from_ipc(self, recv_req: object) -> object: ...
    def end_weight_update(self, recv_req: object) -> object: ...


def patch_release(release: str, device: str) -> None:
    if (release, device) == ("0.5.23", "cpu"):
        from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

        # It asks for pinned memory, which fails without a GPU.
        MooncakeKVSender.supports_host_tensor_indices = False
