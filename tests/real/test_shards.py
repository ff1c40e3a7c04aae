"""Sharded KV beside replicated pools that have the bounded indexer, on two ranks."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MTP
from support.real import PROMPTS, ask_all, differing
from support.servers import ON, start

from sgl_dsv4_pools.testing.pair import Answer, generate_body, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
LONG = ["--context-length=163840", "--max-total-tokens=196608", "--chunked-prefill-size=8192"]
LONG += ["--swa-full-tokens-ratio=0.2"]
TP2 = [ON, *LONG, "--tp-size=2"]
REPLICATED, SHARDED = [*TP2, "--dsv4-pools-indexer"], [*TP2, "--dsv4-pools-shard-kv"]
MOVING_QUERIES = "--dsv4-pools-shard-replicate-queries=all"
STRIDE = "--dsv4-pools-shard-stride=2"
NEW_TOKENS = 14  # few, as ranks that share a GPU take turns at every collective
# The answers fill a first record, and go on into a page of the other rank's.
SHORT = [random_tokens(tokens, random.Random(tokens)) for tokens in (3, 250, 508)]
ASKED = [*SHORT, *PROMPTS[-3:]]
LONGEST = random_tokens(131_072, random.Random(0))


def singles(cleanup, folder, real_model, asked, *sides):
    servers = [
        cleanup.enter_context(Server(f"single-{at}", folder, words, real_model))
        for at, words in enumerate(sides)
    ]
    wait_until_ready(*servers)

    def answers(server):
        replies = (server.generate(generate_body(prompt, True), 900) for prompt in asked)
        return [Answer.of(reply, reply) for reply in replies]

    with ThreadPoolExecutor(len(servers)) as clients:
        return list(clients.map(answers, servers))


def assert_only_rounded(rounded, whole):
    same = [a.tokens[:2] == b.tokens[:2] for a, b in zip(rounded, whole, strict=True)]
    assert sum(same) > 0.7 * len(same)
    for a, b in zip(rounded, whole, strict=True):  # of two tokens; a step of a logit is 0.016
        assert a.logprobs[:8] == pytest.approx(b.logprobs[:8], abs=0.1)


@pytest.mark.parametrize(("backend", "words"), [("nixl", []), ("mooncake", MTP)], ids=["", "mtp"])
def test_a_sharded_decode_changes_no_bit(cleanup, tmp_path, real_model, backend, words):
    def answers(prefix, decode):
        prefill = [ON, *LONG, *words, "--prefill-max-requests=1"]
        decode = [*decode, "--max-running-requests=1"]  # a batch's size moves the last bits
        pair = start(cleanup, tmp_path, backend, prefill, [*decode, *words], real_model, prefix)
        assert "Capture target" in pair.decode.log

        def ask(prompt):
            return Answer.of(*pair.replies(generate_body(prompt, True, NEW_TOKENS)))

        alone = list(map(ask, ASKED))
        with ThreadPoolExecutor(3) as clients:  # pages are freed and taken beside running passes
            together = list(clients.map(ask, ASKED))
        return [*alone, *together, ask(LONGEST)]

    with ThreadPoolExecutor(2) as sides:
        assert differing(*sides.map(answers, ("", "whole-"), (SHARDED, REPLICATED))) == []


def test_a_sharded_single_server_changes_no_bit_and_its_options_few(cleanup, tmp_path, real_model):
    sides = (
        REPLICATED,
        SHARDED,
        [*SHARDED, MOVING_QUERIES],
        [*SHARDED, STRIDE],
    )
    whole, sharded, rounded, strided = singles(cleanup, tmp_path, real_model, ASKED, *sides)
    assert differing(sharded, whole) == []
    assert_only_rounded(rounded, whole)
    # Where every key is selected, it cannot matter which layer selects.
    assert differing(strided[: len(SHORT)], whole[: len(SHORT)]) == []
    assert differing(strided, whole) != []


def test_replicated_queries_verify_a_draft(cleanup, tmp_path, real_model):
    sides = [*REPLICATED, *MTP], [*SHARDED, *MTP, MOVING_QUERIES]
    whole, rounded = singles(cleanup, tmp_path, real_model, ASKED, *sides)
    assert_only_rounded(rounded, whole)


def test_a_sharded_prefill_changes_no_bit(cleanup, tmp_path, real_model):
    def answers(prefix, prefill):
        pair = start(cleanup, tmp_path, "mooncake", prefill, [ON, *LONG], real_model, prefix)
        return ask_all(pair, ASKED)

    with ThreadPoolExecutor(2) as sides:
        assert differing(*sides.map(answers, ("", "whole-"), (SHARDED, REPLICATED))) == []
