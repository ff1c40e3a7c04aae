"""V4.1, and DSpark on both models."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import SMALL, V41
from support.real import PROMPTS, ask_all, differing, with_stock
from support.servers import ON, RETRACTING, start

from sgl_dsv4_pools.testing.model import DSPARK
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, generate_body, random_tokens
from sgl_dsv4_pools.testing.real.config import with_dspark
from sgl_dsv4_pools.testing.real.reference import (
    DRAFTED_TOKENS,
    Drafted,
    accept_length,
    drafted_answers,
    repeatable_answers,
)
from sgl_dsv4_pools.testing.real.setup import NO_DECODER_REPLAY, SPOIL_FILE_VARIABLE
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
SHAPES = {"v41": V41, "v4": with_dspark(SMALL)}
ENTRIES = {
    "v41": ["c1", "c1_indexer", "c2", "c2_indexer", "c2_state", "window", "draft_window"],
    "v4": ["draft_window"],  # test_handoff.py spoils the others
}
HOST_TIER = [ON, "--enable-hierarchical-cache", "--enable-metrics"]
EVICTING = [*HOST_TIER, "--hicache-size=1", "--max-total-tokens=4352"]
EVICTING += ["--swa-full-tokens-ratio=0.9"]
HOST_HITS = ("sglang:cached_tokens_total", 'cache_source="host"')


def ask_pair(pair, prompt, new_tokens=DRAFTED_TOKENS):
    return Drafted.of(*pair.replies(generate_body(prompt, True, new_tokens)))


def ask(server, prompt):
    reply = server.generate(generate_body(prompt, True, DRAFTED_TOKENS), REQUEST_TIMEOUT_S)
    return Drafted.of(reply, reply)


@pytest.fixture(scope="module", params=SHAPES)
def pair(request, seeded, tmp_path_factory):
    """It has given the answers that stock is asked for, before any test spoils it."""
    model, folder = seeded(SHAPES[request.param]), tmp_path_factory.mktemp(request.param)
    (spoil := folder / "spoil").touch()
    decode = [ON, *DSPARK, "--disaggregation-decode-enable-radix-cache"]
    decode += [f"{SPOIL_FILE_VARIABLE}={spoil}"]

    def stocks_answers(stock):
        return repeatable_answers(stock, PROMPTS), drafted_answers(stock)

    with ExitStack() as cleanup:
        stock = with_stock(cleanup, folder, model, stocks_answers, DSPARK, DSPARK)
        started = start(cleanup, folder, "nixl", [*EVICTING, *DSPARK], decode, model)
        started.answers, started.drafted = ask_all(started), drafted_answers(started)
        started.stock, started.spoil, started.entries = stock, spoil, ENTRIES[request.param]
        yield started


def test_hits_in_the_host_tier_and_on_decode_change_no_bit_and_no_draft(pair):
    answers, drafted = pair.stock.result()
    print(f"acceptance length: {accept_length(drafted):.3f}")
    assert differing(pair.answers, answers) == []
    assert [d.verify_steps for d in pair.drafted] == [d.verify_steps for d in drafted]
    assert pair.drafted == drafted
    assert accept_length(drafted) > 1.1
    assert pair.prefill.metric(*HOST_HITS) > 0
    assert pair.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0


def test_a_spoiled_entry_shows(pair):
    prompt = PROMPTS[-2]  # 3,070 tokens: every indexer chooses

    def answer_with_spoiled(entry):
        pair.spoil.write_text(entry)
        answer = ask_pair(pair, prompt, 400)  # enough drafts that some near tie tips
        pair.spoil.write_text("")
        pair.decode.request("POST", "/flush_cache?timeout=20")
        return answer

    answer_with_spoiled("")  # from here on prefill has the same hit
    right = answer_with_spoiled("")
    assert [entry for entry in pair.entries if answer_with_spoiled(entry) == right] == []
    assert answer_with_spoiled("") == right


def test_a_retracted_request_goes_on_bit_for_bit(cleanup, tmp_path, seeded):
    """Every step is padded to one graph. Past 8 rows, attention's splits follow the batch."""
    drafting = [ON, *DSPARK, "--speculative-dspark-block-size=3"]
    prefill = [*drafting, "--prefill-max-requests=1"]
    decode = [*drafting, *RETRACTING, "--cuda-graph-bs-decode=2", "--max-running-requests=2"]
    pair = start(cleanup, tmp_path, "mooncake", prefill, decode, seeded(V41))

    def answer(prompt):
        return ask_pair(pair, prompt, 300).answer

    prompts = PROMPTS[-4:]
    ask_all(pair, prompts)
    alone = list(map(answer, prompts))
    with ThreadPoolExecutor(2) as clients:
        assert differing(list(clients.map(answer, prompts)), alone) == []
    assert pair.decode.metric("sglang:dsv4_pools_retractions_total", 'outcome="resumed"') > 0


@pytest.mark.parametrize("replay", [[], [NO_DECODER_REPLAY]], ids=["replay", "whole"])
def test_a_neighbours_hit_and_one_after_a_restart_are_a_local_hit(
    cleanup, tmp_path, seeded, host_dir, replay
):
    """Decoder replay computes the last layers' and the draft's SWA again after every hit."""
    words = [*HOST_TIER, f"--dsv4-pools-host-dir={host_dir}"]

    def launch(name, flags):
        return cleanup.enter_context(
            Server(name, tmp_path, [*flags, *DSPARK, *replay], seeded(V41))
        )

    local, first, second = servers = launch("stock", []), launch("a", words), launch("b", words)
    wait_until_ready(*servers)
    rng = random.Random(0)
    # Each ends just past a page's edge, so the answer reads the hit's last SWA page.
    moved, resumed = ([random_tokens(n, rng) for n in (2330, 3611)] for _ in range(2))
    for prompt in (*moved, *resumed):
        assert ask(first, prompt[:-10]) == ask(local, prompt[:-10])
    wanted = [ask(local, prompt) for prompt in (*moved, *resumed)]
    assert min(drafted.answer.cached_tokens for drafted in wanted) > 2000

    assert [ask(second, prompt) for prompt in moved] == wanted[:2]
    assert second.metric("sglang:dsv4_pools_host_hit_tokens_total", "neighbour") > 5000
    first.stop_gently()
    wait_until_ready(first := launch("restarted", words))
    assert [ask(first, prompt) for prompt in resumed] == wanted[2:]
    assert first.metric("sglang:dsv4_pools_host_hit_tokens_total", "earlier_run") > 5000


@pytest.mark.parametrize("draft", [(), DSPARK], ids=["plain", "dspark"])
def test_encoder_replay_from_a_host_hit_is_stocks_from_a_gpu_hit(cleanup, tmp_path, seeded, draft):
    replay = ["--enable-encoder-swa-bounded-replay", *draft]
    stock, ours = servers = [
        cleanup.enter_context(Server(name, tmp_path, words, seeded(V41)))
        for name, words in (("stock", replay), ("ours", [*EVICTING, *replay]))
    ]
    wait_until_ready(*servers)
    answers, wanted = ([ask(server, prompt) for prompt in PROMPTS] for server in (ours, stock))
    assert differing([d.answer for d in answers], [d.answer for d in wanted]) == []
    assert [d.verify_steps for d in answers] == [d.verify_steps for d in wanted]
    assert ours.metric(*HOST_HITS) > 0
