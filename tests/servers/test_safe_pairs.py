"""Pairing through real servers."""

import re

import pytest
from support.connectors import eventually
from support.servers import ON, TWO_RANKS, assert_answers_as_cold, check_live, is_ready, start

from sgl_dsv4_pools.testing.pair import generate_body
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import wait_until_ready

pytestmark = pytest.mark.servers


@pytest.mark.parametrize(
    ("backend", "setting", "word"),
    [
        ("nixl", "SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16", "dtype"),
        pytest.param(
            "mooncake", "SGLANG_OPT_USE_ONLINE_COMPRESS=1", "online", marks=pytest.mark.slow
        ),
    ],
)
def test_a_mismatch_is_an_error_twice_in_a_row(cleanup, folder, backend, setting, word):
    pair = start(cleanup, folder, backend, [ON, setting], [ON])
    (error,) = check_live(pair).findings("error")
    assert word in error["message"]
    for _ in range(2):
        for reply in pair.submit(generate_body([5] * 300), timeout_s=5):
            with pytest.raises(RunFailed, match=f"HTTP 500.*{word}.*{setting.partition('=')[0]}"):
                reply.result()
    for server in (pair.prefill, pair.decode):
        assert server.metric("sglang:dsv4_pools_failed_handoffs_total", 'cause="layout"') >= 2
        assert server.metric("sglang:dsv4_pools_ready") == 0
        with pytest.raises(RunFailed, match=f"HTTP 503.*{word}"):
            server.request("GET", "/dsv4_pools/ready")
    assert pair.decode.metric("sglang:dsv4_pools_refused_peers_total", 'cause="layout"') == 1
    assert all(word in server.log.partition("refus")[2] for server in (pair.prefill, pair.decode))
    # Decode is ready once it has another prefill, and the odd prefill once that decode is gone.
    matching = pair.with_prefill("matching", [ON])
    wait_until_ready(matching.prefill)
    matching.ask([5] * 300)
    assert [is_ready(server) for server in (pair.prefill, pair.decode)] == [False, True]
    layouts = [layout_of(server) for server in (pair.prefill, matching.prefill, pair.decode)]
    assert layouts[0] != layouts[1] == layouts[2]
    pair.decode.stop()
    assert eventually(lambda: is_ready(pair.prefill))


def layout_of(server):
    return re.search(r'dsv4_pools_peers{.*layout="(\w+)"', server.request("GET", "/metrics"))[1]


@pytest.mark.slow
def test_a_mismatch_stays_unready_without_traffic(cleanup, folder):
    pair = start(cleanup, folder, "mooncake", [ON, "SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16"], [ON])
    assert all(reply.exception() for reply in pair.submit(generate_body([5] * 300)))
    assert not eventually(lambda: is_ready(pair.prefill) or is_ready(pair.decode), 70)
    pair.prefill.stop()
    assert eventually(lambda: is_ready(pair.decode))


@pytest.mark.slow
def test_a_decode_stays_ready_while_its_only_matching_prefill_restarts(cleanup, folder):
    pair = start(cleanup, folder, "mooncake", [ON], [ON])
    odd = pair.with_prefill("odd", [ON, "SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16"])
    wait_until_ready(odd.prefill)
    pair.ask([5] * 300)
    assert all(reply.exception() for reply in odd.submit(generate_body([5] * 300)))
    assert not eventually(lambda: is_ready(odd.prefill) or not is_ready(pair.decode), 62)
    pair.prefill.stop()
    matching = "sglang:dsv4_pools_peers", 'state="matching"'
    assert eventually(lambda: pair.decode.metric(*matching) == 0, 30)
    assert (is_ready(odd.prefill), is_ready(pair.decode)) == (False, True)


@pytest.mark.slow
def test_cp_shards_send_pages_just_loaded_from_hicache(cleanup, folder, cold):
    sharded = ["SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER=1", "--tp-size=2", "--attn-cp-size=2"]
    hicache = [
        *("--enable-hierarchical-cache", "--hicache-ratio=4", "--max-total-tokens=4096"),
        *("--hicache-io-backend=direct", "--hicache-mem-layout=layer_first"),
        "--swa-full-tokens-ratio=0.9",
    ]
    pair = start(cleanup, folder, "mooncake", [ON, TWO_RANKS, *sharded, *hicache], [ON])
    assert_answers_as_cold(pair, cold)
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    assert check_live(pair).json["findings"] == []
    for rank in (0, 1):
        assert pair.prefill.metric("sglang:dsv4_pools_handoff_bytes_total", f'tp_rank="{rank}"') > 0
