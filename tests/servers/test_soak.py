"""Two prefills and a decode under seeded aborts and faults. `scripts/soak.sh` runs more."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
from support.connectors import DEVICE, eventually
from support.links import cut_off, slow_link
from support.servers import DP2, administer, check_live, checkpoint, holds_no_page, route, serving

from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, Pair, cold_answer, generate_body, prompts
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

pytestmark = pytest.mark.servers
REQUESTS = int(os.environ.get("SOAK_REQUESTS", 100))
SEED = int(os.environ.get("SOAK_SEED", 0))
BACKEND = os.environ.get("SOAK_BACKEND", "mooncake")
KILLS = int(os.environ.get("SOAK_KILLS", max(REQUESTS // 1000, 1)))
CLIENTS = 4
IS_LONG, ON_CPU = REQUESTS > 500, DEVICE == "cpu"
HEALTHY_WITHIN_S = 25  # sooner than any hold ends
# The suite's short run does without a second DP rank, and waits less for a dead prefill.
SECOND = [*DP2, "--load-balance-method=round_robin"] if IS_LONG and ON_CPU else []
HOLDING = [] if IS_LONG else ["SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT=10"]
# Mooncake gives up on a slow write, and NIXL takes the link that can be slowed.
IMPATIENT = ["MC_TRANSFER_TIMEOUT=5", "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S=1"]
IMPATIENT += ["UCX_TLS=tcp,self"] if ON_CPU else []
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


def ask(pair, cases, number, abort_share=0.15, timeout_s=REQUEST_TIMEOUT_S):
    rng = random.Random(f"{SEED}/{number}")
    prompt, expected = rng.choice(cases)
    outcome, replies = route(pair, generate_body(prompt), rng, abort_share, 0.4, timeout_s)
    if outcome != "served":
        return outcome
    return "right" if replies[1].result()["output_ids"] == expected else "wrong"


@contextmanager
def frozen(server):
    server.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send_signal(signal.SIGCONT)


class Soak:
    """`first` has the prefill that is upset, and `second` one that stays healthy."""

    def __init__(self, cleanup, folder, cases):
        self.cases, self.weights = cases, folder / "weights"
        self.rng, self.outcomes = random.Random(SEED), Counter()
        common = [*serving(self.weights, 0), *IMPATIENT, *HOLDING]
        prefill, decode = [*common, *UNMAPPED], [*common, *KEEPING]
        self.first = Pair(cleanup, folder, BACKEND, prefill, decode, Weightless(DEVICE))
        self.second = self.first.with_prefill("second", [*prefill, *SECOND])
        self.clients = cleanup.enter_context(ThreadPoolExecutor(CLIENTS))
        wait_until_ready(*self.servers)

    @property
    def servers(self):
        return self.first.prefill, self.second.prefill, self.first.decode

    def send(self, names, pairs):
        chosen = [(self.rng.choice(pairs), name) for name in names]
        return [self.clients.submit(ask, pair, self.cases, name) for pair, name in chosen]

    def collect(self, requests, allowed=("right", "aborted", "failed")):
        got = Counter(request.result() for request in requests)
        assert set(got) <= set(allowed), got
        self.outcomes += got

    def settle(self, servers=()):
        assert eventually(lambda: all(map(holds_no_page, servers or self.servers)), 120)

    def serve_the_healthy(self, name):
        names = (f"{name}/healthy/{n}" for n in range(2))
        got = [ask(self.second, self.cases, each, 0, HEALTHY_WITHIN_S) for each in names]
        assert got == ["right"] * 2
        self.outcomes.update(got)

    def in_flight(self, name, pairs):
        requests = self.send((f"{name}/{n}" for n in range(2 * CLIENTS)), pairs)
        time.sleep(self.rng.uniform(0.05, 0.3))
        return requests

    def upset(self, name, fault, spares_second=False):
        requests = self.in_flight(name, [self.first])
        with fault:
            time.sleep(self.rng.uniform(6, 9))
            if spares_second:
                self.serve_the_healthy(name)
        self.collect(requests)
        self.settle()

    def await_service(self, name):
        """After a failed write, SGLang fails that decode's requests until it has probed it."""
        deadline = time.monotonic() + 30
        for number in itertools.count():
            outcome = ask(self.first, self.cases, f"{name}/again/{number}", abort_share=0)
            if outcome != "failed" or time.monotonic() > deadline:
                break
        assert outcome == "right"

    def update_weights(self, seed):
        """Decode goes on first in odd rounds, and last in even ones. No request may fail."""
        requests = self.in_flight(f"update/{seed}", [self.first, self.second])
        for server in self.servers:
            administer(server, "/pause_generation", mode=("in_place", "retract")[seed % 2])
        path = str(checkpoint(self.weights, seed))
        for server in self.servers[:: -1 if seed % 2 else 1]:
            administer(server, "/update_weights_from_disk", model_path=path, flush_cache=False)
        for server in self.servers[:: -1 if seed % 2 else 1]:
            administer(server, "/continue_generation")
            time.sleep(0.5)
        self.collect(requests, ("right", "aborted"))
        self.settle()

    def kill_prefill(self, name):
        """During an outage, so that its kernel still has writes to deliver afterwards."""
        requests = self.in_flight(name, [self.first])
        with cut_off(self.first.prefill) if ON_CPU else nullcontext():
            time.sleep(self.rng.uniform(1, 3))
            self.first.prefill.stop()
            self.serve_the_healthy(name)
            time.sleep(self.rng.uniform(3, 12))
        self.first.restart("prefill")
        self.collect(self.send((f"{name}/after/{n}" for n in range(2 * CLIENTS)), [self.second]))
        self.collect(requests)
        self.settle([self.first.decode])

    def kill_decode(self, name):
        requests = self.in_flight(name, [self.first, self.second])
        self.first.decode.stop()
        self.collect(requests)
        self.settle(self.servers[:2])
        self.second.decode = self.first.restart("decode")


