"""Sharded KV beside replicated pools that have the bounded indexer, on two ranks."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MTP
from support.real import PROMPTS, differing
from support.servers import ON, start

from sgl_dsv4_pools.testing.pair import Answer, generate_body, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
LONG = ["--context-length=163840", "--max-total-tokens=196608", "--chunked-prefill-size=8192"]
LONG += ["--swa-full-tokens-ratio=0.2"]
TP2 = [ON, *LONG, "--tp-size=2"]
REPLICATED, SHARDED = [*TP2, "--dsv4-pools-indexer"], [*TP2, "--dsv4-pools-shard-kv"]
NEW_TOKENS = 14  # few, as ranks that share a GPU take turns at every collective
# The answers fill a first record, and go on into a page of the other rank's.
SHORT = [random_tokens(tokens, random.Random(tokens)) for tokens in (3, 250, 508)]
ASKED = [*SHORT, *PROMPTS[-3:]]
LONGEST = random_tokens(131_072, random.Random(0))


def singles(cleanup, folder, judge, asked, *sides):
    servers = [
        cleanup.enter_context(Server(f"single-{at}", folder, words, judge))
        for at, words in enumerate(sides)
    ]
    wait_until_ready(*servers)
    replies = ([s.generate(generate_body(p, True), 900) for p in asked] for s in servers)
    return [[Answer.of(reply, reply) for reply in side] for side in replies]


@pytest.mark.parametrize(("backend", "words"), [("nixl", []), ("mooncake", MTP)], ids=["", "mtp"])
def test_a_sharded_decode_changes_no_bit(cleanup, tmp_path, judge, backend, words):
    def answers(prefix, decode):
        prefill = [ON, *LONG, *words, "--prefill-max-requests=1"]
        decode = [*decode, "--max-running-requests=1"]  # a batch's size moves the last bits
        pair = start(cleanup, tmp_path, backend, prefill, [*decode, *words], judge, prefix)
        assert "Capture target" in pair.decode.log

        def ask(prompt):
            return Answer.of(*pair.replies(generate_body(prompt, True, NEW_TOKENS)))

        alone = list(map(ask, ASKED))
        with ThreadPoolExecutor(3) as clients:  # pages are freed and taken beside running passes
            together = list(clients.map(ask, ASKED))
        return [*alone, *together, ask(LONGEST)]

    with ThreadPoolExecutor(2) as sides:
        assert differing(*sides.map(answers, ("", "whole-"), (SHARDED, REPLICATED))) == []


def test_a_sharded_single_server_changes_no_bit_and_replicated_queries_few(
    cleanup, tmp_path, judge
):
    moving_queries = [*SHARDED, "--dsv4-pools-shard-replicate-queries=all"]
    sides = REPLICATED, SHARDED, moving_queries
    whole, sharded, rounded = singles(cleanup, tmp_path, judge, ASKED, *sides)
    assert differing(sharded, whole) == []
    same = [a.tokens[:2] == b.tokens[:2] for a, b in zip(rounded, whole, strict=True)]
    assert sum(same) > 0.7 * len(same)
