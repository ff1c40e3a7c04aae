"""One decode behind two prefills that differ from it, pause and freeze."""

import json
import random
import signal
import time
from concurrent.futures import wait
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from support.connectors import DEVICE, eventually
from support.servers import (
    DP2,
    abort,
    administer,
    checkpoint,
    holds_no_page,
    serving,
    update_weights,
)

from sgl_dsv4_pools.testing.pair import Pair, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import wait_until_ready

pytestmark = [pytest.mark.servers, pytest.mark.skipif(DEVICE == "cuda", reason="a device a rank")]
RNG = random.Random(0)
SOON_S = 20


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Both prefills have a shorter context than decode. `dp` refuses, and `cutting` truncates."""
    folder = tmp_path_factory.mktemp("fleet")
    common = [*serving(folder / "weights", 0), "SGLANG_DISAGGREGATION_WAITING_TIMEOUT=100000"]
    short = [*common, "--context-length=2000"]
    with ExitStack() as cleanup:
        prefill = [*short, *DP2, "--load-balance-method=round_robin"]
        decode = [*common, "--disaggregation-decode-enable-radix-cache"]
        decode.append("SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT=3")
        dp = Pair(cleanup, folder, "mooncake", prefill, decode)
        cutting = dp.with_prefill("cutting", [*short, "--allow-auto-truncate", "CXX=/nowhere"])
        wait_until_ready(dp.prefill, cutting.prefill, dp.decode)
        for _ in range(2):
            dp.ask(random_tokens(10, RNG))
        yield SimpleNamespace(dp=dp, cutting=cutting, decode=dp.decode)


def assert_nothing_is_held(*servers):
    assert eventually(lambda: all(map(holds_no_page, servers)), 30)


def test_the_only_prefill_that_decode_knows_may_take_every_slot(fleet):
    """It runs first, before decode has met the other. Decode has eight metadata rows."""
    pair, named = fleet.dp, {"routed_dp_rank": 0, "disagg_prefill_dp_rank": 0}
    bodies = [pair.in_new_room(generate_body(random_tokens(200, RNG)) | named) for _ in range(8)]
    waiting = []
    for body in bodies:
        waiting.append(pair._threads.submit(pair.decode.generate, body, 60))
        time.sleep(0.05)
    for body in reversed(bodies):
        pair.prefill.generate(body, SOON_S)
    assert all(reply.result()["output_ids"] for reply in waiting)


def test_a_prefill_needs_no_compiler(fleet):
    for feature in ("handoff", "gather"):
        label = f'feature="{feature}"'
        assert fleet.cutting.prefill.metric("sglang:dsv4_pools_feature_active", label) == 1


def test_cached_tokens_leaves_out_what_only_decode_had(fleet):
    body = generate_body(random_tokens(1500, RNG))
    replies = [pair.replies(body)[1] for pair in (fleet.dp, fleet.cutting, fleet.cutting)]
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 1280]
    assert fleet.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0


@pytest.mark.parametrize("tokens", [2030, 2900], ids=["same pages", "more pages"])
def test_a_prompt_that_prefill_cuts_short_fails_on_both(fleet, tokens):
    for reply in fleet.cutting.submit(generate_body(random_tokens(tokens, RNG)), SOON_S):
        with pytest.raises(RunFailed, match=f"length is 1,99. tokens on prefill, but {tokens:,} "):
            reply.result()
    assert_nothing_is_held(fleet.cutting.prefill, fleet.decode)
    assert fleet.cutting.ask(random_tokens(300, RNG)).tokens


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_a_prompt_that_prefill_refuses_fails_on_decode_too(fleet, first):
    pair = fleet.dp
    body = pair.in_new_room(generate_body(random_tokens(3000, RNG)))
    if first == "decode":
        body["disagg_prefill_dp_rank"] = 1  # so that it names its pages without asking
        waiting = pair._threads.submit(pair.decode.generate, body, SOON_S)
        time.sleep(1)
    with pytest.raises(RunFailed, match="HTTP 400"):
        pair.prefill.generate(body, SOON_S)
    with pytest.raises(RunFailed, match=r"prefill rejected this request: .*3000 tokens"):
        waiting.result() if first == "decode" else pair.decode.generate(body, SOON_S)
    assert_nothing_is_held(pair.prefill, pair.decode)


def test_a_rejected_requests_room_serves_the_next_try(fleet):
    pair = fleet.dp
    body = pair.in_new_room(generate_body(random_tokens(3000, RNG)))
    body |= {"routed_dp_rank": 0, "disagg_prefill_dp_rank": 0}
    with pytest.raises(RunFailed, match="HTTP 400"):
        pair.prefill.generate(body, SOON_S)
    body["input_ids"] = body["input_ids"][:300]
    waiting = pair._threads.submit(pair.decode.generate, body, SOON_S)
    time.sleep(0.1)
    pair.prefill.generate(body, SOON_S)
    assert waiting.result()["output_ids"]


def test_running_requests_survive_a_weight_update_behind_a_dp_prefill(fleet, tmp_path):
    """Decode goes on first, and has them computed again by a prefill that is still loading."""
    pair, new = fleet.dp, checkpoint(tmp_path / "new", 1)
    bodies = [generate_body(random_tokens(300 + n, RNG), new_tokens=120) for n in range(3)]
    expected = [pair.replies(body)[1]["output_ids"] for body in bodies[:1]]
    seen = pair.decode.log.count("#running-req: 3")
    running = [pair.submit(body, 120)[1] for body in bodies]
    assert eventually(lambda: pair.decode.log.count("#running-req: 3") > seen, 60)
    for server in (pair.prefill, pair.decode):
        administer(server, "/pause_generation", mode="retract")
    for server in (pair.decode, pair.prefill, fleet.cutting.prefill):
        update_weights(server, new)
        administer(server, "/continue_generation")
        time.sleep(1)
    replies = [reply.result() for reply in running]
    assert [reply["output_ids"] for reply in replies[:1]] == expected
    assert all(len(r["output_ids"]) == 120 and r["meta_info"]["num_retractions"] for r in replies)


def test_a_frozen_prefill_leaves_decode_to_the_other(fleet):
    frozen, healthy = fleet.cutting, fleet.dp
    prompt = random_tokens(300, RNG)
    answer = healthy.ask(prompt).tokens
    frozen.prefill.send_signal(signal.SIGSTOP)
    try:
        bodies = (generate_body(random_tokens(200, RNG)) | {"rid": f"gone{n}-"} for n in range(16))
        ask = frozen._threads.submit
        gone = [ask(fleet.decode.generate, frozen.in_new_room(body), 60) for body in bodies]
        time.sleep(1)
        abort(fleet.decode, "gone")
        wait(gone)
        assert eventually(lambda: fleet.decode.metric("sglang:dsv4_pools_held_pages") > 0)
        assert healthy.submit(generate_body(prompt), SOON_S)[1].result()["output_ids"] == answer

        # Once SGLang's heartbeat has dropped it, its requests must not keep the scheduler waiting.
        assert eventually(lambda: "Lost connection with prefill" in fleet.decode.log, 40)
        late = ask(fleet.decode.generate, frozen.in_new_room(generate_body(prompt)), 120)
        time.sleep(0.5)
        assert json.loads(fleet.decode.request("GET", "/server_info", timeout_s=3))
        # SGLang's own timer would have freed them by now.
        assert fleet.decode.metric("sglang:dsv4_pools_held_pages") > 0
        assert fleet.decode.request("GET", "/dsv4_pools/ready") == "ready"
    finally:
        frozen.prefill.send_signal(signal.SIGCONT)
    fleet.decode.request("POST", "/abort_request", json.dumps({"abort_all": True}))
    wait([late])
    assert_nothing_is_held(fleet.decode)
    assert frozen.ask(prompt).tokens == answer
