"""Both ends of a transfer must digest the same entries, however each keeps them."""

import pytest
import torch
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from support import V41
from support.servers import DSPARK

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.testing.rigs.runtime import build_pool, publish_settings
from sgl_dsv4_pools.verify.digests import digests, entry_rows, request_items

SPECULATING = [DSPARK, "--speculative-num-draft-tokens=6"]
REPLAY = ["--enable-encoder-swa-bounded-replay", "--chunked-prefill-size=512"]
ROW, TOKENS = 2, 601


def with_draft(flags, **target_options):
    publish_settings("cpu", [*SPECULATING, *flags])
    options = {"online_mtp_max_draft_tokens": 6}
    pool = build_pool(TokenToKVPool, V41, 2048, "cpu", **options, **target_options)
    stages = ModelShape((0, 0, 0))
    pool.draft = build_pool(TokenToKVPool, stages, 2048, "cpu", is_draft_worker=True, **options)
    if pool.request_window is None:
        pool.register_mapping(torch.arange(2048))
    return pool, request_items(pool, torch.arange(256, 256 + TOKENS), ROW, 0)


@pytest.mark.parametrize("flags", [[], REPLAY], ids=["paged", "encoder-replay"])
@pytest.mark.parametrize("kv_layout", ["v4", "v41"])  # the draft's is V4's
def test_what_was_sent_has_the_same_digests_on_decode(flags, kv_layout):
    prefill, sent = with_draft(flags, kv_layout=kv_layout)
    decode, received = with_draft([], kv_layout=kv_layout)
    for (entry, source), (_, target) in zip(entry_rows(prefill), entry_rows(decode), strict=True):
        target[received[entry.component]] = source.random_()[sent[entry.component]]
    ours = digests(prefill, sent)
    assert list(ours.items()) == list(digests(decode, received).items())
    assert {"window/6", "c2_state/1", "draft_window/2"} <= set(ours)


def test_a_draft_ring_is_registered_as_sglang_does():
    publish_settings("cpu", [*SPECULATING, *REPLAY])
    theirs, ours = (
        build_pool(pool_class, ModelShape((0, 0, 0)), 2048, "cpu", is_draft_worker=True)
        for pool_class in (DeepSeekV4TokenToKVPool, TokenToKVPool)
    )
    assert ours.swa_req_ring_size
    assert ours.get_state_buf_infos()[1:] == theirs.get_state_buf_infos()[1:]
