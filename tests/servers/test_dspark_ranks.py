"""DSpark on servers of two ranks. The draft's rows must come with every hit and transfer."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SMALL, V41
from support.connectors import DEVICE
from support.servers import (
    DP2,
    DSPARK,
    ON,
    RETRACTING,
    TP2,
    TWO_RANKS,
    assert_answers_as_cold,
    assert_conversations_return,
    serving,
    start,
)

from sgl_dsv4_pools.testing.pair import cold_answer, generate_body, prompts, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import write_model

pytestmark = [
    pytest.mark.servers,
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE == "cuda", reason="a device a rank"),
]
DP_DSPARK = [*DP2, DSPARK, "--enable-dp-lm-head"]
TIER = ["--enable-hierarchical-cache", "--hicache-ratio=4", "--hicache-write-policy=write_back"]
TIER += ["--max-total-tokens=6144", "--swa-full-tokens-ratio=0.9", "--enable-metrics"]
# So few tokens follow its last whole page that the draft reads rows which came with the hit.
PROMPT, HIT_TOKENS = random_tokens(1300, random.Random(0)), 1280


@pytest.fixture(scope="module", params=[V41, SMALL], ids=["v41", "v4"])
def model(request, tmp_path_factory):
    """A shape, its folder, and prompts with a cold stock server's answers, `PROMPT` first."""
    folder = tmp_path_factory.mktemp("dspark")
    write_model(folder / "model", request.param)
    with Server("cold", folder, ["--disable-radix-cache"]) as single:
        wait_until_ready(single)
        cold = [(prompt, cold_answer(single, prompt)) for prompt in (PROMPT, *prompts())]
    return request.param, folder, cold


def hit_tokens(server, source):
    return server.metric("sglang:dsv4_pools_host_hit_tokens_total", f'source="{source}"')


def ask(server, rank):
    reply = server.generate(generate_body(PROMPT) | {"routed_dp_rank": rank}, 120)
    return reply["output_ids"], reply["meta_info"]["cached_tokens"]


def test_hits_from_a_neighbour_and_after_a_restart(model, host_dir):
    shape, folder, [(_, answer), *_] = model
    words = [*serving(folder / "weights", 0, shape), *TIER, *DP_DSPARK]
    words.append(f"--dsv4-pools-host-dir={host_dir}")
    with Server("first", folder, words) as server:
        wait_until_ready(server)
        assert [ask(server, 0), ask(server, 1)] == [(answer, 0), (answer, HIT_TOKENS)]
        assert hit_tokens(server, "neighbour") == HIT_TOKENS
        server.stop_gently()
    with Server("second", folder, words) as server:
        wait_until_ready(server)
        assert ask(server, 0) == (answer, HIT_TOKENS)
        assert hit_tokens(server, "earlier_run") == HIT_TOKENS


def test_a_tier_that_was_left_without_the_draft_gives_no_hit(model, host_dir):
    shape, folder, [(_, answer), *_] = model
    words = [*serving(folder / "weights", 0, shape), *TIER, f"--dsv4-pools-host-dir={host_dir}"]
    for more in ([], [DSPARK]):
        with Server("single", folder, [*words, *more]) as server:
            wait_until_ready(server)
            assert ask(server, None) == (answer, 0)
            server.stop_gently()


def test_a_conversation_returns_to_its_prefill_rank(model, cleanup):
    _, folder, cold = model
    prefill = [ON, *DP_DSPARK, "--max-total-tokens=65536"]
    pair = start(cleanup, folder, "mooncake", prefill, [ON, DSPARK])
    assert_conversations_return(pair, random.Random(1))
    assert_answers_as_cold(pair, [cold[:10]])


def test_tp_replicas_share_a_host_tier_and_a_retracted_request(model, cleanup):
    _, folder, cold = model
    both = [*TP2, DSPARK, "--disaggregation-enable-kv-checksum"]
    prefill = [*both, "--enable-hierarchical-cache", "--hicache-ratio=8", "--max-total-tokens=5120"]
    retracting = [*RETRACTING, "SGLANG_TEST_RETRACT_INTERVAL=2"]  # the answers take few steps
    pair = start(cleanup, folder, "mooncake", prefill, [*both, *retracting])
    assert_answers_as_cold(pair, [cold])
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    bodies = [generate_body(prompt, new_tokens=30) for prompt, _ in cold[3:7]]

    def answer(body):
        return pair.replies(body)[1]["output_ids"]

    alone = list(map(answer, bodies))
    with ThreadPoolExecutor(len(bodies)) as clients:
        assert list(clients.map(answer, bodies)) == alone
    assert pair.decode.metric("sglang:dsv4_pools_retractions_total", 'outcome="resumed"') > 0


def test_a_pipelined_prefill(model, cleanup):
    shape, folder, cold = model
    if shape is V41:
        pytest.skip("SGLang does not pipeline V4.1")
    prefill = [ON, DSPARK, "--pp-size=2", TWO_RANKS]
    assert_answers_as_cold(start(cleanup, folder, "mooncake", prefill, [ON, DSPARK]), [cold[:10]])
