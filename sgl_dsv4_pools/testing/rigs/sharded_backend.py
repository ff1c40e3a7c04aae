"""A replicated backend's keys and records, dealt to the shards of a server in one process."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES, ExchangeSizes, PageShard
from sgl_dsv4_pools.indexer.hooks import OURS
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.sharding.server.layers import ShardedLayers
from sgl_dsv4_pools.sharding.server.peers import Connect, MappedPages
from sgl_dsv4_pools.sharding.server.pool import PageShardPool
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.indexer import StubBackend


class _InTurn:
    """In place of mapped memory. The caller takes every rank through one step before the next."""

    def __init__(self, addresses: list[list[int]], device: torch.device) -> None:
        self.addresses, self._count = addresses, torch.zeros(1, dtype=torch.int64, device=device)
        self.barrier_count_at = self._count.data_ptr()

    def barrier(self, layer: int) -> None:
        self._count += 1


def shards_of(
    whole: StubBackend,
    world: int,
    cap_bytes: int,
    connect: Connect | None = None,
    **options: Any,
) -> list[StubBackend]:
    """After `whole.set_batch`. `options` are those of `ShardedLayers`."""
    source, device = whole.token_to_kv_pool, whole.req_to_token.device
    requests, drafts = len(whole.req_to_token), whole.speculative_num_draft_tokens or 0
    sizes = ExchangeSizes.of(world, requests, drafts, whole.index_topk, whole.max_kv_len, 0)
    tokens = (source.addressed_pages - 1) * LOGICAL_PAGE_TOKENS
    pools, ids = [], torch.arange(1, source.addressed_pages, device=device)
    for shard in (PageShard(rank, world) for rank in range(world)):
        pool = runtime.build_pool(PageShardPool.of(shard), source.layout.model, tokens, device.type)
        own = ids[shard.owns(ids)]
        for name, layer in product(SHARDED_ENTRIES, pool.c4_layers):
            pool.own_pages(name, layer)[shard.local(own)] = pages_of(source, name, layer)[own]
        pools.append(pool)
    addresses: list[list[int]] = [[] for _ in range(world)]
    all_known = threading.Barrier(world)

    def peers_of(pool: PageShardPool) -> MappedPages:
        def in_turn(tensors: list[torch.Tensor]) -> Any:
            addresses[pool.shard.rank] = [tensor.data_ptr() for tensor in tensors]
            all_known.wait()
            return _InTurn(addresses, device)

        return MappedPages(pool, sizes, connect or in_turn)

    with ThreadPoolExecutor(world) as threads:
        peers = list(threads.map(peers_of, pools))
    backends = [copy.copy(whole) for _ in pools]
    for backend, pool, mapped in zip(backends, pools, peers, strict=True):
        backend.token_to_kv_pool, backend.slots = pool, torch.empty_like(whole.slots)
        backend.keys = None if whole.keys is None else torch.empty_like(whole.keys)
        backend.sparse_prefill_kv_buffer = SimpleNamespace(forget_head=lambda: None)
        backend.use_ours(cap_bytes)
        setattr(backend, OURS, ShardedLayers(pool, mapped, getattr(backend, OURS), **options))
    return backends


def pages_of(pool: TokenToKVPool, name: str, layer: int) -> torch.Tensor:
    """As SGLang finds them."""
    find = pool.get_extra_key_buffer if name == "c4" else pool.get_index_k_with_scale_buffer
    return find(layer).view(torch.uint8)


def attended(backend: StubBackend, layer: int) -> torch.Tensor:
    """The pages that attention would read, at `backend.slots`."""
    with getattr(backend, OURS).attending(backend, SimpleNamespace(layer_id=layer), backend._batch):
        return pages_of(backend.token_to_kv_pool, "c4", layer)
