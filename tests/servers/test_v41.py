"""A pair with DSpark, on V4.1's cache and on V4's. Its answers must be a plain server's."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support import SMALL, V41
from support.commands import run
from support.connectors import eventually
from support.servers import (
    DSPARK,
    ON,
    RETRACTING,
    features_of,
    routed,
    serving,
    start,
    start_router,
)

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.testing.pair import cold_answer, generate_body, prompts, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import DSPARK_STAGES, FLIP_FILE_VARIABLE, write_model

pytestmark = pytest.mark.servers
slow = pytest.mark.slow
CHECKED = [ON, "--disaggregation-enable-kv-checksum"]
# The GPU holds less than the three conversations, so their turns come from the host tier.
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-ratio=8", "--max-total-tokens=5120"]
DECODE = ["--disaggregation-decode-enable-radix-cache", *RETRACTING]
DRAFT_ENTRIES = [f"draft_window/{stage}" for stage in range(DSPARK_STAGES)]
PAIRS = [
    pytest.param((V41, "mooncake"), id="v41-mooncake"),
    pytest.param((V41, "nixl"), id="v41-nixl", marks=slow),
    pytest.param((SMALL, "mooncake"), id="v4-mooncake", marks=slow),
    pytest.param((SMALL, "nixl"), id="v4-nixl", marks=slow),
]
LONG_ANSWER_TOKENS = 24


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, tmp_path_factory):
    """With its shape, flip file and router, and prompts with a cold stock server's answers."""
    (shape, backend), folder = request.param, tmp_path_factory.mktemp("dspark")
    write_model(folder / "model", shape)
    (flip := folder / "flip").touch()
    both = [*CHECKED, DSPARK]
    prefill = [*both, *HOST_TIER, f"{FLIP_FILE_VARIABLE}={flip}"]
    (decode_flip := folder / "decode-flip").touch()
    decode = [*both, *DECODE, f"{FLIP_FILE_VARIABLE}={decode_flip}"]
    # Their answers cross the end of a page.
    long = [
        generate_body(random_tokens(size, random.Random(size)), new_tokens=LONG_ANSWER_TOKENS)
        for size in (241, 250, 502, 507)
    ]
    with ExitStack() as cleanup:
        with Server("single", folder, ["--disable-radix-cache"]) as single:
            pair = start(cleanup, folder, backend, prefill, decode)
            pair.router = start_router(cleanup, folder, pair)
            wait_until_ready(single)
            pair.cold = [(prompt, cold_answer(single, prompt)) for prompt in prompts()]
            pair.long = [(body, single.generate(body, 120)["output_ids"]) for body in long]
        pair.shape, pair.flip, pair.decode_flip = shape, flip, decode_flip
        assert eventually(lambda: routed(pair.router, [5, 6, 7]), 90)
        yield pair


@pytest.fixture
def uncached(pair):
    """A prompt that is too short to be cached, and its answer."""
    yield next(case for case in pair.cold if len(case[0]) == 255)
    pair.flip.write_text("")
    pair.decode_flip.write_text("")


def verify(pair):
    return run("verify", "--json", f"127.0.0.1:{pair.router.port}")


def test_answers_with_host_hits_and_decodes_cache_are_a_cold_servers(pair):
    assert [pair.ask(prompt).tokens for prompt, _ in pair.cold] == [a for _, a in pair.cold]
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    assert pair.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0


def test_some_drafts_are_accepted_and_some_rejected(pair):
    body, answer = pair.long[0]
    _, reply = pair.replies(body)
    assert reply["output_ids"] == answer
    assert 0 < reply["meta_info"]["spec_accept_rate"] < 1


def test_a_retracted_request_resumes_with_the_same_answer(pair):
    def has_resumed():
        with ThreadPoolExecutor(len(pair.long)) as clients:
            answers = clients.map(lambda case: pair.replies(case[0])[1]["output_ids"], pair.long)
            assert list(answers) == [answer for _, answer in pair.long]
        return pair.decode.metric("sglang:dsv4_pools_retractions_total", 'outcome="resumed"')

    assert "retraction" in features_of(pair.decode)
    assert eventually(has_resumed, 120)


