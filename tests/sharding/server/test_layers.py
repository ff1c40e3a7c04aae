"""Through SGLang's own `forward_c4_indexer`: shards select and read what a replicated pool does."""

import pytest
import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from support.connectors import DEVICE

from sgl_dsv4_pools.indexer import backend as indexer
from sgl_dsv4_pools.testing.rigs.indexer import StubBackend, hook_forward
from sgl_dsv4_pools.testing.rigs.runtime import publish_settings
from sgl_dsv4_pools.testing.rigs.sharded_backend import attended, pages_of, shards_of
from sgl_dsv4_pools.testing.rigs.sharded_pools import RECORD_FIELDS, fields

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
