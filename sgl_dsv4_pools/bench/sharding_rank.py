"""One rank of the sharding benchmark. Runs in a child process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing

import torch
import torch.distributed as dist

from sgl_dsv4_pools.bench import sharding_server
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.bench.sharding import WORLDS, ShardSpec
from sgl_dsv4_pools.bench.timing import graph_ms, wall_ms
from sgl_dsv4_pools.config.flags import DEFAULT_SCRATCH_MB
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

_K = 512
_ROWS = 4  # of a request, in a verify step
_KEYS = (1 << 17) // 4  # of a request of 128k tokens
_CANDIDATE_BYTES = 8
_TIMEOUT_S = 300  # the first call builds kernels
_SLAB_REQUESTS = 28
_POOL_TOKENS = 1 << 19  # replicated; the sharded pool has this many on each rank
_STRIDES = (2, 4, 8)
_CORRELATIONS = (0.0, 0.9)


class ShardRank:
    def __init__(self, spec: ShardSpec) -> None:
        self.device, self.rank = spec.device, spec.rank
        runtime.publish_settings(spec.device)
        address = f"file://{spec.rendezvous_file}"
        dist.init_process_group("gloo", address, world_size=spec.world_size, rank=spec.rank)
        self.groups = {n: dist.new_group(list(range(n))) for n in WORLDS if n <= spec.world_size}
        self.transports = list(TRANSPORTS) if self.device == "cuda" else ["distributed"]

    def run(self, group: str, world: int) -> list[Case]:
        return list(getattr(self, f"_{group.replace('-', '_')}")(world))

    def _tokens_per_gpu(self, world: int) -> Iterator[Case]:
        def allocated_bytes(pool: TokenToKVPool) -> int:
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
        group, pools = self._start(world, 1)
        keys = pools.sharded.get_index_k_with_scale_buffer(0)
        row = pools.queries([_KEYS], 1)
        exact = select(group, row, keys, _K)
        candidates = (world - 1) * _K * _CANDIDATE_BYTES
        all_gather = _KEYS * sum(RECORD_FIELDS) * (world - 1) / world
        for name in self.transports:
            moved, is_right = self._fetch_once(group, pools, name, exact.slots)
            label = _named("bytes-per-step/128k", name, self.transports[0])
            yield Case(label, "KiB", all_gather / 1024, (moved + candidates) / 1024, is_right)
        for correlation in _CORRELATIONS:
            slots = select(group, _verifying(pools, 1, correlation), keys, _K).slots
            apart = sum(self._fetch_once(group, pools, self.transports[0], s)[0] for s in slots)
            moved, is_right = self._fetch_once(group, pools, self.transports[0], slots)
            label = f"de-duplication/correlation-{correlation:g}"
            yield Case(label, "KiB", apart / 1024, moved / 1024, is_right)
        for stride in _STRIDES:
            found = torch.isin(exact.keys, select(group, row, keys, _K, stride=stride).keys)
            yield Case(f"recall/stride-{stride}", "%", 100, 100 * found.float().mean().item(), None)

    def _step(self, world: int) -> Iterator[Case]:
        """One layer of a verify step. Whatever needs no collective runs in a CUDA graph."""
        requests = 8 if self.device == "cuda" else 1
        group, pools = self._start(world, requests)
        queries = _verifying(pools, requests, _CORRELATIONS[-1])
        keys = pools.sharded.get_index_k_with_scale_buffer(0)
        slots = select(group, queries, keys, _K).slots
        local_ms = self._alone(group, _local_gather(pools, slots))
        for name in self.transports:
            with closing(Exchange(group, pools.sharded.planes, slots.numel(), name)) as exchange:
                timer = wall_ms if name == "distributed" else graph_ms
                ms = timer(lambda _: exchange.fetch(0, slots))
                planes, at = exchange.fetch(0, slots)
                is_right = pools.holds(0, slots, planes[0].pages, at)
            yield Case(f"step/{name}/w{world}", "ms", local_ms, ms, is_right)
        if self.device == "cuda":
            out = Selection(torch.empty_like(slots))
            fold = plan_fold(len(slots), _KEYS, _K, DEFAULT_SCRATCH_MB << 20, group=_ROWS)
            whole = pools.replicated.get_index_k_with_scale_buffer(0)
            local_ms = self._alone(
                group, lambda _: select_keys(fold, triton_paged, queries, whole, out)
            )
            timer = graph_ms if world == 1 else wall_ms
            ms = timer(lambda _: select(group, queries, keys, _K))
            is_right = group.rank > 0 or torch.equal(out.slots, slots)
            yield Case(f"select/w{world}", "ms", local_ms, ms, is_right)

    def _server_tokens(self, _: int) -> Iterator[Case]:
        return sharding_server.server_tokens(self.device)

    def _fixed_cost(self, _: int) -> Iterator[Case]:
        """Beside the library's. A CPU has no such figure."""
        if self.device == "cuda":
            layer = {case.name: case for case in self._step(1)}
            selecting = layer["select/w1"]
            library_ms = selecting.ours - (selecting.baseline or 0) + layer["step/direct/w1"].ours
            connect = connect_or_stop(ShardGroup(Shards(1), self.groups[1]), sys.exit)
            yield from sharding_server.fixed_cost(connect, library_ms * sharding_server.C4_LAYERS)

    def _start(self, world: int, requests: int) -> tuple[ShardGroup, PoolPair]:
        shards, stripes = Shards(world), _KEYS // PAGE_KEYS // world
        pools = PoolPair(ModelShape((4,)), shards, self.rank, requests, stripes, self.device)
        return ShardGroup(shards, self.groups[world], timeout_s=_TIMEOUT_S), pools

    def _alone(self, group: ShardGroup, run: Callable[[int], object]) -> float:
        """Rank 0's time, with the device to itself."""
        group.wait_for_all()
        timer = graph_ms if self.device == "cuda" else wall_ms
        ms = timer(run) if group.rank == 0 else None
        return group.all_gather_json(ms)[0]

    def _fetch_once(
        self, group: ShardGroup, pools: PoolPair, transport: str, slots: torch.Tensor
    ) -> tuple[int, bool]:
        with closing(Exchange(group, pools.sharded.planes, slots.numel(), transport)) as exchange:
            planes, at = exchange.fetch(0, slots)
            return exchange.received_bytes(), pools.holds(0, slots, planes[0].pages, at)


