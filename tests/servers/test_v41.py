"""Real servers with V4.1's cache, in which several layers read one layer's records."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import V41
from support.commands import run
from support.connectors import eventually
from support.servers import ON, RETRACTING, routed, start, start_router

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.testing.pair import cold_answer, prompts
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE, write_model

pytestmark = pytest.mark.servers
# The GPU holds less than the three conversations, so their turns come from the host tier.
PREFILL = [ON, "--enable-hierarchical-cache", "--hicache-ratio=8", "--max-total-tokens=5120"]
DECODE = [ON, "--disaggregation-decode-enable-radix-cache", *RETRACTING]


@pytest.fixture(scope="module", params=["mooncake", pytest.param("nixl", marks=pytest.mark.slow)])
def served(request, tmp_path_factory):
    """A pair, its flip file, and each prompt with a cold stock server's answer."""
    folder = tmp_path_factory.mktemp("v41")
    write_model(folder / "model", V41)
    (flip := folder / "flip").touch()
    with ExitStack() as cleanup:
        with Server("single", folder, ["--disable-radix-cache"]) as single:
            prefill = [*PREFILL, f"{FLIP_FILE_VARIABLE}={flip}"]
            pair = start(cleanup, folder, request.param, prefill, DECODE)
            wait_until_ready(single)
            cold = [(prompt, cold_answer(single, prompt)) for prompt in prompts()]
        yield pair, flip, cold


def test_answers_with_host_hits_and_decodes_cache_are_a_cold_servers(served):
    pair, _, cold = served
    assert [pair.ask(prompt).tokens for prompt, _ in cold] == [answer for _, answer in cold]
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    assert pair.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0


def test_a_retracted_request_resumes_with_the_same_answer(served):
    pair, _, cold = served
    short = [case for case in cold if len(case[0]) < 600][-4:]

    def has_resumed():
        with ThreadPoolExecutor(len(short)) as clients:
            answers = clients.map(lambda case: pair.ask(case[0]).tokens, short)
            assert list(answers) == [answer for _, answer in short]
        return pair.decode.metric("sglang:dsv4_pools_retractions_total", 'outcome="resumed"')

    assert eventually(has_resumed, 120)


def test_verify_passes(served, cleanup, tmp_path):
    router = start_router(cleanup, tmp_path, served[0])
    assert eventually(lambda: routed(router, [5, 6, 7]), 90)
    result = run("verify", f"127.0.0.1:{router.port}")
    assert result.status == 0, result.out


def test_a_flipped_bit_in_any_kind_of_entry_changes_the_answer(served):
    (pair, flip, cold), layout = served, Layout(V41)
    prompt, answer = next(case for case in cold if len(case[0]) == 255)  # too short to be cached
    unnoticed = []
    for kind in sorted({entry.name for entry in (*layout.kv_entries, *layout.state_entries)}):
        flip.write_text(kind)
        unnoticed += [kind] * (pair.ask(prompt).tokens == answer)
    flip.write_text("")
    assert (unnoticed, pair.ask(prompt).tokens) == ([], answer)
