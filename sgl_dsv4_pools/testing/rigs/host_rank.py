"""One rank's real radix cache and host tier, with no model. Runs in a child process."""

import mmap
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache import common, registry
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.cpp_utils.native_hash import get_native_hash
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_auto_size import auto_size_hicache
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv_cache_builder import maybe_register_hicache_draft
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.base_spec_worker import HiCacheDraftMode, HiCacheDraftPlan

from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.compat.hicache import AssemblerFunctions
from sgl_dsv4_pools.compat.sglang_0_5 import unlimited_host_memory
from sgl_dsv4_pools.device.ranks import Ranks
from sgl_dsv4_pools.geometry.host_budget import HostPlan, HostRequest
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.files import TierFiles
from sgl_dsv4_pools.hicache.node.folder import TierFolder
from sgl_dsv4_pools.hicache.node.hashes import chained_hashes
from sgl_dsv4_pools.hicache.node.tier import NodeTier
from sgl_dsv4_pools.hicache.radix_cache import HostCache
from sgl_dsv4_pools.hicache.setup import HostTier
from sgl_dsv4_pools.hicache.storage.sparse_swa import store_sparsely
from sgl_dsv4_pools.hicache.storage.swa_policy import SkipBudget
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.host_spec import HostSpec, NodePlace, Prompt, Served

_KEPT_BYTES = 64  # of each page, in a tier that only replays
_POLL_S = 0.002  # a loop that never slept would keep the GIL from the storage threads


