"""One rank of the sharding benchmark. Runs in a child process."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from sgl_dsv4_pools.bench import sharding_server
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.bench.sharding import WORLDS, ShardSpec
from sgl_dsv4_pools.bench.timing import graph_ms
from sgl_dsv4_pools.geometry.host_budget import GB
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS, plan_fold
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.indexer.fold import select_keys
from sgl_dsv4_pools.indexer.scorers import triton_paged
from sgl_dsv4_pools.kernels.records import MoveJob, Plane, RecordMove, move_records_reference
from sgl_dsv4_pools.kernels.top_k import Selection
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.sharding import Exchange, Queries, ShardGroup, Shards, select
from sgl_dsv4_pools.sharding.pools import ShardedPool
from sgl_dsv4_pools.sharding.server.peers import connect_or_stop
from sgl_dsv4_pools.sharding.transports import TRANSPORTS
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.sharded_pools import RECORD_FIELDS, PoolPair

_K, _ROWS, _KEYS = 512, 4, (1 << 17) // 4
_SLAB_REQUESTS = 28
_POOL_TOKENS = 1 << 19  # replicated; the sharded pool has this many on each rank
_STRIDES = (2, 4, 8)
_CORRELATIONS = (0.0, 0.9)


class ShardRank:
    def __init__(self, spec: ShardSpec) -> None:
        self.device, self.rank = spec.device, spec.rank
        runtime.publish_settings(spec.device)
        address = f"file://{spec.meeting_file}"
        dist.init_process_group("gloo", address, world_size=spec.world_size, rank=spec.rank)
        self.groups = {n: dist.new_group(list(range(n))) for n in WORLDS if n <= spec.world_size}
        self.transports = list(TRANSPORTS) if self.device == "cuda" else ["distributed"]

    def run(self, group: str, world: int) -> list[Case]:
        return list(getattr(self, f"_{group.replace('-', '_')}")(world))

    def _tokens_per_gpu(self, world: int) -> Iterator[Case]:
        def allocated_bytes(pool: Any) -> int:
            keys = pool.c4_indexer_kv_pool.index_k_with_scale_buffer
            return sum(
                b.nbytes for b in pool.c4_kv_pool.kv_buffer + pool.c128_kv_pool.kv_buffer + keys
            )

        shape, tokens = PRESETS["flash"], _POOL_TOKENS * world
        replicated = runtime.build_pool(TokenToKVPool, shape, _POOL_TOKENS, self.device)
        baseline = _POOL_TOKENS * GB / allocated_bytes(replicated)
        del replicated
        pool = runtime.build_pool(
            ShardedPool, shape, tokens, self.device, shards=Shards(world), shard_rank=0
        )
        for name, transport in TRANSPORTS.items():
            slabs = transport(pool.planes, _SLAB_REQUESTS * _ROWS * _K, pool.shards, 0).nbytes
            ours = tokens * GB / (allocated_bytes(pool) + slabs)
            yield Case(_named(f"tokens-per-gpu/w{world}", name), "tokens/GB", baseline, ours, None)

    def _bytes_per_step(self, world: int) -> Iterator[Case]:
        group, twins = self._start(world, 1)
        keys = twins.sharded.get_index_k_with_scale_buffer(0)
        row = twins.queries([_KEYS], 1)
        exact = select(group, row, keys, _K)
        candidates = (world - 1) * _K * 8
        all_gather = _KEYS * sum(RECORD_FIELDS) * (world - 1) / world
        for name in self.transports:
            moved, is_right = self._fetch_once(group, twins, name, exact.slots)
            label = _named("bytes-per-step/128k", name, self.transports[0])
            yield Case(label, "KiB", all_gather / 1024, (moved + candidates) / 1024, is_right)
        for correlation in _CORRELATIONS:
            slots = select(group, _verifying(twins, 1, correlation), keys, _K).slots
            apart = sum(self._fetch_once(group, twins, self.transports[0], s)[0] for s in slots)
            moved, is_right = self._fetch_once(group, twins, self.transports[0], slots)
            label = f"de-duplication/correlation-{correlation:g}"
            yield Case(label, "KiB", apart / 1024, moved / 1024, is_right)
        for stride in _STRIDES:
            found = torch.isin(exact.keys, select(group, row, keys, _K, stride=stride).keys)
            yield Case(f"recall/stride-{stride}", "%", 100, 100 * found.float().mean().item(), None)

    def _step(self, world: int) -> Iterator[Case]:
        """One layer of a verify step. Whatever needs no collective runs in a CUDA graph."""
        requests = 8 if self.device == "cuda" else 1
        group, twins = self._start(world, requests)
        queries = _verifying(twins, requests, _CORRELATIONS[-1])
        keys = twins.sharded.get_index_k_with_scale_buffer(0)
        slots = select(group, queries, keys, _K).slots
        local_ms = self._alone(group, _local_gather(twins, slots))
        for name in self.transports:
            with closing(Exchange(group, twins.sharded.planes, slots.numel(), name)) as exchange:
                timer = _wall_ms if name == "distributed" else graph_ms
                ms = timer(lambda _: exchange.fetch(0, slots))
                planes, at = exchange.fetch(0, slots)
                is_right = twins.holds(0, slots, planes[0].pages, at)
            yield Case(f"step/{name}/w{world}", "ms", local_ms, ms, is_right)
        if self.device == "cuda":
            out = Selection(torch.empty_like(slots))
            fold = plan_fold(len(slots), _KEYS, _K, 256 << 20, group=_ROWS)
            whole = twins.replicated.get_index_k_with_scale_buffer(0)
            local_ms = self._alone(
                group, lambda _: select_keys(fold, triton_paged, queries, whole, out)
            )
            ms = (graph_ms if world == 1 else _wall_ms)(lambda _: select(group, queries, keys, _K))
            is_right = group.rank > 0 or torch.equal(out.slots, slots)
            yield Case(f"select/w{world}", "ms", local_ms, ms, is_right)

    def _server_tokens(self, _: int) -> Iterator[Case]:
        return sharding_server.server_tokens(self.device)

    def _fixed_cost(self, _: int) -> Iterator[Case]:
        """Beside the library's. A CPU has no such figure."""
        if self.device == "cuda":
            layer = {case.name: case for case in self._step(1)}
            select = layer["select/w1"]
            library_ms = select.ours - (select.baseline or 0) + layer["step/direct/w1"].ours
            connect = connect_or_stop(ShardGroup(Shards(1), self.groups[1]), sys.exit)
            yield from sharding_server.fixed_cost(connect, library_ms * sharding_server.C4_LAYERS)

    def _start(self, world: int, requests: int) -> tuple[ShardGroup, PoolPair]:
        shards, stripes = Shards(world), _KEYS // PAGE_KEYS // world
        twins = PoolPair(ModelShape((4,)), shards, self.rank, requests, stripes, self.device)
        return ShardGroup(shards, self.groups[world], timeout_s=300), twins

    def _alone(self, group: ShardGroup, run: Callable[[int], Any]) -> float:
        """Rank 0's time, with the device to itself."""
        group.gather_json(None)
        ms = None if group.rank else (graph_ms if self.device == "cuda" else _wall_ms)(run)
        return group.gather_json(ms)[0]

    def _fetch_once(
        self, group: ShardGroup, twins: PoolPair, transport: str, slots: torch.Tensor
    ) -> tuple[int, bool]:
        with closing(Exchange(group, twins.sharded.planes, slots.numel(), transport)) as exchange:
            planes, at = exchange.fetch(0, slots)
            return exchange.received_bytes(), twins.holds(0, slots, planes[0].pages, at)


