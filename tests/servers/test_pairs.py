import pytest
from support import SMALL
from support.servers import ON, TWO_RANKS, assert_answers_as_cold, check_live, start

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE

pytestmark = pytest.mark.servers
ACTIVE = "sglang:dsv4_pools_feature_active"


def gathered_bytes(pair):
    return pair.prefill.metric("sglang:dsv4_pools_handoff_bytes_total", 'path="gathered"')


@pytest.mark.slow
def test_a_stock_decode_gets_gathered_pages_and_any_flipped_bit_shows(cleanup, folder, cold):
    (flip := folder / "flip").touch()
    pair = start(cleanup, folder, "mooncake", [ON, f"{FLIP_FILE_VARIABLE}={flip}"], [])
    assert_answers_as_cold(pair, cold)
    assert gathered_bytes(pair) > 0
    assert pair.prefill.metric("sglang:dsv4_pools_handoff_seconds_count") == len(cold[0])
    assert pair.prefill.metric(ACTIVE, 'feature="gather"') == 1
    assert pair.prefill.metric(ACTIVE, 'feature="best-fit"') == 0
    assert pair.prefill.metric("sglang:kv_cache_memory_usage_gb") > 0
    assert pair.decode.metric("sglang:kv_cache_memory_usage_gb") == 0
    assert "dsv4_pools" not in pair.decode.request("GET", "/metrics")
    assert "] dsv4-pools" not in pair.decode.log + cold[1]

    (warning,) = check_live(pair).json["findings"]
    assert "decode publishes no cache layout" in warning["message"]

    layout = Layout(SMALL)
    prompt, answer = next(case for case in cold[0] if len(case[0]) == 255)  # too short to be cached
    for kind in sorted({entry.name for entry in (*layout.kv_entries, *layout.state_entries)}):
        flip.write_text(kind)
        tokens = pair.ask(prompt).tokens
        assert tokens[0] == answer[0], kind  # prefill read it unflipped
        assert tokens != answer, kind
    flip.write_text("")
    assert pair.ask(prompt).tokens == answer


@pytest.mark.slow
def test_tp2_prefill_to_dp_attention_decode(cleanup, folder, cold):
    two = [ON, TWO_RANKS, "--tp-size", "2"]
    pair = start(cleanup, folder, "mooncake", two, [*two, "--attn-dp-size", "2"])
    assert_answers_as_cold(pair, cold)
    for rank in (0, 1):
        assert pair.prefill.metric(ACTIVE, 'feature="gather"', f'tp_rank="{rank}"') == 1
        assert pair.decode.metric(ACTIVE, 'feature="best-fit"', f'dp_rank="{rank}"') == 1
    assert check_live(pair).json["findings"] == []
    assert pair.prefill.log.count("active: pools, handoff, gather") == 2
    assert gathered_bytes(pair) > 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nixl", "mooncake"])
def test_a_pipelined_prefill(cleanup, folder, cold, backend):
    pair = start(cleanup, folder, backend, [ON, TWO_RANKS, "--pp-size", "2"], [ON])
    assert_answers_as_cold(pair, cold)
