"""The launcher and the scheduler."""

from argparse import ArgumentParser, Namespace
from typing import Any, Protocol

from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.compat.seams import describes
from sgl_dsv4_pools.config.features import GATHER, PAIRING, POOLS


@describes("srt.server_args.", needed_by=())  # hooked with the flag off too
class ServerArgs(Protocol):
    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> None: ...
    @staticmethod
    def from_cli_args(args: Namespace) -> "ServerArgs": ...


@describes("srt.managers.scheduler.", needed_by=(POOLS,))
class Scheduler(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    model_config: Any
    tree_cache: object
    forward_stream: object

    def constructor(self, server_args: ServerArgs, port_args: object) -> None: ...
    def init_model_config(self) -> None: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(PAIRING,))
class SchedulerState(Protocol):
    def get_internal_state(self, recv_req: object) -> object: ...


@describes("srt.mem_cache.kv_cache_configurator.", needed_by=(GATHER,))
class KVCacheConfigurator(Protocol):
    def _profile_available_bytes(self, pre_model_load_memory: float) -> int: ...


def mend_release(release: str, device: str) -> None:
    if (release, device) == ("0.5.23", "cpu"):
        from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

        # It asks for pinned memory, which fails without a GPU.
        MooncakeKVSender.supports_host_tensor_indices = False