@pytest.mark.timeout(900 + REQUESTS)
def test_no_wrong_answer_and_no_leaked_page(cleanup, folder, cold):
    soak = Soak(cleanup, folder, cold[0] + (more_cold_answers(folder) if IS_LONG else []))
    first, second = pairs = soak.first, soak.second
    assert check_live(first).json["findings"] == []
    spell, resumed = REQUESTS // (KILLS + 1), 0
    for at in range(KILLS + 1):
        soak.collect(soak.send(range(at * spell, (at + 1) * spell), pairs), ("right", "aborted"))
        soak.settle()
        assert first.decode.metric("sglang:dsv4_pools_retraction_bytes") == 0
        resumed += first.decode.metric("sglang:dsv4_pools_retractions_total", "resumed")
        print(f"after {soak.outcomes.total()}: {dict(soak.outcomes)}, {resumed:.0f} resumed")
        if at == KILLS:
            break
        soak.upset(f"{at}/prefill", frozen(first.prefill), spares_second=True)
        soak.upset(f"{at}/decode", frozen(first.decode))
        if ON_CPU:  # a GPU's bytes take no network
            soak.upset(f"{at}/link", slow_link())
            soak.await_service(f"{at}/link")
        soak.update_weights(at + 1)
        (soak.kill_decode if at % 2 else soak.kill_prefill)(f"{at}/kill")
        wait_until_ready(*soak.servers)
        # If every request had ended before the kill, the next is the first to notice it.
        soak.collect(soak.send([f"{at}/restarted"], [first]))
    assert soak.outcomes["right"] > 0.7 * REQUESTS
    assert soak.outcomes["aborted"] > 0
    mapped = second.prefill.metric("sglang:dsv4_pools_handoff_bytes_total", 'path="mapped"')
    assert (mapped > 0) == (not ON_CPU and not UNMAPPED)
    time.sleep(2)  # for SGLang's idle check
    assert all(server.is_running for server in soak.servers)
