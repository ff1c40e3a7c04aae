"""Query replication: each rank attends to its own records for all heads, and no record moves."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.sharding.attention import merge_partials, partial_of


class AttentionGroup(Protocol):
    """SGLang's attention-TP group."""

    def all_gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor: ...
    def all_to_all_single(self, out: torch.Tensor, tensor: torch.Tensor) -> None: ...


def own_places(slots: torch.Tensor, shard: PageShard) -> torch.Tensor:
    """Where this rank keeps a replicated pool's `slots`; -1 where it does not."""
    is_absent = (slots < 0) | ~shard.owns(slots // PAGE_KEYS)
    return shard.local_slots(slots).masked_fill(is_absent, -1)


def attend_in_place(
    kernel: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    new_schedule: Callable[[], object],
    group: AttentionGroup,
    heads: int,
    **call: Any,
) -> tuple[torch.Tensor]:
    """Takes FlashMLA's arguments, of whose query heads the first `heads` are real."""
    q, pages, places = call.pop("q"), call["extra_k_cache"], call["extra_indices_in_kvcache"]
    sink, swa_indices = call["attn_sink"], call["indices"]
    call = {name: value for name, value in call.items() if not name.startswith("extra_")}

    def partial(q: torch.Tensor, indices: torch.Tensor, **more: object) -> torch.Tensor:
        more |= {"indices": indices, "attn_sink": None, "tile_scheduler_metadata": new_schedule()}
        out, lse = kernel(q=q, **(call | more))
        return partial_of(out[:, 0], lse[:, :, 0], indices[:, 0])

    every_q = group.all_gather(q[:, :, :heads].contiguous(), dim=2)
    ours = partial(every_q, places, k_cache=pages, topk_length=None)
    ours = ours.unflatten(1, (-1, heads)).transpose(0, 1).contiguous()
    theirs = torch.empty_like(ours)
    group.all_to_all_single(theirs.view(-1), ours.view(-1))  # in a graph, SGLang takes only flat
    parts = torch.cat((theirs, partial(q, swa_indices)[None, :, :heads]))
    out = q.new_zeros(q.shape)
    out[:, 0, :heads] = merge_partials(parts, sink[:heads])
    return (out,)
