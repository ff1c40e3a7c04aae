"""Requests under seeded aborts, freezes, slow links and kills. `scripts/soak.sh` runs more."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support.connectors import DEVICE, eventually
from support.links import slow_link
from support.servers import ON, check_live, holds_no_page, route, start

from sgl_dsv4_pools.testing.pair import cold_answer, generate_body, prompts
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

pytestmark = pytest.mark.servers
REQUESTS = int(os.environ.get("SOAK_REQUESTS", 100))
SEED = int(os.environ.get("SOAK_SEED", 0))
BACKEND = os.environ.get("SOAK_BACKEND", "mooncake")
KILLS = int(os.environ.get("SOAK_KILLS", max(REQUESTS // 1000, 1)))
CLIENTS = 4
# Mooncake gives up on a slow write, and NIXL takes the link that can be slowed.
IMPATIENT = ("MC_TRANSFER_TIMEOUT=5", *["UCX_TLS=tcp,self"] * (DEVICE == "cpu"))
UNMAPPED = ["--dsv4-pools-disable=mapped"] * (os.environ.get("SOAK_MAPPED") == "0")
KEEPING = (
    *("--disaggregation-decode-enable-radix-cache", "SGLANG_TEST_RETRACT=1"),
    "SGLANG_TEST_RETRACT_INTERVAL=3",
) * (os.environ.get("SOAK_DECODE_CACHE") != "0")


def more_cold_answers(folder):
    """The same few prompts would let a stale page pass for a delivered one."""
    server = Server("single", folder, ["--disable-radix-cache"], Weightless(DEVICE))
    try:
        wait_until_ready(server)
        return [(p, cold_answer(server, p)) for seed in range(1, 9) for p in prompts(seed)]
    finally:
        server.stop()


def ask(pair, cases, number, abort_share=0.15):
    rng = random.Random(f"{SEED}/{number}")
    prompt, expected = rng.choice(cases)
    outcome, replies = route(pair, generate_body(prompt), rng, abort_share, 0.4)
    if outcome != "served":
        return outcome
    return "right" if replies[1].result()["output_ids"] == expected else "wrong"


@contextmanager
def frozen(server):
    server.send_signal(signal.SIGSTOP)
    yield
    server.send_signal(signal.SIGCONT)


@pytest.mark.timeout(600 + REQUESTS)
def test_no_wrong_answer_and_no_leaked_page(cleanup, folder, cold):
    cases = cold[0] + (more_cold_answers(folder) if REQUESTS > 500 else [])
    sides = [ON, *IMPATIENT, *UNMAPPED], [ON, *IMPATIENT, *KEEPING]
    pair = start(cleanup, folder, BACKEND, *sides, Weightless(DEVICE))
    assert check_live(pair).json["findings"] == []
    rng, outcomes, spell = random.Random(SEED), Counter(), REQUESTS // (KILLS + 1)
    resumed = 0
    with ThreadPoolExecutor(CLIENTS) as clients:
        for kill in range(KILLS + 1):
            numbers = range(kill * spell, REQUESTS if kill == KILLS else (kill + 1) * spell)
            last = () if kill == KILLS else numbers[-CLIENTS:]
            calm = Counter(
                clients.map(lambda n: ask(pair, cases, n), numbers[: len(numbers) - len(last)])
            )
            assert set(calm) <= {"right", "aborted"}, calm
            outcomes += calm
            assert all(
                eventually(lambda s=s: holds_no_page(s), 30) for s in (pair.prefill, pair.decode)
            )
            assert pair.decode.metric("sglang:dsv4_pools_retraction_bytes") == 0
            resumed += pair.decode.metric("sglang:dsv4_pools_retractions_total", "resumed")
            if last:
                upsets = [frozen(pair.prefill), frozen(pair.decode)]
                upsets += [slow_link()] * (DEVICE == "cpu")  # a GPU's bytes take no network
                for at, upset in enumerate(upsets):
                    names = (f"{kill}/{at}/{client}" for client in range(2 * CLIENTS))
                    in_flight = [clients.submit(ask, pair, cases, name) for name in names]
                    time.sleep(rng.uniform(0.05, 0.3))
                    with upset:
                        time.sleep(rng.uniform(6, 9))
                    outcomes.update(request.result() for request in in_flight)
                    assert eventually(
                        lambda: all(map(holds_no_page, (pair.prefill, pair.decode))), 90
                    )
                in_flight = [clients.submit(ask, pair, cases, number) for number in last]
                time.sleep(rng.uniform(0.05, 0.3))
                victim, survivor = ("prefill", "decode")[:: -1 if kill % 2 else 1]
                getattr(pair, victim).stop()
                outcomes.update(request.result() for request in in_flight)
                assert eventually(lambda role=survivor: holds_no_page(getattr(pair, role)), 30)
                wait_until_ready(pair.restart(victim))
                # If every request had ended before the kill, the next is the first to notice it.
                outcomes[ask(pair, cases, -1 - kill, abort_share=0)] += 1
            print(f"after {outcomes.total()} requests: {dict(outcomes)}, {resumed:.0f} resumed")
    assert outcomes["wrong"] == outcomes["hung"] == 0
    assert outcomes["right"] > 0.7 * REQUESTS
    assert outcomes["aborted"] > 0
    mapped = pair.prefill.metric("sglang:dsv4_pools_handoff_bytes_total", 'path="mapped"')
    assert (mapped > 0) == (DEVICE == "cuda" and not UNMAPPED)
    time.sleep(2)  # for SGLang's idle check
    assert pair.prefill.is_running
    assert pair.decode.is_running
