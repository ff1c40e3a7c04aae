import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.real import PROMPTS, ask_all, differing
from support.servers import ON, route, start

from sgl_dsv4_pools.testing.pair import Answer, generate_body
from sgl_dsv4_pools.testing.real.setup import SPOIL_FILE_VARIABLE

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module", params=["nixl-mapped", "mooncake-mapped", "nixl", "mooncake"])
def pair(request, real_model, stock, tmp_path_factory):
    """It computes one request at a time, as stock did, however many are on their way."""
    folder = tmp_path_factory.mktemp(request.param)
    (spoil := folder / "spoil").touch()
    prefill = [ON, "--prefill-max-requests=1", "--dsv4-pools-staging-mb=4"]
    decode = [ON, "--max-running-requests=1", f"{SPOIL_FILE_VARIABLE}={spoil}"]
    backend, _, is_mapped = request.param.partition("-")
    prefill += ["--dsv4-pools-disable=mapped"] * (not is_mapped)
    with ExitStack() as cleanup:
        started = start(cleanup, folder, backend, prefill, decode, real_model)
        started.spoil, started.first_answers = spoil, ask_all(started)
        started.is_mapped = bool(is_mapped)
        yield started


def test_every_token_and_logprob_is_stocks(pair, stock):
    assert differing(pair.first_answers, stock.result()[0]) == []
    mapped = pair.prefill.metric("sglang:dsv4_pools_handoff_bytes_total", 'path="mapped"')
    assert (mapped > 0) == pair.is_mapped


def test_concurrent_clients_with_aborts(pair, stock):
    cases = list(zip(PROMPTS, stock.result()[1], strict=True))

    def ask(number):
        rng = random.Random(number)
        prompt, expected = rng.choice(cases)
        outcome, replies = route(pair, generate_body(prompt, logprobs=True), rng, 0.25, 0.1)
        if outcome != "served" or replies[0].exception():
            return outcome
        answer = Answer.of(*(reply.result() for reply in replies))
        same = (answer.tokens, answer.logprobs) == (expected.tokens, expected.logprobs)
        return "right" if same else f"wrong, {answer.cached_tokens}/{expected.cached_tokens} cached"

    with ThreadPoolExecutor(6) as clients:
        outcomes = Counter(clients.map(ask, range(160)))
    print(dict(outcomes))
    assert set(outcomes) - {"served"} == {"right", "aborted"}
    assert outcomes["right"] > 100


@pytest.mark.parametrize("entry", ["c4", "c4_indexer", "c128", "window", "c4_state", "c128_state"])
def test_a_spoiled_entry_shows(pair, stock, entry):
    at = -2  # 3,070 tokens: the indexer chooses, and the answer closes a c4 and a c128 block
    pair.spoil.write_text(entry)
    spoiled = pair.ask(PROMPTS[at], logprobs=True)
    pair.spoil.write_text("")
    assert spoiled.logprobs != stock.result()[1][at].logprobs
    assert pair.ask(PROMPTS[at], logprobs=True) == stock.result()[1][at]
