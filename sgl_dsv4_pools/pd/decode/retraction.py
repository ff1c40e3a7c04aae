"""A retracted request waits in host memory, where SGLang would have prefill compute it again."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from prometheus_client import Counter, Gauge
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.environ import envs
from sglang.srt.mem_cache.common import RetractionBackup
from sglang.srt.runtime_context import get_disagg, get_parallel, get_schedule, get_spec

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.decode import RetractionFunctions, RetractionQueue, RetractionScheduler
from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.config.features import RETRACTION
from sgl_dsv4_pools.device.ranks import Ranks
from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.geometry.host_budget import HUGE_PAGE_BYTES
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES
from sgl_dsv4_pools.pd.decode.arena import share_arena
from sgl_dsv4_pools.pd.decode.swap import Buffers, Holding, RequestRows, Swap
from sgl_dsv4_pools.pd.options import kv_regions_of, state_regions_of

logger = logging.getLogger(__name__)

_OUTCOMES = ("to_host", "resumed", "dropped", "recomputed_full", "recomputed_unsupported")
_REPLICATED_STATE = (StateType.SWA, StateType.DSV4_REQUEST_STATE)  # the model's are the first
# Above this use of a pool, host memory is made ready for the longest running requests.
_NEARLY_FULL, _READY_REQUESTS, _LOOK_EVERY_S = 0.8, 2, 0.1
_MOST_STATE_PAGES = 2  # of one component
Stock = Callable[..., Any]


@dataclass
class _Saved:
    extent: range
    counts: list[int]
    request_rows: list[torch.Tensor]
    copied: Any  # an event, after the last copy that was started
    ids: object = None  # kept for as long as a restore reads them


class Retractions(Feature):
    """Every rank of an attention-TP group makes the same calls, in the same order."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._scheduler: RetractionScheduler = context.scheduler
        self._limit_bytes, self._held_bytes = context.settings.retraction_bytes, 0
        labels = context.metric_labels
        self._is_queueing_saved, self._next_look = False, 0.0
        self._swap: Swap | None = None
        self._returning: dict[Any, _Saved] = {}  # by request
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
        yield RetractionScheduler._get_new_prebuilt_batch, "AROUND", self._join_batch
        yield RetractionFunctions.release_kv_cache, "BEFORE", self._await_restore
        yield RetractionFunctions.discard_kv_cache_backup, "BEFORE", self._drop
        yield RetractionScheduler.pause_generation, "AFTER", self._drop_before_update

    def start(self) -> None:
        if reason := self._prepare():
            self.context.turn_off(RETRACTION, reason)

    def _prepare(self) -> str | None:
        """Returns why no request can wait in host memory, if so."""
        self._ranks, group = _tp_replicas()
        self._device = torch.device(self._pool.device)
        self._streams = torch.get_device_module(self._device)
        self._restore_stream = self._streams.Stream()
        size = ceil_div(self._limit_bytes, HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        if isinstance(arena := share_arena(self._ranks, group, size, self._device), str):
            return f"no host memory can be mapped: {arena}"
        self._arena, share, made = arena, group.index(self._ranks.index), list[Swap]()
        paged, by_request = self._buffers()
        self._request_rows = RequestRows(by_request)

        def build() -> None:
            try:
                made.append(Swap(paged, arena.bytes, share, len(group), self._pool.shard))
            except ValueError as error:  # a draft's pages may be of any size
                raise RuntimeError(error) from error

        if failure := self._ranks.attempt(build):
            return failure
        self._swap = made[0]
        return None

    def _save(self, stock: Stock, req: Any, *rest: object) -> bool:
        if not self._swap or self._is_unsupported() or (ids := self._ids(req)) is None:
            self._counts["recomputed_unsupported"].inc()
            return stock(req, *rest)
        counts = list(map(len, ids))
        extent = self._arena.extents.find(self._swap.size_bytes(counts))
        if reason := self._refusal(extent):
            logger.warning("dsv4-pools: prefill computes a retracted request again, as %s", reason)
            self._counts["recomputed_full"].inc()
            return stock(req, *rest)
        self._arena.extents.take(extent)
        # Its pages are freed next. All that reuses them is ordered behind the scheduler's stream.
        self._follow(self._scheduler.forward_stream)
        self._swap.copy(ids, extent.start, to_host=True)
        saved = _Saved(extent, counts, self._request_rows.save(ids), self._mark())
        req.kv.retraction_backup = RetractionBackup(cpu_tensors=saved)
        self._account("to_host", len(extent))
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
        ids = self._ids(req)
        if not self._swap or ids is None or list(map(len, ids)) != saved.counts:
            raise RuntimeError("dsv4-pools: a retracted request came back with another length")
        if self._ranks.world is not None:
            saved.copied.synchronize()
            self._ranks.wait_for_all()  # every rank's part has landed
        self._pool.clear_request_scoped_state(req.kv.req_pool_idx)
        self._request_rows.restore(ids, saved.request_rows)
        scheduling = self._streams.current_stream()
        with self._streams.stream(self._restore_stream):  # beside the running requests' steps
            self._follow(scheduling)
            self._swap.copy(ids, saved.extent.start, to_host=False)
            saved.copied = self._mark()
        saved.ids = ids
        req.kv.retraction_backup, self._returning[req] = None, saved

    def _join_batch(self, stock: Stock, scheduler: RetractionScheduler, running: Any) -> object:
        """Nothing joins the batch until the resumed requests are whole on every rank."""
        self._prepare_for(running.reqs)
        if self._returning:
            has_landed = all(saved.copied.query() for saved in self._returning.values())
            if not all(self._ranks.all_gather_json(has_landed)):
                return None
            while self._returning:
                self._free(self._returning.popitem()[1], "resumed")
        return stock(scheduler, running)

    def _prepare_for(self, running: list[Any]) -> None:
        if not self._swap or not running or (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _LOOK_EVERY_S
        usage = self._scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage()
        if usage > _NEARLY_FULL or envs.SGLANG_TEST_RETRACT.get():
            longest = sorted(req.seqlen for req in running)[-_READY_REQUESTS:]
            state = [_MOST_STATE_PAGES] * len(self._args.state_types)
            sizes = (self._swap.size_bytes([n // LOGICAL_PAGE_TOKENS + 2, *state]) for n in longest)
            self._arena.want(self._arena.extents.end + sum(sizes))

    def _await_restore(self, req: Any, *_: object, **__: object) -> None:
        """It is aborted, or retracted by a pause, while its pages are still being written."""
        if self._returning and (saved := self._returning.get(req)):
            saved.copied.synchronize()

    def _drop(self, req: Any, *_: object) -> None:
        if saved := _saved_of(req):
            saved.copied.synchronize()  # before another rank may write the next request there
            req.kv.retraction_backup = None
            self._free(saved, "dropped")

    def _free(self, saved: _Saved, outcome: str) -> None:
        self._arena.extents.free(saved.extent)
        self._account(outcome, -len(saved.extent))

    def _drop_before_update(self, _: None, scheduler: RetractionScheduler, request: Any) -> None:
        """Such a pause is for new weights, under which every request is computed again."""
        queue = scheduler.disagg_decode_prealloc_queue
        for req in list(queue.retracted_queue) if request.mode == "retract" else ():
            self._drop(req)
            queue.hold_rebootstrap(req)

    @property
    def _pool(self) -> Any:
        return self._scheduler.token_to_kv_pool_allocator.get_kvcache()

    @property
    def _args(self) -> Any:
        return self._scheduler.disagg_decode_prealloc_queue.kv_manager.kv_args

    def _follow(self, stream: object) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream().wait_stream(stream)

    def _mark(self) -> Any:
        (event := self._streams.Event()).record()
        return event

    def _is_unsupported(self) -> bool:
        """A step in flight is run again on resuming, and online c128 would count it twice."""
        may_run_ahead = get_schedule().launches_before_result or get_spec().speculative_algorithm
        is_refused = get_disagg().disaggregation_decode_retraction_backup == "none"
        return is_refused or bool(self._pool.layout.options.online_c128 and may_run_ahead)

    def _refusal(self, extent: range) -> str | None:
        if extent.stop > self._limit_bytes:
            return f"--dsv4-pools-retraction-mb {self._limit_bytes >> 20} is used up"
        return self._ranks.first_of(self._arena.why_not_ready(extent.stop))

    def _ids(self, req: Any) -> list[torch.Tensor] | None:
        """Its pages, and then each state component's. None if its SWA pages have been freed."""
        queue, tokens = self._scheduler.disagg_decode_prealloc_queue, req.seqlen - 1
        state = queue.state_transfer_payloads(req, total_prefix_len=0, seq_len=tokens)
        if self._pool.request_window is None and not np.all(state[0]):
            return None
        slots = queue.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        pages = slots[:tokens:LOGICAL_PAGE_TOKENS] // LOGICAL_PAGE_TOKENS
        lists = (pages, *(() if ids is None else ids for ids in state))
        return [torch.as_tensor(ids).to(self._device, torch.int64) for ids in lists]

    def _buffers(self) -> tuple[list[Buffers], list[Buffers]]:
        """All that a KV transfer writes: what goes to the host, and the `RequestRows`."""
        args, entries = self._args, self._pool.layout.kv_entries

        def rows_of(regions: list[Region]) -> list[torch.Tensor]:
            return [page_rows(region, self._device) for region in regions if region.length_bytes]

        def holding_of(at: int) -> Holding:
            if at >= len(entries):  # a dense draft's follow the model's
                return Holding.APART
            is_split = self._pool.shard.world > 1 and entries[at].name in SHARDED_ENTRIES
            return Holding.SHARDED if is_split else Holding.ALIKE

        kv = rows_of(kv_regions_of(args))
        groups = [
            Buffers([rows for at, rows in enumerate(kv) if holding_of(at) is holding], holding, 0)
            for holding in Holding
        ]
        state, by_request = state_regions_of(args), list[Buffers]()
        for at, (kind, regions) in enumerate(zip(args.state_types, state, strict=True)):
            is_models = kind in _REPLICATED_STATE and args.state_types.index(kind) == at
            holding = Holding.ALIKE if is_models else Holding.APART
            kept_in = by_request if kind == StateType.REQUEST_ROW else groups
            kept_in.append(Buffers(rows_of(regions), holding, 1 + at))
        return [group for group in groups if group.rows], by_request

    def _account(self, outcome: str, size: int) -> None:
        self._held_bytes += size
        self._gauge.set(self._held_bytes)
        self._counts[outcome].inc()


def _saved_of(req: Any) -> _Saved | None:
    saved = req.kv.retraction_backup and req.kv.retraction_backup.cpu_tensors
    return saved if isinstance(saved, _Saved) else None


def _tp_replicas() -> tuple[Ranks, list[int]]:
    """The attention-TP group, and its ranks on this node."""
    parallel = get_parallel()
    group = parallel.attn_tp_group
    ranks = Ranks(group.cpu_group if group.world_size > 1 else None)
    nodes = ranks.all_gather_json(parallel.node_rank)
    return ranks, [at for at, node in enumerate(nodes) if node == parallel.node_rank]