def _verifying(twins: PoolPair, requests: int, correlation: float) -> Queries:
    return twins.queries([_KEYS - 1, _KEYS - 1, _KEYS - 1, _KEYS] * requests, _ROWS, correlation)


def _named(case: str, transport: str, default: str = "direct") -> str:
    return case if transport == default else f"{case}/{transport}"


def _local_gather(twins: PoolPair, slots: torch.Tensor) -> Callable[[int], Any]:
    """The same records from a replicated pool into pages, by the same kernel."""
    pages = twins.replicated.get_extra_key_buffer(0).view(torch.uint8)
    slab, picks = pages[: slots.numel() // PAGE_KEYS].clone(), slots.flatten().long()
    source, target = (
        [Plane(buffer, *plane[1:]) for plane in twins.sharded.planes[0]] for buffer in (pages, slab)
    )
    if not pages.is_cuda:
        return lambda _: list(map(move_records_reference, source, [picks] * len(source), target))
    bounds = torch.tensor([0, len(picks)], device=pages.device)
    job = MoveJob(picks.data_ptr(), bounds[0].data_ptr(), bounds[1].data_ptr(), slab.data_ptr())
    move = RecordMove(source, target, [job], job.start)
    table = torch.tensor([[plane.records.data_ptr() for plane in source]], device=pages.device)
    return lambda _, held=(picks, bounds, slab): move(table)  # type: ignore[misc]


def _wall_ms(run: Callable[[int], Any], rounds: int = 9) -> float:
    times = []
    for call in range(rounds):
        began = time.perf_counter()
        run(call)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) * 1e3)
    return statistics.median(times)
