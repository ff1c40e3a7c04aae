"""Keeping a long prompt moving through a small SWA pool."""

from collections.abc import Callable, Iterator
from functools import partial

from sglang.srt.mem_cache.allocation import retire_window

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.compat.server import PrefillAdder, Req, SWAFitScheduler
from sgl_dsv4_pools.geometry.device_budget import longest_unchunked_prompt

_RETIRED_AT = "_dsv4_pools_retired_at"


class SWAFit(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield PrefillAdder.add_chunked_req, "AROUND", partial(add_chunk, self.context.scheduler)

    def start(self) -> None:
        allocator = self.context.scheduler.token_to_kv_pool_allocator
        if allocator.get_kvcache().request_window is None:
            chunk_what_cannot_fit(self.context.scheduler, allocator.size_swa)


def add_chunk(
    scheduler: SWAFitScheduler,
    stock: Callable[..., Req | None],
    adder: PrefillAdder,
    req: Req,
    *args: object,
    **kwargs: object,
) -> Req | None:
    """Around `add_chunked_req`.

    Without a prefix cache, SGLang frees the windows of earlier chunks only once it has admitted
    a later one. So a pool that those fill waits for itself, for good.
    """
    waits = adder.chunked_req_waits
    unfinished = stock(adder, req, *args, **kwargs)
    is_admitted = unfinished is None or any(added is req for added in adder.can_run_list)
    cache = scheduler.tree_cache
    if (
        is_admitted
        or cache.supports_prefix_sharing()
        or getattr(req, _RETIRED_AT, None) == req.prefix_len
    ):
        return unfinished
    setattr(req, _RETIRED_AT, req.prefix_len)
    scheduler.wait_for_launched_forward()  # it may be reading them
    retire_window(req, req.prefix_len, cache)
    adder.chunked_req_waits = waits
    return stock(adder, req, *args, **kwargs)


def chunk_what_cannot_fit(scheduler: SWAFitScheduler, window_tokens: int) -> None:
    """Unchunked, a prompt that the pool cannot hold would block the queue for good."""
    longest = longest_unchunked_prompt(window_tokens)
    if scheduler.chunked_prefill_size is None and longest < scheduler.max_req_input_len:
        scheduler.chunked_prefill_size = longest
