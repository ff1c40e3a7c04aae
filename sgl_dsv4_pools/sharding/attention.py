"""One layer's sparse attention over a sharded pool: by moving records, or by moving results."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.sharding_library import QueryReplication
from sgl_dsv4_pools.sharding.exchange import Exchange
from sgl_dsv4_pools.sharding.group import ShardGroup, is_capturing

if TYPE_CHECKING:  # it imports SGLang
    from sgl_dsv4_pools.sharding.pools import ShardedPool

_V4_RECORD_BYTES = 584

# (q [rows, heads, 512], pages [pages, records a page, 1, bytes], indices [rows, k], scale)
# -> (out [rows, heads, 512], log-sum-exp [rows, heads])
Kernel = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, float], tuple[torch.Tensor, torch.Tensor]
]


def sglang_attention(
    q: torch.Tensor, pages: torch.Tensor, indices: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """SGLang's portable sparse decode, for the v4 record format: Triton, or torch on a CPU."""
    if pages.shape[-1] != _V4_RECORD_BYTES:
        raise ConfigError("the default kernel reads the v4 record format alone. Pass a kernel.")
    if q.is_cuda:
        from sglang.kernels.ops.attention.flash_mla_sm120_triton import (
            flash_mla_sparse_decode_triton as run,
        )
    else:
        from sglang.kernels.ops.attention.flash_mla_sm120 import _sm120_sparse_decode_fwd as run
    out, lse = run(q[:, None], pages, indices[:, None], None, None, q.shape[-1], scale)
    return out[:, 0], lse[:, :, 0]


class ShardedAttention:
    """`exchange` may be None if every c4 layer replicates queries."""

    def __init__(
        self,
        pool: "ShardedPool",
        group: ShardGroup,
        exchange: Exchange | None,
        replication: QueryReplication,
        kernel: Kernel = sglang_attention,
    ) -> None:
        if (pool.shards, pool.shard_rank) != (group.shards, group.rank):
            raise ConfigError(
                f"the pool is rank {pool.shard_rank} of {pool.shards}, "
                f"but the group has it as rank {group.rank} of {group.shards}"
            )
        if replication.shards != group.shards:
            raise ConfigError(f"the replication is for {replication.shards}, not {group.shards}")
        group.require_same("the layers that replicate queries", sorted(replication.layers))
        self._pool, self._group, self._exchange = pool, group, exchange
        self._replication, self._kernel = replication, kernel

    def __call__(
        self,
        layer: int,
        q: torch.Tensor,
        slots: torch.Tensor | None,
        scale: float,
        *,
        window: tuple[torch.Tensor, torch.Tensor] | None = None,
        sink: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The output of this rank's own heads, [rows, heads, 512].

        `q` holds `replication.heads(layer, rank)`. `slots` are the compressed records to attend
        to, as in a replicated pool; `window` is the kernel's pages and indices for
        sliding-window attention; `sink` has a logit for each own head.
        """
        heads = self._replication.heads(layer, self._group.rank)
        if q.shape[1] != len(heads):
            raise ConfigError(f"layer {layer} takes {len(heads)} query heads, got {q.shape[1]}")
        parts = [] if slots is None else [self._compressed(layer, q, slots, scale)]
        if window is not None:
            own = self._replication.own_heads(self._group.rank)
            own_q = q[:, own.start - heads.start : own.stop - heads.start].contiguous()
            parts.append(self._partial(own_q, *window, scale)[None])
        if not parts:
            raise ConfigError("there is nothing to attend to. Pass slots, a window, or both.")
        return merge_partials(torch.cat(parts), sink).to(q.dtype)

    def _compressed(
        self, layer: int, q: torch.Tensor, slots: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """[parts, rows, own heads, 513]"""
        pool, group = self._pool, self._group
        if layer in pool.planes and layer not in self._replication.layers:
            if self._exchange is None:
                raise ConfigError(f"layer {layer} does not replicate queries. Pass an exchange.")
            planes, indices = self._exchange.fetch(layer, slots)
            return self._partial(q, pool.as_pages(layer, planes[0].pages), indices, scale)[None]
        if not is_capturing(q):
            self._require_held(layer, slots)
        partial = self._partial(q, pool.as_pages(layer), pool.local_slots(layer, slots), scale)
        if layer not in self._replication.layers:
            return partial[None]
        if not is_capturing(q):
            group.require_same_sizes("the layer and its rows", layer, len(q))
        by_rank = partial.unflatten(1, (group.shards.world, -1)).transpose(0, 1)
        return group.all_to_all(by_rank)

    def _require_held(self, layer: int, slots: torch.Tensor) -> None:
        pool = self._pool
        held = pool.addressed_pages * pool.shards.world * pool.get_extra_key_page_size(layer)
        if ((slots < -1) | (slots >= held)).any():
            raise ConfigError(f"a selection named a slot outside the pool's {held:,}")

    def _partial(
        self, q: torch.Tensor, pages: torch.Tensor, indices: torch.Tensor, scale: float
    ) -> torch.Tensor:
        return partial_of(*self._kernel(q, pages, indices, scale), indices)


def partial_of(out: torch.Tensor, lse: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Each head's output in fp32, followed by its log-sum-exp."""
    empty = (indices < 0).all(1)[:, None, None]  # kernels differ in what they return there
    out, lse = out.float().masked_fill(empty, 0), lse[..., None].masked_fill(empty, -torch.inf)
    return torch.cat((out, lse), 2)


def merge_partials(parts: torch.Tensor, sink: torch.Tensor | None) -> torch.Tensor:
    """One softmax over several `partial_of`, stacked, and the sink's logits."""
    outs, lses = parts[..., :-1], parts[..., -1]
    total = lses.logsumexp(0)
    if sink is not None:
        total = torch.logaddexp(total, sink.float())
    weights = (lses - total.masked_fill(total == -torch.inf, 0)).exp()
    return (outs * weights[..., None]).sum(0)
