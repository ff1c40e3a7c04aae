"""Ranks that hold a sharded pool beside a replicated one. Runs in child processes."""

import ctypes
import time
from contextlib import closing
from functools import partial

import torch
import torch.distributed as dist

from sgl_dsv4_pools import ConfigError
from sgl_dsv4_pools.bench.sharding_rank import ShardRank
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.kernels.scores import score_pages
from sgl_dsv4_pools.kernels.top_k import top_k_reference
from sgl_dsv4_pools.sharding import (
    Exchange,
    PeerError,
    Plane,
    QueryReplication,
    ShardedAttention,
    ShardGroup,
    Shards,
    select,
    transports,
)
from sgl_dsv4_pools.sharding.peer_memory import PeerMemory
from sgl_dsv4_pools.sharding.pools import ShardedPool, with_shards
from sgl_dsv4_pools.testing.rigs.indexer import selects_the_top
from sgl_dsv4_pools.testing.rigs.sharded_pools import RECORD_FIELDS, PoolPair, fields, fill_records
from support import host_ipc
from support.endpoints import EagerPrefill

SHAPE = ModelShape((4, 128, 0, 4))
HEADS, SCALE = 8, 512**-0.5


class HostPeerMemory(PeerMemory):
    """Shared host memory in CUDA IPC's place, so that a CPU runs both transports' logic."""

    def __init__(self, group, device, tensors):
        host_ipc.install()
        host_ipc.share_only(tensors)
        with host_ipc.SharedTensors():  # for the barrier's state
            super().__init__(group, device, tensors)

    def barrier(self, layer):
        self._group.wait_for_all()

    def copy(self, target, address):
        ctypes.memmove(target.data_ptr(), address, target.nbytes)

    def _synchronize(self):
        pass


def values_of(pages, records, slots):
    """The fp32 values of v4 records, worked out apart from SGLang's kernels."""
    at = slots // records, slots % records
    data, exponents = (field[at] for field in fields(pages, records, RECORD_FIELDS))
    scales = (2.0 ** (exponents[..., :7].float() - 127)).repeat_interleave(64, -1)
    fp8, bf16 = data[..., :448].contiguous(), data[..., 448:].contiguous()
    parts = fp8.view(torch.float8_e4m3fn).float() * scales, bf16.view(torch.bfloat16).float()
    return torch.cat(parts, -1)


def reference_attention(q, sources, sink):
    """`sources` are (pages, records a page, slots)."""
    values = torch.cat([values_of(p, n, slots.clamp(min=0)) for p, n, slots in sources], 1)
    absent = torch.cat([slots < 0 for _, _, slots in sources], 1)
    logits = (q.float() @ values.mT * SCALE).masked_fill(absent[:, None], -torch.inf)
    weights = torch.cat((logits, sink.expand(len(q), -1)[..., None]), 2).softmax(2)
    return weights[..., :-1] @ values


