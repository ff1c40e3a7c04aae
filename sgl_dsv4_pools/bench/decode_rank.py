"""One decode rank's real radix cache, with no model. Runs in a child process."""

from array import array
from collections.abc import Sequence
from typing import Any

from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache import common, registry
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.sampling.sampling_params import SamplingParams

from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.compat.decode import DecodeRadixCache
from sgl_dsv4_pools.geometry.pages import (
    LOGICAL_PAGE_TOKENS,
    ceil_div,
    pages_before_window,
)
from sgl_dsv4_pools.pd.decode.prefix_cache import keep_sent_pages
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.host_spec import HostSpec, Prompt

_PAGE = LOGICAL_PAGE_TOKENS


class DecodeRankBench:
    def __init__(self, spec: HostSpec) -> None:
        self._server_args = runtime.publish_settings(spec.device, [])
        apply_hook(DecodeRadixCache.checkpoint_into_tree, "AROUND", keep_sent_pages)
        tokens, self._spec = spec.device_pages * _PAGE, spec
        self._pool = runtime.build_pool(
            TokenToKVPool, spec.shape, tokens, spec.device, swa_pages=spec.device_swa_pages
        )

    def unsent_pages(self, prompts: Sequence[Prompt], is_eagle: bool = False) -> int:
        context = runtime.cache_context(
            self._server_args, self._pool, False, swa_gates_prefix_match=False, is_eagle=is_eagle
        )
        cache = registry.create_unified_radix_cache(context)
        pages = sum(
            _receive(cache, runtime.tokens_of(prompt, at)) for at, prompt in enumerate(prompts)
        )
        cache.sanity_check()
        return pages


def _receive(cache: Any, prompt: "array[int]") -> int:
    """The cache calls that decode makes for one request. Returns the pages that it had."""
    allocator, table = cache.token_to_kv_pool_allocator, cache.req_to_token_pool
    req = Req("bench", "", prompt, SamplingParams(max_new_tokens=1))
    tail, end = pages_before_window(len(prompt)) * _PAGE, ceil_div(len(prompt), _PAGE) * _PAGE
    if end > allocator.size_full:
        raise ValueError(f"a prompt of {len(prompt):,} tokens is larger than the pool")
    common.match_kv_cache(req, cache, prompt, max_prefix_len=tail)
    req.lock, had = cache.lock(req.last_node), req.prefix_len
    req.kv.protect_prefix(had)
    table.alloc([req])
    row = table.req_to_token[req.kv.req_pool_idx]
    row[:had] = cache.path_device_indices(req.last_node)
    cache.evict_for_alloc(KVDemand(full_tokens=end - had))
    row[had:end] = allocator.full_attn_allocator.alloc(end - had)
    allocator.set_full_to_swa_mapping(
        row[tail:end].long(), allocator.swa_attn_allocator.alloc(end - tail)
    )
    req.kv.set_row_len(len(prompt))
    (swa_pool,) = allocator.window_pool_names()
    req.kv.set_evicted_seqlen(swa_pool, tail)
    req.swa_branching_seqlen = None
    req.output_ids.append(0)
    req.finished_reason = FINISH_LENGTH(1)
    common.release_kv_cache(req, cache, checkpoint=True)
    return had // _PAGE