def test_verify_proves_every_path(pair):
    result = verify(pair)
    proved = {row["path"] for row in result.json["paths"] if row["outcome"] == "proved"}
    assert (result.status, proved) == (0, {"zero-copy", "gathered", "host", "received", "delta"})


def test_a_flipped_bit_in_any_kind_of_entry_or_draft_stage_changes_the_answer(pair, uncached):
    (prompt, answer), layout, unnoticed = uncached, Layout(pair.shape), []
    kinds = {entry.name for entry in (*layout.kv_entries, *layout.state_entries)}
    for kind in [*sorted(kinds), *DRAFT_ENTRIES]:
        pair.flip.write_text(kind)
        if pair.ask(prompt).tokens == answer:
            unnoticed.append(kind)
    pair.flip.write_text("")
    assert (unnoticed, pair.ask(prompt).tokens) == ([], answer)


@pytest.mark.parametrize("entry", ["window/1", *DRAFT_ENTRIES])
def test_the_running_check_names_a_bit_that_was_flipped_on_the_way(pair, uncached, entry):
    pair.decode_flip.write_text(f"arrived:{entry}")
    with pytest.raises(RunFailed, match=f"KV checksum mismatch in {entry}"):
        pair.ask(uncached[0])


def test_verify_names_a_draft_stage(pair, uncached):
    pair.decode_flip.write_text("arrived:draft_window/2")
    rows = verify(pair).json["paths"]
    assert {row["detail"] for row in rows if row["outcome"] == "differs"} == {"in draft_window/2"}


def ask_another_prefill(pair, words, prompt):
    other = pair.with_prefill("other-prefill", [*CHECKED, *words])
    with other.prefill:
        wait_until_ready(other.prefill)
        return other.ask(prompt).tokens


def test_a_prefill_without_dspark_is_refused(pair, uncached):
    prompt, answer = uncached
    with pytest.raises(RunFailed, match="speculation: none on prefill, DSPARK on decode") as error:
        ask_another_prefill(pair, [], prompt)
    assert "decode alone" not in str(error.value)  # which DSpark cannot do
    assert pair.ask(prompt).tokens == answer


@slow
@pytest.mark.parametrize("stages", [DSPARK_STAGES - 1, DSPARK_STAGES + 1])
def test_a_prefill_with_other_draft_stages_is_refused(pair, uncached, tmp_path, stages):
    prompt, answer = uncached
    write_model(tmp_path, replace(pair.shape, dspark_stages=stages))
    with pytest.raises(RunFailed, match=r"disagree on the draft's|DSpark PD layout mismatch"):
        ask_another_prefill(pair, [DSPARK, f"--model-path={tmp_path}"], prompt)
    assert pair.ask(prompt).tokens == answer


@slow
def test_another_block_size_is_refused_on_v41_and_served_on_v4(pair, uncached):
    """V4's rings do not depend on it."""
    (prompt, answer), words = uncached, [DSPARK, "--speculative-dspark-block-size=4"]
    if pair.shape is SMALL:
        assert ask_another_prefill(pair, words, prompt) == answer
        return
    with pytest.raises(RunFailed, match="same block size"):
        ask_another_prefill(pair, words, prompt)
    assert pair.ask(prompt).tokens == answer


@slow
def test_a_prefill_with_other_weights_is_refused(pair, uncached, tmp_path):
    with pytest.raises(RunFailed, match="weights"):
        ask_another_prefill(pair, [DSPARK, *serving(tmp_path, 1, pair.shape)], uncached[0])


@slow
def test_a_decode_without_dspark_is_refused_and_pairs_with_its_like(pair, cleanup, tmp_path):
    write_model(tmp_path / "model", pair.shape)
    plain = start(cleanup, tmp_path, "mooncake", [*CHECKED, *HOST_TIER], [*CHECKED, *DECODE])
    assert [plain.ask(prompt).tokens for prompt, _ in pair.cold] == [a for _, a in pair.cold]
    with pytest.raises(RunFailed, match="speculation: DSPARK on prefill, none on decode"):
        ask_another_prefill(plain, [DSPARK], [5, 6, 7])