class CheckedShard(ShardRank):
    def start(self, world, block, requests, stripes, timeout_s=120):
        shards = Shards(world, block)
        self.pools = PoolPair(SHAPE, shards, self.rank, requests, stripes, self.device)
        self.group = ShardGroup(shards, self.groups[world], timeout_s)
        self.pool = self.pools.sharded

    def exchange(self, layers, capacity, transport):
        on_host = self.device == "cpu" and transport in ("direct", "copy-engine")
        transports.PeerMemory = HostPeerMemory if on_host else PeerMemory
        return closing(Exchange(self.group, layers, capacity, transport))

    def select(self, lengths, group, k, tied=False, **options):
        """Our keys, and the reference's over the replicated pool's scores."""
        self.queries = queries = self.pools.queries(lengths, group)
        if tied:
            queries.weights.zero_()
        keys = self.pool.get_index_k_with_scale_buffer(0)
        self.slots, chosen = select(self.group, queries, keys, k, **options)
        if self.rank:
            return chosen.tolist(), None
        whole = self.pools.replicated.get_index_k_with_scale_buffer(0)
        scores = torch.zeros(len(lengths), queries.page_table.shape[1] * 64, device=self.device)
        score_pages(queries, whole, 0, scores)
        if options:
            stripe = torch.arange(scores.shape[1], device=self.device) // (
                64 * self.group.shards.world
            )
            first = queries.lengths[::group].repeat_interleave(group)[:, None]
            recent = (first - options["recent_keys"]) // (64 * self.group.shards.world)
            scores[(stripe % options["stride"] > 0) & (stripe < recent)] = -torch.inf
        else:
            assert selects_the_top(queries, whole, self.slots)
        return chosen.tolist(), top_k_reference(scores, queries.lengths, k).tolist()

    def select_strided(self, lengths, stride, recent_keys):
        return self.select(lengths, 2, 32, stride=stride, recent_keys=recent_keys)

    def fetch_selected(self, transport):
        """Whether the bytes are right, and how many records the slab holds."""
        with self.exchange(self.pool.planes, self.slots.numel(), transport) as exchange:
            right = []
            for layer in (0, 3):
                planes, at = exchange.fetch(layer, self.slots)
                right.append(self.pools.holds(layer, self.slots, planes[0].pages, at))
            return all(right), int(at.max()) + 1 == len(self.slots[self.slots >= 0].unique())

    def attention_errors(self, layers, transport):
        """For each layer: the heads that this rank computed, and its error against fp32."""
        rows, device, shards = len(self.slots), self.device, self.group.shards
        replication = QueryReplication(SHAPE, shards, HEADS, layers)
        own = replication.own_heads(self.rank)
        q, sink = (
            torch.randn(rows, HEADS, 512, device=device).bfloat16(),
            torch.randn(HEADS).to(device),
        )
        window = self.pool.get_swa_raw_buffer(0)
        fill_records(window, 256)
        near = torch.randint(-100, 1024, (rows, 64), device=device).clamp(min=-1).int()
        near[0] = -1
        window_pages = window[:, : 256 * 584].view(self.pool.dtype).view(-1, 256, 1, 584)
        results = []
        with self.exchange(self.pool.planes, self.slots.numel(), transport) as exchange:
            attend = ShardedAttention(self.pool, self.group, exchange, replication)
            for layer, ratio in enumerate((*SHAPE.ratios, 0)):  # and a draft layer
                slots = {4: self.slots, 128: self.slots // 32, 0: None}[ratio]
                heads, sources = replication.heads(layer, self.rank), [(window, 256, near)]
                if ratio:
                    pages = self.pools.replicated.get_extra_key_buffer(layer)
                    sources.append((pages, 256 // ratio, slots))
                out = attend(
                    layer, q[:, heads], slots, SCALE, window=(window_pages, near), sink=sink[own]
                )
                wanted = reference_attention(q[:, own], sources, sink[own])
                results.append((len(heads), float((out - wanted).norm() / wanted.norm())))
        return results

    def _pattern(self, slots, plane, width, salt):
        column = torch.arange(width, device=self.device)
        return ((slots[:, None] * 7919 + column * 31 + plane * 101 + salt) % 251).byte()

    def fetch_planes(self, transport, widths, first_page=0, graph=False):
        """Each rank selects other records, which their owners rewrite between fetches."""
        shards, device, pages = self.group.shards, self.device, 3
        shapes = [(first_page + pages, 64 * width) for width in widths]
        planes = [
            Plane(torch.zeros(s, dtype=torch.uint8, device=device), s[1] // 64) for s in shapes
        ]
        local = torch.arange(first_page * 64, (first_page + pages) * 64, device=device)
        ours, first = shards.record(self.rank, local), first_page * 64 * shards.world
        torch.manual_seed(self.rank)
        draws = [torch.randint(pages * 64 * shards.world, (150,)) + first for _ in range(4)]
        draws[1] = shards.record(0, shards.local(draws[1]))  # all from one rank
        draws[2][:: 1 if self.rank else 2] = -1  # most ranks want nothing
        slots, salt, right = draws[0].to(device), torch.zeros((), device=device).long(), []

        def step():
            for index, plane in enumerate(planes):
                pattern = self._pattern(ours, index, plane.width, salt)
                plane.records[first_page:] = pattern.view(pages, 64, -1)
            return exchange.fetch(7, slots)

        with self.exchange({7: planes}, 150, transport) as exchange:
            fetched, at = step()
            if graph:
                with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                    fetched, at = step()
            for draw in draws * (10 if graph else 1):
                slots.copy_(draw), salt.add_(1)
                time.sleep(0.002 * (int(salt) % shards.world == self.rank))
                if graph:
                    captured.replay()
                    exchange.check()
                else:
                    fetched, at = step()
                right.append(torch.equal(at < 0, slots < 0))
                for index, plane in enumerate(fetched):
                    got = plane.records.flatten(0, 1)[at[at >= 0]]
                    wanted = self._pattern(slots[slots >= 0], index, plane.width, salt)
                    right.append(torch.equal(got, wanted))
        return all(right)

    def refusals(self, transport):
        """Each refusal's message; the exchange must serve a good selection after every one."""
        good, messages = torch.arange(100, device=self.device), []
        with self.exchange(self.pool.planes, 100, transport) as exchange:
            for layer, slots in ((0, good.repeat(2)), (1, good), (0, good << 30), (0, good - 2)):
                messages.append(self._message(exchange.fetch, layer, slots))
                planes, at = exchange.fetch(0, good)
                assert self.pools.holds(0, good, planes[0].pages, at)
        return [*messages, self._message(exchange.fetch, 0, good)]

    def set_up_refusals(self):
        transports.PeerMemory = PeerMemory
        pages = torch.zeros(2, 640, dtype=torch.uint8)
        queries = self.pools.queries([100], 1)
        keys, q = self.pool.get_index_k_with_scale_buffer(0), torch.ones(1, HEADS // 2, 512)
        replication = QueryReplication(SHAPE, self.group.shards, HEADS)
        attend = ShardedAttention(self.pool, self.group, None, replication)
        shifted = queries._replace(page_table=queries.page_table + 1)
        return [
            self._message(Exchange, self.group, self.pool.planes, 100 + self.rank),
            self._message(Exchange, self.group, {0: [Plane(pages, 11)]}, 100),
            self._message(Exchange, self.group, {0: [Plane(pages, 1)] * 4}, 100),
            self._message(Exchange, self.group, {0: [Plane(pages, 10)]}, 100, "direct"),
            self._message(select, self.group, shifted, keys, 16),
            self._message(select, self.group, queries, keys, 16 << self.rank),
            self._message(
                select, self.group, queries._replace(q=queries.q.mT.contiguous().mT), keys, 16
            ),
            self._message(select, self.group, queries, keys[:, :4352], 16),
            self._message(attend, 1, q, torch.full((1, 4), 1 << 20, device=self.device), SCALE),
        ]

    def open(self, transport, timeout_s):
        self.opened = self.exchange(self.pool.planes, 64, transport).thing
        self.fetch_or_fail(0)
        self.group.timeout_s = timeout_s

    def fetch_or_fail(self, layer):
        return self._message(self.opened.fetch, layer, torch.arange(64, device=self.device) * 2)

    def close(self):
        self.opened.close()

    def renew_group(self, world):
        self.groups[world] = dist.new_group(list(range(world)))

    def _message(self, call, *args):
        try:
            call(*args)
        except (ConfigError, PeerError) as error:
            return f"{type(error).__name__}: {error}"
        return None


class ShardedPrefill(EagerPrefill):
    def __init__(self, spec):
        self.shards = Shards(int(spec.variables["TEST_SHARDS"]))
        super().__init__(spec)
        self.kv.fill(spec.rank, self.shards.world)
        self.synchronize()

    def _pool_class(self):
        return partial(ShardedPool, shards=self.shards, shard_rank=self.spec.rank)

    def _manager_class(self):
        return with_shards(super()._manager_class(), self.pool)
