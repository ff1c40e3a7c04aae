"""Through SGLang's own `forward_c4_indexer`: shards select and read what a replicated pool does."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from support.connectors import DEVICE

from sgl_dsv4_pools.bench.indexer_stub import StubBackend, hook_forward
from sgl_dsv4_pools.bench.runtime import publish_settings
from sgl_dsv4_pools.bench.sharding_twins import RECORD_FIELDS, fields, fill_records
from sgl_dsv4_pools.bench.split_stub import attended, pages_of, shards_of
from sgl_dsv4_pools.geometry.split import PageShard
from sgl_dsv4_pools.indexer import backend as indexer
from sgl_dsv4_pools.kernels.top_k import slots_reference
from sgl_dsv4_pools.sharding.attention import merge_partials, partial_of, sglang_attention
from sgl_dsv4_pools.split.queries import attend_in_place, own_places

CAP = 4 << 20
LENGTHS = [1500, 20, 771]


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    hook_forward()
    publish_settings(DEVICE)
    torch.manual_seed(0)
    if DEVICE == "cpu":
        monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
    monkeypatch.setattr(indexer, "full_scores_bytes", lambda *_: 1 << 40)


def replicated(mode, new, layers=1):
    whole = StubBackend(DEVICE, 3, 1536, 2048, layers=layers, k=64, verify_rows=4)
    for layer in range(layers):
        pages_of(whole.token_to_kv_pool, "c4", layer).random_(256)
    whole.set_batch(mode, LENGTHS, [new] * 3)
    whole.q[1:3] = whole.q[0]  # so that a request's rows select the same records
    whole.weights[1:3] = whole.weights[0]
    whole.use_ours(CAP)
    whole.keys = torch.empty_like(whole.slots)
    whole.build_metadata()
    return whole


def records(pages, slots):
    parts = [part[slots // 64, slots % 64] for part in fields(pages, 64, RECORD_FIELDS)]
    return torch.cat(parts, -1) * (slots >= 0)[..., None]


def in_key_order(backend):
    order = backend.keys.masked_fill(backend.keys < 0, 1 << 30).argsort()
    return backend.slots.gather(1, order).long()


def assert_reads_as(whole, shards, layer):
    wanted = records(pages_of(whole.token_to_kv_pool, "c4", layer), in_key_order(whole))
    for shard in shards:
        if layer == 0:
            shard.build_metadata()
        shard.run_layer(layer)
    for shard in shards:
        slab, is_prefill = attended(shard, layer), shard._batch.forward_mode == ForwardMode.EXTEND
        places = in_key_order(shard) if is_prefill else shard.slots.long()
        assert torch.equal(records(slab, places), wanted)


@pytest.mark.parametrize(
    ("mode", "new", "world"),
    [(ForwardMode.TARGET_VERIFY, 4, 3), (ForwardMode.DECODE, 1, 2), (ForwardMode.EXTEND, 3, 2)],
)
def test_attention_finds_the_replicated_records_in_the_same_order(mode, new, world):
    whole = replicated(mode, new, layers=2)
    shards = shards_of(whole, world, CAP)
    for layer in range(2):
        whole.run_layer(layer)
        assert_reads_as(whole, shards, layer)
    if mode == ForwardMode.TARGET_VERIFY:
        assert torch.equal(shards[0].slots[1], shards[0].slots[0])  # they moved once


def test_one_rank_may_own_every_page():
    whole = replicated(ForwardMode.DECODE, 1)
    pages = 1 + 2 * torch.arange(6, device=DEVICE)
    whole.req_to_token[:, :1536] = (pages[:, None] * 256 + torch.arange(256).to(DEVICE)).flatten()
    whole.build_metadata()
    whole.run_layer()
    assert_reads_as(whole, shards_of(whole, 2, CAP), 0)


def test_with_a_stride_a_layer_reads_its_own_records_at_the_last_keys():
    whole = replicated(ForwardMode.DECODE, 1, layers=2)
    shards = shards_of(whole, 2, CAP, stride=2)
    whole.run_layer(0)
    for layer in range(2):
        assert_reads_as(whole, shards, layer)


def test_replicated_queries_give_one_ranks_attention_up_to_rounding():
    world, heads, barrier, posted = 2, 8, Barrier(2), {}
    pages, window = torch.zeros((2, 9, 64 * 584), dtype=torch.uint8)
    for buffer in (pages, window):
        fill_records(buffer, 64)
    q, sink = torch.randn(3, 1, world * heads, 512).bfloat16(), torch.randn(world * heads)
    slots = slots_reference(torch.arange(64).repeat(3, 1) * 5, torch.arange(1, 9).repeat(3, 1))
    slots[2, 3:] = -1  # all on one rank
    near = torch.arange(64, 128, dtype=torch.int32).repeat(3, 1)

    def shaped(buffer):
        return buffer.view(torch.float8_e4m3fn).view(-1, 64, 1, 584)

    def kernel(q, k_cache, indices, **_):
        out, lse = sglang_attention(q[:, 0], k_cache, indices[:, 0].int(), 0.05)
        return out[:, None], lse[..., None]

    def rank_output(rank):
        def everyones(tensor):
            posted[rank] = tensor
            barrier.wait()
            parts = [posted[at] for at in range(world)]
            barrier.wait()
            return parts

        group = SimpleNamespace(
            all_gather=lambda x, dim: torch.cat(everyones(x), dim),
            all_to_all_single=lambda out, x: out.copy_(torch.stack(everyones(x))[:, rank]),
        )
        shard, own = PageShard(rank, world), slice(rank * heads, (rank + 1) * heads)
        ids, held = torch.arange(1, 9), torch.zeros_like(pages)
        held[shard.local(ids[shard.owns(ids)])] = pages[ids[shard.owns(ids)]]
        call = {
            "q": torch.nn.functional.pad(q[:, :, own], (0, 0, 0, heads)),
            "attn_sink": sink[own],
        }
        call |= {"k_cache": shaped(window), "indices": near[:, None], "extra_k_cache": shaped(held)}
        call["extra_indices_in_kvcache"] = own_places(slots, shard)[:, None]
        return attend_in_place(kernel, object, group, heads, **call)[0][:, 0, :heads]

    with ThreadPoolExecutor(world) as ranks:
        got = torch.cat(list(ranks.map(rank_output, range(world))), 1)
    parts = [
        partial_of(*sglang_attention(q[:, 0], shaped(buffer), at.int(), 0.05), at)
        for buffer, at in ((pages, slots), (window, near))
    ]
    wanted = merge_partials(torch.stack(parts), sink)
    assert (got - wanted).norm() < 0.01 * wanted.norm()
