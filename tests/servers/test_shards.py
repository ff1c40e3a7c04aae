"""A decode with --dsv4-pools-shard-kv, whose model reads every page through the shards."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from support import SMALL
from support.commands import run
from support.connectors import eventually
from support.servers import (
    ON,
    SHARDED,
    assert_answers_as_cold,
    holds_no_page,
    routed,
    start,
    start_router,
)

from sgl_dsv4_pools.testing.pair import generate_body
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE, write_model

pytestmark = pytest.mark.servers
CACHE = "--disaggregation-decode-enable-radix-cache"


@pytest.fixture(scope="module", params=["nixl", pytest.param("mooncake", marks=pytest.mark.slow)])
def pair(request, tmp_path_factory):
    """A replicated prefill, and a sharded decode that has its cache on and is made to retract."""
    folder = tmp_path_factory.mktemp("shards")
    write_model(folder / "model", SMALL)
    (flip := folder / "flip").touch()
    decode = [*SHARDED, CACHE, f"{FLIP_FILE_VARIABLE}={flip}", "--watchdog-timeout=20"]
    decode += ["SGLANG_TEST_RETRACT=1", "SGLANG_TEST_RETRACT_INTERVAL=3"]
    with ExitStack() as cleanup:
        started = start(cleanup, folder, request.param, [ON], decode)
        started.flip = flip
        yield started


def test_a_sharded_decode_answers_as_a_cold_server_also_from_its_cache(pair, cold):
    assert_answers_as_cold(pair, cold)
    assert pair.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0


def test_a_retracted_request_comes_back_to_other_owners(pair, cold):
    with ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda case: pair.ask(case[0]).tokens, cold[0][-12:]))
    assert answers == [answer for _, answer in cold[0][-12:]]
    assert pair.decode.metric("sglang:dsv4_pools_retractions_total", 'outcome="resumed"') > 0


def test_verify_adds_up_the_shards(pair, cleanup, tmp_path):
    router = start_router(cleanup, tmp_path, pair)
    assert eventually(lambda: routed(router, [5, 6, 7]), 90)
    assert run("verify", f"127.0.0.1:{router.port}").status == 0


@pytest.mark.parametrize("entry", ["c4@0", "c4@1", "c4_indexer@1"])
def test_a_flipped_bit_in_either_shard_shows(pair, cold, entry):
    prompt, answer = max(cold[0], key=lambda case: len(case[0]))
    pair.flip.write_text(entry)
    try:
        assert pair.ask(prompt).tokens != answer
    finally:
        pair.flip.write_text("")
    assert eventually(lambda: holds_no_page(pair.decode))
    assert pair.ask(prompt).tokens == answer


@pytest.mark.slow
def test_a_stalled_rank_stops_the_server_with_a_message(pair):
    """The last test of this pair."""
    rank = max(
        (p for p in psutil.Process(pair.decode.pid).children(True) if "scheduler" in p.name()),
        key=lambda process: process.pid,
    )
    steps = pair.decode.log.count("Decode batch")
    replies = pair.submit(generate_body([9] * 900, new_tokens=3000))
    assert eventually(lambda: pair.decode.log.count("Decode batch") > steps, 60)
    os.kill(rank.pid, signal.SIGSTOP)
    assert eventually(lambda: replies[1].done() and not pair.decode.is_running, 120)
    assert "did not answer within" in pair.decode.log or "watchdog" in pair.decode.log.lower()
