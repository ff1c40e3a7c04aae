"""Replicated queries: with FlashMLA on a GPU, and SGLang's portable kernel on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch
from support.connectors import DEVICE

from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.kernels.top_k import slots_reference
from sgl_dsv4_pools.sharding.attention import merge_partials, partial_of, sglang_attention
from sgl_dsv4_pools.sharding.server.queries import attend_in_place, own_places
from sgl_dsv4_pools.testing.rigs.sharded_pools import fill_records

WORLD, HEADS, SCALE = 2, 32, 0.05


class ThreadGroup:
    def __init__(self, rank, barrier, posted):
        self._rank, self._barrier, self._posted = rank, barrier, posted

    def all_gather(self, tensor, dim):
        return torch.cat(self._everyones(tensor), dim)

    def all_to_all_single(self, out, tensor):
        """It splits by elements, as SGLang's does while a CUDA graph is captured."""
        size = tensor.numel() // WORLD
        parts = [each.narrow(0, self._rank * size, size) for each in self._everyones(tensor)]
        out.copy_(torch.cat(parts))

    def _everyones(self, tensor):
        self._posted[self._rank] = tensor
        self._barrier.wait()
        parts = [self._posted[at] for at in range(WORLD)]
        self._barrier.wait()
        return parts


def portable(q, k_cache, indices, attn_sink, extra_k_cache=None, **more):
    if extra_k_cache is None:
        out, lse = sglang_attention(q[:, 0], k_cache, indices[:, 0], SCALE)
        return out[:, None], lse[..., None]
    parts = [
        partial_of(*sglang_attention(q[:, 0], pages, at[:, 0], SCALE), at[:, 0])
        for pages, at in ((k_cache, indices), (extra_k_cache, more["extra_indices_in_kvcache"]))
    ]
    return (merge_partials(torch.stack(parts), attn_sink)[:, None],)


def kernel_and_schedules():
    if DEVICE == "cpu":
        return portable, object
    from sglang.kernels.ops.attention.flash_mla_interface import flash_mla_with_kvcache
    from sglang.srt.layers.attention.deepseek_v4_backend import _create_flashmla_metadata

    return flash_mla_with_kvcache, _create_flashmla_metadata


def shaped(buffer):
    return buffer[:, : 64 * 584].view(torch.float8_e4m3fn).unflatten(1, (64, 1, 584))


def test_they_give_one_ranks_attention_up_to_rounding():
    torch.manual_seed(0)
    kernel, new_schedule = kernel_and_schedules()
    with torch.device(DEVICE):
        pages, swa = (torch.zeros((9, 37440), dtype=torch.uint8) for _ in range(2))
        q = torch.randn(3, 1, WORLD * HEADS, 512).bfloat16()
        sink, ids = 4 + torch.randn(WORLD * HEADS), torch.arange(1, 9)
        slots = slots_reference(torch.arange(64).repeat(3, 1) * 5, ids.repeat(3, 1)).int()
        near = torch.arange(64, 128, dtype=torch.int32).repeat(3, 1)
    slots[2, 3:] = -1  # all on one rank
    for buffer in (pages, swa):
        fill_records(buffer, 64)
    call = {"k_cache": shaped(swa), "indices": near[:, None], "softmax_scale": SCALE}
    call |= {"head_dim_v": 512, "block_table": None, "cache_seqlens": None, "is_fp8_kvcache": True}
    barrier, posted = Barrier(WORLD, timeout=120), {}

    def over(q, sink, pages, slots):
        extra = {"extra_k_cache": shaped(pages), "extra_indices_in_kvcache": slots[:, None]}
        return call | extra | {"q": q, "attn_sink": sink}

    def rank_output(rank):
        shard, own = PageShard(rank, WORLD), slice(rank * HEADS, (rank + 1) * HEADS)
        held = torch.zeros_like(pages)
        held[shard.local(ids[shard.owns(ids)])] = pages[ids[shard.owns(ids)]]
        padded = torch.nn.functional.pad(q[:, :, own], (0, 0, 0, HEADS))
        ours = over(padded, sink[own], held, own_places(slots, shard))
        group = ThreadGroup(rank, barrier, posted)
        return attend_in_place(kernel, new_schedule, group, HEADS, **ours)[0][:, 0, :HEADS]

    whole = kernel(**over(q, sink, pages, slots), tile_scheduler_metadata=new_schedule())
    wanted = whole[0][:, 0].float()
    with ThreadPoolExecutor(WORLD) as ranks:
        got = torch.cat(list(ranks.map(rank_output, range(WORLD))), 1)
    assert (got - wanted).norm() < 0.01 * wanted.norm()
