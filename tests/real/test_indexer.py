import random

import pytest
from support import MTP
from support.real import differing
from support.servers import ON

from sgl_dsv4_pools.testing.pair import Answer, generate_body, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
LONG = ["--context-length=163840", "--max-total-tokens=196608", "--chunked-prefill-size=8192"]
LONG += ["--swa-full-tokens-ratio=0.2"]


def stock_and_ours(cleanup, folder, real_model, words, asked, new_tokens=6):
    servers = []
    for name, more in (("stock", []), ("ours", [ON, "--dsv4-pools-indexer"])):
        servers.append(Server(name, folder, [*LONG, *words, *more], real_model))
        cleanup.callback(servers[-1].stop)
    wait_until_ready(*servers)
    assert "dsv4-pools indexer: at most 256 MiB" in servers[1].log
    replies = [
        [s.generate(generate_body(p, True, new_tokens), 600) for p in asked] for s in servers
    ]
    return [[Answer.of(reply, reply) for reply in side] for side in replies]


def test_at_128k_tokens_and_more_the_answers_are_stocks(cleanup, tmp_path, real_model):
    """A chunk's scores would take up to 1.2 GiB, so it is scored in bounded runs of rows."""
    longest = random_tokens(150_000, random.Random(0))
    asked = [longest[:131_072], longest[:140_001], longest]
    stock, ours = stock_and_ours(cleanup, tmp_path, real_model, [], asked)
    assert differing(ours, stock) == []


def test_fused_verify_changes_few_answers(cleanup, tmp_path, real_model):
    """Our scorer sums the heads in another order than DeepGEMM's, which can tip a near tie."""
    longest = random_tokens(131_072 + 100 * 37, random.Random(0))
    asked = [longest[: 131_072 + 37 * more] for more in range(100)]
    stock, ours = stock_and_ours(cleanup, tmp_path, real_model, MTP, asked, new_tokens=64)
    changed = differing(ours, stock)
    other_tokens = sum(not same_tokens for *_, same_tokens in changed)
    print(
        f"of {len(asked)} answers, {len(changed)} have other logprobs, {other_tokens} other tokens"
    )
    assert other_tokens <= 10
