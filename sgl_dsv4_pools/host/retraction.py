"""A retracted request waits in host memory, where SGLang would have prefill compute it again."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from prometheus_client import Counter, Gauge
from sglang.srt.mem_cache.common import RetractionBackup
from sglang.srt.runtime_context import get_disagg, get_parallel, get_schedule, get_spec

from sgl_dsv4_pools.compat.decode import RetractionFunctions, RetractionQueue, RetractionScheduler
from sgl_dsv4_pools.compat.seams import Hook
from sgl_dsv4_pools.geometry.host import HUGE_PAGE_BYTES
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.geometry.split import SPLIT_ENTRIES, WHOLE, PageShard
from sgl_dsv4_pools.host.memory import HostMemory
from sgl_dsv4_pools.host.ranks import Ranks, free_bytes, share_memory
from sgl_dsv4_pools.kernels.memory import page_rows

logger = logging.getLogger(__name__)

_BATCH_BYTES = 4 << 20  # of GPU memory, while a copy runs
_OUTCOMES = ("to_host", "resumed", "dropped", "recomputed_full", "recomputed_unsupported")
Stock = Callable[..., Any]


class Part(NamedTuple):
    rows: torch.Tensor  # of a device buffer
    ids: torch.Tensor  # of one request's
    shard: PageShard


@dataclass
class _Saved:
    memory: HostMemory
    counts: list[int]


class Retractions:
    """Every rank of an attention-TP group makes the same calls, in the same order."""

    def __init__(
        self, scheduler: RetractionScheduler, limit_bytes: int, labels: Mapping[str, str]
    ) -> None:
        self._scheduler, self._limit_bytes, self._held_bytes = scheduler, limit_bytes, 0
        self._is_queueing_saved = False
        name, text = "sglang:dsv4_pools_retraction", "Retracted requests, by what became of them."
        counter = Counter(f"{name}s_total", text, (*labels, "outcome"))
        self._counts = {each: counter.labels(**labels, outcome=each) for each in _OUTCOMES}
        text = "Host memory of retracted requests, which the ranks of a TP group share."
        gauge = Gauge(f"{name}_bytes", text, tuple(labels), multiprocess_mode="mostrecent")
        self._gauge = gauge.labels(**labels)

    def hooks(self) -> Iterator[Hook]:
        yield RetractionFunctions.backup_kv_cache, "AROUND", self._save
        yield RetractionQueue.add, "AROUND", self._queue
        yield RetractionFunctions.retraction_needs_rebootstrap, "AFTER", self._needs_prefill
        yield RetractionFunctions.restore_kv_cache, "AROUND", self._restore
        yield RetractionFunctions.discard_kv_cache_backup, "BEFORE", self._drop
        yield RetractionScheduler.pause_generation, "AFTER", self._drop_before_update

    def _save(self, stock: Stock, req: Any, *rest: object) -> bool:
        parts = None if self._is_unsupported(req) else self._parts(req)
        if parts is None:
            self._counts["recomputed_unsupported"].inc()
            return stock(req, *rest)
        size = sum(rows.shape[1] * len(ids) for rows, ids, _ in parts)
        size = ceil_div(size, HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        ranks, group = _twins()
        memory = self._refusal(ranks, size) or share_memory(ranks, group, size)
        if isinstance(memory, str):
            logger.warning("dsv4-pools: prefill computes a retracted request again, as %s", memory)
            self._counts["recomputed_full"].inc()
            return stock(req, *rest)
        share = group.index(ranks.index)
        for at, ((rows, ids, shard), host) in enumerate(_batches(parts, memory)):
            if shard.world > 1:
                host[shard.owns(ids).cpu()] = rows[shard.local(ids[shard.owns(ids)])].cpu()
            elif at % len(group) == share:
                host.copy_(rows.index_select(0, ids))
        ranks.exchange(None)  # every share has landed
        saved = _Saved(memory, [len(part.ids) for part in parts])
        req.kv.retraction_backup = RetractionBackup(cpu_tensors=saved)
        self._account("to_host", size)
        return True

    def _queue(self, stock: Stock, queue: object, req: Any, *rest: object, **more: object) -> None:
        self._is_queueing_saved = _saved_of(req) is not None
        try:
            stock(queue, req, *rest, **more)
        finally:
            self._is_queueing_saved = False

    def _needs_prefill(self, needs: bool, *_: object) -> bool:
        return needs and not self._is_queueing_saved

    def _restore(self, stock: Stock, req: Any, *rest: object) -> None:
        if (saved := _saved_of(req)) is None:
            stock(req, *rest)
            return
        parts = self._parts(req)
        if parts is None or [len(part.ids) for part in parts] != saved.counts:
            raise RuntimeError("dsv4-pools: a retracted request came back with another length")
        self._pool.clear_request_scoped_state(req.kv.req_pool_idx)
        for (rows, ids, shard), host in _batches(parts, saved.memory):
            if shard.world > 1:  # its pages are new, and so are their owners
                ids, host = shard.local(ids[shard.owns(ids)]), host[shard.owns(ids).cpu()]
            rows.index_copy_(0, ids, host.to(rows.device))
        self._drop(req, outcome="resumed")

    def _drop(self, req: Any, *_: object, outcome: str = "dropped") -> None:
        if saved := _saved_of(req):
            saved.memory.close()
            req.kv.retraction_backup = None
            self._account(outcome, -saved.memory.size)

    def _drop_before_update(self, _: None, scheduler: RetractionScheduler, request: Any) -> None:
        """Such a pause is for new weights, under which every request is computed again."""
        queue = scheduler.disagg_decode_prealloc_queue
        for req in list(queue.retracted_queue) if request.mode == "retract" else ():
            self._drop(req)
            queue.hold_rebootstrap(req)

    @property
    def _pool(self) -> Any:
        return self._scheduler.token_to_kv_pool_allocator.get_kvcache()

    def _is_unsupported(self, req: Any) -> bool:
        """A step in flight is run again on resuming, and online c128 would count it twice."""
        may_run_ahead = get_schedule().launches_before_result or get_spec().speculative_algorithm
        is_refused = get_disagg().disaggregation_decode_retraction_backup == "none"
        return is_refused or bool(self._pool.layout.options.online_c128 and may_run_ahead)

    def _refusal(self, ranks: Ranks, size: int) -> str | None:
        if self._held_bytes + size > self._limit_bytes:
            return f"--dsv4-pools-retraction-mb {self._limit_bytes >> 20} is used up"
        return ranks.first_of("the machine is short of memory" if size > free_bytes() else None)

    def _parts(self, req: Any) -> list[Part] | None:
        """What a handoff of its tokens would write. None if its window has been freed."""
        queue, device = (
            self._scheduler.disagg_decode_prealloc_queue,
            torch.device(self._pool.device),
        )
        torch.get_device_module(device).synchronize()
        args, tokens = queue.kv_manager.kv_args, req.seqlen - 1
        slots = queue.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        pages = slots[:tokens:LOGICAL_PAGE_TOKENS] // LOGICAL_PAGE_TOKENS
        state = queue.state_transfer_payloads(req, total_prefix_len=0, seq_len=tokens)
        if self._pool.request_window is None and not np.all(state[0]):
            return None
        infos = (args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
        groups = [(pages, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)]
        groups += zip(state, *infos, strict=True)
        entries = self._pool.layout.kv_entries
        shards = (self._pool.shard if e.name in SPLIT_ENTRIES else WHOLE for e in entries)
        return [
            Part(page_rows(region, device), on_device, next(shards, WHOLE))  # the KV comes first
            for ids, *fields in groups
            if ids is not None and len(ids)
            for on_device in [torch.as_tensor(ids).to(device, torch.int64)]
            for region in map(Region, *fields)
        ]

    def _account(self, outcome: str, size: int) -> None:
        self._held_bytes += size
        self._gauge.set(self._held_bytes)
        self._counts[outcome].inc()


def _saved_of(req: Any) -> _Saved | None:
    saved = req.kv.retraction_backup and req.kv.retraction_backup.cpu_tensors
    return saved if isinstance(saved, _Saved) else None


def _twins() -> tuple[Ranks, list[int]]:
    """The attention-TP group, and its ranks on this node."""
    parallel = get_parallel()
    group = parallel.attn_tp_group
    ranks = Ranks(group.cpu_group if group.world_size > 1 else None)
    nodes = ranks.exchange(parallel.node_rank)
    return ranks, [at for at, node in enumerate(nodes) if node == parallel.node_rank]


def _batches(parts: list[Part], memory: HostMemory) -> Iterator[tuple[Part, torch.Tensor]]:
    start = 0
    for rows, ids, shard in parts:
        for some in ids.split(max(_BATCH_BYTES // rows.shape[1], 1)):
            size = len(some) * rows.shape[1]
            yield Part(rows, some, shard), memory.bytes[start : start + size].view(len(some), -1)
            start += size