class HostRankBench:
    def __init__(self, spec: HostSpec) -> None:
        self.spec, self._served = spec, 0
        self.cache: Any = None
        self.tier: Any = None
        self.node: NodeTier | None = None
        self.author = "weights"
        self.untrimmed_because: str | None = None
        self.no_exchange_because = "for a GPU" if spec.device == "cpu" else None
        flags = ["--enable-hierarchical-cache", *spec.flags]
        if spec.device == "cpu":  # the only copy that stock SGLang can make there
            flags += ["--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"]
        self._server_args = runtime.publish_settings(spec.device, flags)
        address = f"file://{spec.rendezvous_file}"
        dist.init_process_group("gloo", address, world_size=spec.world_size, rank=spec.rank)
        self.cache_group = dist.group.WORLD
        self._plan: HostPlan | None = None
        apply_hook(AssemblerFunctions._deepseek_v4_num_host_pages, "AROUND", self._host_pages)
        self.pool = self._pool(spec.shape)
        drafts = "--speculative-algorithm" in flags
        draft_shape = ModelShape((0,) * spec.shape.draft_layers)
        more = {"kv_layout": spec.sidecar_draft_layout} if spec.sidecar_draft_layout else {}
        self.drafts = (self._pool(draft_shape, is_draft_worker=True, **more),) if drafts else ()

    def _pool(self, shape: ModelShape, **more: object) -> Any:
        spec = self.spec
        return runtime.build_pool(
            TokenToKVPool if spec.our_pools else DeepSeekV4TokenToKVPool,
            shape,
            spec.device_pages * LOGICAL_PAGE_TOKENS,
            spec.device,
            spec.device_swa_pages,
            **more,
        )

    def _host_pages(self, stock: Any, **arguments: Any) -> tuple[int, int, int]:
        return stock(**arguments) if self._plan is None else (*self._plan[:2], self._plan.pages)

    def start(
        self, ours: bool, request: Any = None, tp_group: int = 0, place: NodePlace | None = None
    ) -> HostPlan:
        """Build a cache. `request` is a `HostRequest` for ours, or a `HostPlan` for either.

        With a `place`, ours reads its neighbours' host tiers.
        """
        self.stop()
        is_sidecar = bool(self.spec.sidecar_draft_layout)
        mode = HiCacheDraftMode.SIDECAR if is_sidecar else HiCacheDraftMode.PACKED
        draft_plan = HiCacheDraftPlan(mode=mode, device_pools=self.drafts)
        context = runtime.cache_context(
            self._server_args,
            self.pool,
            True,
            tp_cache_group=self.cache_group,
            enable_kv_cache_events=self.spec.events,
            enable_session_radix_cache="--enable-session-radix-cache" in self.spec.flags,
            mtp_draft_device_pools=() if is_sidecar else self.drafts,
            sidecar_draft_device_pools=self.drafts if is_sidecar else (),
            is_eagle=self.spec.hashes_pairs,
        )
        params = context.params
        self._plan = request if isinstance(request, HostPlan) else None
        world = dist.group.WORLD if self.spec.world_size > 1 else None
        ranks = _PlannedRanks(world, tp_group=tp_group, plan=self._plan)
        files = place and _files_at(place)
        sizing = self._ours(request, ranks, params, draft_plan, files)
        with sizing if ours else unlimited_host_memory():
            cache_class = NodeCache if files else HostCache if ours else None
            self.cache = registry.create_unified_radix_cache(context, cache_class=cache_class)
            drafts = {"tree_cache": self.cache, "draft_plan": draft_plan}
            if ours:
                self.tier.register_draft(maybe_register_hicache_draft, **drafts)
            else:
                maybe_register_hicache_draft(**drafts)
        if files:
            get_native_hash.register(RadixKey, chained_hashes)
            self.node = NodeTier(self.cache, self.tier.copy, files, lambda: self.author)
            if reason := self.node.start(ranks, reads_neighbours=True):
                raise RuntimeError(reason)
        if ours:
            if self.spec.uses_storage and self.cache.keeps_swa_pages:
                self.skip_budget = SkipBudget()
                store_sparsely(self.cache, self.skip_budget)
            return self.tier.plan
        pools = (self.cache.full_kv_pool_host, getattr(self.cache, "swa_kv_pool_host", None))
        return HostPlan(*(pool.size // LOGICAL_PAGE_TOKENS if pool else 0 for pool in pools))

    @contextmanager
    def _ours(
        self, request: Any, ranks: Ranks, params: Any, draft_plan: Any, files: TierFiles | None
    ) -> Any:
        tier_class = HostTier if self.spec.copies_bytes else _HollowTier
        request = HostRequest() if self._plan else request
        self.tier = tier_class(request, lambda: ranks, None, self.no_exchange_because)
        self.tier.files, self.tier.untrimmed_because = files, self.untrimmed_because
        assembler.register_stack_strategy(self.tier)
        try:
            with self.tier.sizing(auto_size_hicache, params, draft_plan, enabled=True):
                yield
        finally:
            assembler._STRATEGIES.remove(self.tier)

    def stop(self) -> None:
        if self.cache is not None:
            self.cache.release_host_resources()
            for entry in self.cache.host_pool_group.entries:  # the cache lives on in `atexit`
                entry.host_pool.__dict__.clear()
        self.cache = self.node = None

    def swa_page_room(self, request: HostRequest, trims: bool) -> int:
        """The SWA pages that an empty tier of ours could take."""
        self.untrimmed_because = None if trims else "the baseline"
        self.start(True, request)
        return self.cache.swa_kv_pool_host.available_size() // LOGICAL_PAGE_TOKENS

    def memory_bytes(self) -> int:
        """Resident memory, a shared page counted in equal parts by those that map it."""
        return psutil.Process().memory_full_info().pss

    def touched_memory_bytes(self) -> int:
        """The same once the tier is resident, as pinning makes it on a GPU machine."""
        if isinstance(self.cache, HostCache):
            self.tier.copy.memory.bytes[:: mmap.PAGESIZE].numpy().max()
        else:
            for entry in self.cache.host_pool_group.entries:
                for buffer in entry.host_pool.kv_buffer or ():
                    buffer.zero_()
        dist.barrier()
        return self.memory_bytes()

    def replay(self, prompts: Sequence[Prompt], chunk: int) -> Served:
        totals = np.zeros(3, np.int64)
        for prompt in prompts:
            self._served += 1
            tokens = runtime.tokens_of(prompt, self._served)
            if self.spec.hashes_pairs:  # or a page's last pair would reach into the next page
                tokens.insert(0, 0)
            totals += self.serve(tokens, chunk)
        self.cache.sanity_check()
        return Served(*map(int, totals))

    def serve(
        self,
        prompt: "array[int]",
        chunk: int,
        forward: Callable[[Any, int, int], None] = lambda *_: None,
        output: Sequence[int] = (),
        session: str | None = None,
    ) -> Served:
        """The cache calls that the scheduler makes for one request."""
        cache = self.cache
        req = Req("bench", "", prompt, SamplingParams(max_new_tokens=1))
        if session:
            req.session_id = session
            req.session_generation = cache.ensure_session_generation(session)
        if self.node:
            self.node.note_arrival(req)
        cache.check_hicache_events()
        while self.node and self.node.imports.holds(req):
            self.step()
        if self.spec.uses_storage:
            self.prefetch(req)
        req.init_next_round_input(cache)
        on_device = req.prefix_len
        if req.needs_host_load_back():
            lock = cache.lock(req.last_node)
            wanted = InitLoadBackParams(req.best_match_node, req.host_hit_length, req=req)
            loaded, req.last_node = cache.init_load_back(wanted)
            req.prefix_len += loaded
            req.kv.protect_prefix(req.prefix_len)
            cache.unlock(lock)
        req.lock, cached = cache.lock(req.last_node), req.prefix_len
        cache.req_to_token_pool.alloc([req])
        row = cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        row[:cached] = cache.path_device_indices(req.last_node)
        allocated = cached
        for start in range(cached, len(prompt), chunk):
            req.extend_end = min(start + chunk, len(prompt))
            allocated = self._extend(req, row, allocated, req.extend_end)
            cache.ready_to_load_host_cache()
            forward(req, start, req.extend_end)
            common.checkpoint_kv_cache(req, cache)
            cache.check_hicache_events()
        req.output_ids.extend([*output, 0])
        if output:
            self._extend(req, row, allocated, len(prompt) + len(output))
            forward(req, len(prompt), len(prompt) + len(output))
        req.finished_reason = FINISH_LENGTH(1)
        common.release_kv_cache(req, cache, checkpoint=True)
        cache.check_hicache_events()
        if self.spec.uses_storage:
            self.finish_storing()
        return Served(len(prompt), on_device, cached - on_device)

    def step(self) -> None:
        """As a scheduler that has no batch to run."""
        self.cache.check_hicache_events()

    def prefetch(self, req: Any) -> None:
        """From storage, as the scheduler does before it admits a request."""
        cache = self.cache
        req.init_next_round_input(cache)
        node, matched = req.last_host_node, req.prefix_len + req.host_hit_length
        if not (cache.is_backuped(node) or cache.is_root(node)):
            return
        cache.prefetch_from_storage(
            req.cache_request_handle,
            node,
            req.origin_input_ids[matched:-1],
            cache.get_last_hash_value(node),
            matched_prefix_tokens=req.origin_input_ids[:matched],
            cache_salt=req.cache_salt,
            media_identity=req.media_prefix_identity,
        )
        self._poll(lambda: cache.check_prefetch_progress(req.cache_request_handle))

    def finish_storing(self) -> None:
        self._poll(lambda: not (self.cache.ongoing_backup or self.cache.ongoing_write_through))

    def _poll(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            time.sleep(_POLL_S)
            self.cache.check_hicache_events()

    def _extend(self, req: Any, row: torch.Tensor, allocated: int, end: int) -> int:
        allocator = self.cache.token_to_kv_pool_allocator
        tokens = ceil_div(end, LOGICAL_PAGE_TOKENS) * LOGICAL_PAGE_TOKENS - allocated
        if tokens:
            self.cache.evict_for_alloc(demand := KVDemand.same_tokens(allocator, tokens))
            while allocator.available_size() < tokens and self.cache.transfers_in_flight():
                self.cache.ready_to_load_host_cache()
                self.cache.check_hicache_events()  # a copy holds its pages until it has landed
                self.cache.evict_for_alloc(demand)
            if allocator.has_window_pool:
                slots = allocator.full_attn_allocator.alloc(tokens)
                allocator.set_full_to_swa_mapping(slots, allocator.swa_attn_allocator.alloc(tokens))
            else:
                slots = allocator.alloc(tokens)
            row[allocated : allocated + tokens] = slots
        req.kv.set_row_len(end)
        return allocated + tokens


def _files_at(place: NodePlace) -> TierFiles:
    host_dir = TierFolder.given(place.host_dir, "the host folder") if place.host_dir else None
    return TierFiles(host_dir, TierFolder(place.launch), "model", place.rank)


@dataclass(frozen=True)
class _PlannedRanks(Ranks):
    plan: HostPlan | None = None  # a large model's counts, where a small one stands in for it

    def agree(self, request: HostRequest, sizes: Any) -> HostPlan:
        return self.plan or super().agree(request, sizes)


class _HollowTier(HostTier):
    """Keeps a few bytes of each page, so that any budget can be replayed."""

    def device_buffers(self, pool: Any, drafts: Any) -> DeviceBuffers:
        groups = super().device_buffers(pool, drafts)
        return DeviceBuffers(
            *([b._replace(rows=b.rows[:, :_KEPT_BYTES]) for b in g[:1]] for g in groups)
        )
