"""Where a request's cached bytes can be digested, and SGLang's own checksum."""

from collections.abc import Callable
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.config.features import CHECKSUM, VERIFY

# For a canary's round trip through the host tier.
requires("srt.mem_cache.kv.alloc.demand", "KVDemand", needed_by=(VERIFY,))
requires(
    "srt.mem_cache.allocator.swa.SWATokenToKVPoolAllocator",
    "window_pool_names",
    needed_by=(VERIFY,),
)
requires(
    "srt.mem_cache.allocator.paged.PagedTokenToKVPoolAllocator", "alloc free", needed_by=(VERIFY,)
)
requires(
    "srt.speculative.base_spec_worker.BaseSpecWorker",
    "primary_draft_kv_pool",
    needed_by=(VERIFY, CHECKSUM),
)
requires(
    "srt.mem_cache.dsv41_request_window.RequestWindow", "page_indices", needed_by=(VERIFY, CHECKSUM)
)


@describes("srt.mem_cache.unified_radix_cache.UnifiedRadixCache", needed_by=(VERIFY,))
class VerifyCache(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    req_to_token_pool: Any

    def evict_for_alloc(self, *demand: object) -> object: ...


@describes("srt.managers.scheduler.Scheduler", needed_by=(VERIFY, CHECKSUM))
class VerifyScheduler(Protocol):
    token_to_kv_pool_allocator: SWATokenToKVPoolAllocator
    req_to_token_pool: Any
    disagg_prefill_bootstrap_queue: Any
    draft_worker: Any

    def _send_kv(self, req: object, end_idx: int, *rest: object) -> None: ...
    def _verify_kv_checksums(self, batch: object) -> None: ...
    def get_internal_state(self, recv_req: object) -> object: ...


@describes("srt.disaggregation.checksum.", needed_by=(CHECKSUM,))
class KvChecksumComputer(Protocol):
    def compute(self, kv_page_indices_gpu: object, state_payloads: object) -> int: ...


@describes("srt.disaggregation.utils.", needed_by=(CHECKSUM,))
class MetadataBuffers(Protocol):
    kv_checksum: Any

    def set_kv_checksum(self, req: object, digest: int, signature: int) -> None: ...
    def get_kv_checksum(self, idx: int) -> tuple[int, int]: ...


@describes("srt.disaggregation.utils", needed_by=(CHECKSUM,))
class ChecksumFunctions(Protocol):
    @staticmethod
    def prepare_abort(req: object, error_message: str, status_code: object) -> None: ...


@describes("srt.arg_groups.pd_disaggregation_hook", needed_by=(CHECKSUM,))
class PDArgumentFunctions(Protocol):
    @staticmethod
    def handle_pd_disaggregation(server_args: object) -> None: ...


def allow_checksum(step: Callable[[object], None], server_args: object) -> None:
    """Around `handle_pd_disaggregation`, which asks for V4 only to refuse it the checksum."""
    from sglang.srt.configs import model_config

    is_deepseek_v4 = model_config.is_deepseek_v4
    model_config.is_deepseek_v4 = lambda _: False
    try:
        step(server_args)
    finally:
        model_config.is_deepseek_v4 = is_deepseek_v4
