"""Prefill on two DP ranks, behind a router that names neither."""

import random
import time
from contextlib import ExitStack
from functools import cache

import pytest
from support import SMALL
from support.connectors import DEVICE
from support.servers import DP2, ON, RETRACTING, assert_conversations_return, start

from sgl_dsv4_pools.bench.routing import measure_routing
from sgl_dsv4_pools.bench.trace_prompts import requests_of, shrink_factor
from sgl_dsv4_pools.planning.replay.dealing import at_random, over_mean
from sgl_dsv4_pools.planning.replay.traces import Branch, interleave, read_conversations
from sgl_dsv4_pools.testing.pair import generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import write_model

pytestmark = [pytest.mark.servers, pytest.mark.skipif(DEVICE == "cuda", reason="a device a rank")]
RNG = random.Random(0)
ROOMY = ["--max-total-tokens=65536", "--swa-full-tokens-ratio=0.5"]
OTHER_METHODS = ("round_robin", "total_requests", "total_tokens")


# The slow tests come first, because the shared pair would take their cores while it is idle.
@pytest.mark.slow
@pytest.mark.parametrize("method", OTHER_METHODS)
def test_with_sglangs_other_methods(cleanup, folder, method):
    prefill = [ON, *DP2, *ROOMY, f"--load-balance-method={method}"]
    assert_conversations_return(start(cleanup, folder, "mooncake", prefill, [ON]), RNG)


def shrunk(turns, most_tokens):
    factor = shrink_factor(turns, most_tokens)

    @cache
    def branch(of):
        return of and Branch(branch(of.parent), of.start // factor)

    lengths = (max(turn.prompt_tokens // factor, 1) for turn in turns)
    return [
        turn._replace(prompt_tokens=tokens, branch=branch(turn.branch), pages=turn.pages // factor)
        for turn, tokens in zip(turns, lengths, strict=True)
    ]


@pytest.mark.slow
def test_a_single_server_computes_what_the_benchmark_says(cleanup, folder, shared_data):
    conversations = read_conversations(shared_data / "traces/agentic-80.tar.xz")
    turns = shrunk(interleave([each[:10] for each in conversations[:6]], 6), 12_000)
    words = [ON, *DP2, *ROOMY, "--context-length=16384", "--enable-hierarchical-cache"]
    words += ["--hicache-ratio=2", "--hicache-write-policy=write_back"]
    server = cleanup.enter_context(Server("single", folder, words))
    wait_until_ready(server)

    def computed(salt, rank_of):
        by_rank = [0, 0]
        for turn, request in zip(turns, requests_of(turns, 1, 1), strict=True):
            body = generate_body(request.prompt(), new_tokens=1)
            body |= {"cache_salt": salt, "routed_dp_rank": rank_of(turn)}
            reply = server.generate(body, 600)["meta_info"]
            by_rank[reply["dp_rank"]] += reply["prompt_tokens"] - reply["cached_tokens"]
        return by_rank

    on_rank_1 = set(map(id, at_random(turns, 2)[1]))
    routed, named = computed("a", lambda _: None), computed("b", lambda t: int(id(t) in on_rank_1))
    tokens, busiest, at_random_ranks, _ = cases = measure_routing(turns, 2, folder, lambda _: None)
    print(f"{len(turns)} requests: the server's ranks computed {routed} and {named}", *cases)
    assert sum(routed) / len(turns) == pytest.approx(tokens.ours, rel=0.05)
    assert sum(named) / len(turns) == pytest.approx(at_random_ranks.ours, rel=0.05)
    assert over_mean(routed) == pytest.approx(busiest.ours, abs=0.1)
    assert max(over_mean(routed), busiest.ours) < 1.25


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Prefill has its default method, `follow_bootstrap_room`, and decode is stock."""
    folder = tmp_path_factory.mktemp("routing")
    write_model(folder / "model", SMALL)
    with ExitStack() as cleanup:
        yield start(cleanup, folder, "mooncake", [ON, *DP2, *ROOMY], RETRACTING)


@pytest.fixture(scope="module")
def known(pair):
    """A prompt, the one rank that has it, and its answer."""
    prompt = random_tokens(2100, RNG)
    prefill, decode = pair.replies(generate_body(prompt))
    return prompt, prefill["meta_info"]["dp_rank"], decode["output_ids"]


def in_room(pair, body, rank):
    """In one that stock SGLang would give to `rank`."""
    bodies = (pair.in_new_room(body) for _ in range(2))
    return next(each for each in bodies if each["bootstrap_room"] % 2 == rank)


def ask(pair, body, prefill_late_s=0):
    decoding = pair._threads.submit(pair.decode.generate, body, 120)
    time.sleep(prefill_late_s)
    return pair.prefill.generate(body, 120), decoding.result()


def test_a_conversation_returns_to_its_rank(pair):
    assert_conversations_return(pair, RNG)


def test_decode_finds_a_request_that_left_its_rooms_rank(pair, known):
    prompt, rank, answer = known
    prefill, decode = ask(pair, in_room(pair, generate_body(prompt), 1 - rank))
    assert (prefill["meta_info"]["dp_rank"], decode["output_ids"]) == (rank, answer)
    assert pair.prefill.request("GET", "/health_generate") == ""


def test_each_request_of_a_batch_is_routed(pair, known):
    prompt, rank, answer = known
    body = pair.in_new_room(generate_body([prompt, random_tokens(40, RNG)]))
    body["bootstrap_room"] = [1001 - rank, 2000]
    prefill, decode = ask(pair, body)
    assert (prefill[0]["meta_info"]["dp_rank"], decode[0]["output_ids"]) == (rank, answer)


@pytest.mark.parametrize("field", ["routed_dp_rank", "disagg_prefill_dp_rank"])
def test_a_named_rank_stands(pair, known, field):
    prompt, rank, answer = known
    body = in_room(pair, generate_body(prompt) | {"cache_salt": field}, 1 - rank)
    first, _ = ask(pair, body)
    other = 1 - first["meta_info"]["dp_rank"]
    body = in_room(pair, body, other)
    decoding = pair._threads.submit(
        pair.decode.generate, body | {"disagg_prefill_dp_rank": other}, 120
    )
    assert pair.prefill.generate(body | {field: other}, 120)["meta_info"]["dp_rank"] == other
    assert decoding.result()["output_ids"] == answer


def test_a_room_that_decode_has_long_asked_for_keeps_its_rank(pair, known):
    """A decode that has retracted a request sends it to prefill only once it knows the rank."""
    prompt, rank, answer = known
    prefill, decode = ask(pair, in_room(pair, generate_body(prompt), 1 - rank), prefill_late_s=5)
    assert (prefill["meta_info"]["dp_rank"], decode["output_ids"]) == (1 - rank, answer)


def test_a_stock_decode_has_its_retracted_requests_computed_again(pair):
    running = [pair.submit(generate_body(random_tokens(200, RNG), new_tokens=30)) for _ in range(3)]
    replies = [decode.result() for _, decode in running]
    assert all(len(reply["output_ids"]) == 30 for reply in replies)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_a_request_that_prefill_refuses_fails_on_a_stock_decode_too(pair):
    body = pair.in_new_room(generate_body(random_tokens(40, RNG)))
    with pytest.raises(RunFailed, match="HTTP 400"):
        pair.prefill.generate(body | {"sampling_params": {"temperature": -1}}, 60)
    with pytest.raises(RunFailed, match="HTTP 500"):
        pair.decode.generate(body, 60)