def _verifying(pools: PoolPair, requests: int, correlation: float) -> Queries:
    return pools.queries([_KEYS - 1, _KEYS - 1, _KEYS - 1, _KEYS] * requests, _ROWS, correlation)


def _named(case: str, transport: str, default: str = "direct") -> str:
    return case if transport == default else f"{case}/{transport}"


def _local_gather(pools: PoolPair, slots: torch.Tensor) -> Callable[[int], object]:
    """The same records from a replicated pool into pages, by the same kernel."""
    pages = pools.replicated.get_extra_key_buffer(0).view(torch.uint8)
    slab, ids = pages[: slots.numel() // PAGE_KEYS].clone(), slots.flatten().long()
    source, target = (
        [Plane(buffer, *plane[1:]) for plane in pools.sharded.planes[0]] for buffer in (pages, slab)
    )
    if not pages.is_cuda:
        return lambda _: list(map(move_records_reference, source, [ids] * len(source), target))
    bounds = torch.tensor([0, len(ids)], device=pages.device)
    job = MoveJob(ids.data_ptr(), bounds[0].data_ptr(), bounds[1].data_ptr(), slab.data_ptr())
    move = RecordMove(source, target, [job], halt=job.start)  # that word is always 0
    table = torch.tensor([[plane.records.data_ptr() for plane in source]], device=pages.device)

    def gather(_: int, _kept_alive: object = (ids, bounds, slab)) -> None:
        move(table)  # which knows those tensors only by address

    return gather
