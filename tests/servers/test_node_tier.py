"""Neighbours' hits and restarts in real servers. `scripts/soak.sh` runs the first test longer."""

import os
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.connectors import DEVICE, eventually
from support.servers import DP2, TWO_RANKS, abort, holds_no_page, serving, update_weights

from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import Process
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

pytestmark = [pytest.mark.servers, pytest.mark.skipif(DEVICE == "cuda", reason="a device a rank")]
REQUESTS = int(os.environ.get("SOAK_REQUESTS", 60))
SEED = int(os.environ.get("SOAK_SEED", 0))
RESTARTS = max(REQUESTS // 500, 1)
TIER = ["--enable-hierarchical-cache", "--hicache-ratio=4", "--hicache-write-policy=write_back"]
TIER += ["--max-total-tokens=6144", "--swa-full-tokens-ratio=0.9", "--enable-metrics"]


def serve(cleanup, folder, words):
    server = cleanup.enter_context(Server("single", folder, words))
    wait_until_ready(server)
    return server


def hit_tokens(server, source):
    return server.metric("sglang:dsv4_pools_host_hit_tokens_total", f'source="{source}"')


def ask(server, prompt, rank=None, **more):
    reply = server.generate(
        generate_body(prompt) | {"routed_dp_rank": rank, **more}, REQUEST_TIMEOUT_S
    )
    return reply["output_ids"], reply["meta_info"]["cached_tokens"]


def soak(server, cases, numbers):
    def send(number):
        rng = random.Random(f"{SEED}/{number}")
        prompt, expected = rng.choice(cases)
        is_aborted, rid = rng.random() < 0.15, f"request-{number}-"
        salt = str(number // 40)  # or both ranks would soon hold every prompt
        reply = asking.submit(ask, server, prompt, rng.randrange(2), rid=rid, cache_salt=salt)
        if is_aborted:
            time.sleep(rng.uniform(0, 0.05))
            abort(server, rid)
        if is_aborted and (reply.exception() or len(reply.result()[0]) < len(expected)):
            return "aborted"
        return "right" if reply.result()[0] == expected else "wrong"

    with ThreadPoolExecutor(4) as clients, ThreadPoolExecutor(4) as asking:
        return Counter(clients.map(send, numbers))


@pytest.mark.timeout(900 + REQUESTS)
def test_any_rank_hits_and_restarts_give_no_wrong_answer(cleanup, folder, cold, host_dir):
    words = [*serving(folder / "weights", 0), *TIER, *DP2, f"--dsv4-pools-host-dir={host_dir}"]
    server, outcomes = serve(cleanup, folder, words), Counter()
    spell = REQUESTS // (RESTARTS + 1)
    for at in range(RESTARTS + 1):
        outcomes += soak(server, cold[0], range(at * spell, (at + 1) * spell))
        print(f"after {outcomes.total()}: {dict(outcomes)}", hit_tokens(server, "neighbour"))
        prompt = random_tokens(1500, random.Random(at))
        answer, _ = ask(server, prompt, 0)
        assert ask(server, prompt, 1) == (answer, 1280)
        assert hit_tokens(server, "neighbour") >= 1280
        if at == RESTARTS:
            break
        if at % 3 == 2:
            with ThreadPoolExecutor(1) as background:
                background.submit(soak, server, cold[0], range(-8, 0))
                time.sleep(0.3)
                server.stop()
        else:
            server.stop_gently()
        server = serve(cleanup, folder, words)
        again, cached = ask(server, prompt, 0)
        assert again == answer
        assert at % 3 == 2 or cached == hit_tokens(server, "earlier_run") == 1280
        assert len(list(host_dir.iterdir())) == 4
    assert set(outcomes) <= {"right", "aborted"}
    assert outcomes["right"] > 0.7 * REQUESTS
    assert eventually(lambda: holds_no_page(server), 60)

    # Another server, with the same weights at first.
    words = [word for word in words if word not in DP2]
    other = cleanup.enter_context(Server("other", folder, words))
    wait_until_ready(other)
    first, second = (random_tokens(1500, random.Random(-seed)) for seed in (100, 101))
    assert ask(other, first) == (ask(server, first, 1)[0], 0)
    assert ask(server, second, 0)[1] == 0
    assert ask(other, second)[1] == 1280
    serving(folder / "weights", 1)
    update_weights(other, folder / "weights")
    assert ask(other, second)[1] == 0


@pytest.mark.slow
def test_a_server_that_cannot_keep_its_tier_leaves_no_file(cleanup, folder, host_dir):
    words = [*serving(folder / "weights", 0), *TIER, f"--dsv4-pools-host-dir={host_dir}"]
    words += ["--tp-size=2", TWO_RANKS, "--dsv4-pools-disable=host-sharing"]
    assert ask(serve(cleanup, folder, words), random_tokens(1500, random.Random(0)))[1] == 0
    assert not list(host_dir.iterdir())


@pytest.mark.slow
def test_a_long_prompt_does_not_pass_a_held_request(cleanup, folder, host_dir):
    words = [*serving(folder / "weights", 0), *TIER, f"--dsv4-pools-host-dir={host_dir}"]
    words += ["--chunked-prefill-size=1024", "--log-level=info"]
    lender, server = (cleanup.enter_context(Server(name, folder, words)) for name in "ab")
    wait_until_ready(lender, server)
    short, long = (random_tokens(size, random.Random(size)) for size in (600, 5000))
    ask(lender, short)
    lender.request("POST", "/pause_generation", '{"mode": "in_place"}')  # so a hold takes 2 s
    seen = len(server.log)
    with ThreadPoolExecutor(1) as clients:
        clients.submit(ask, server, short)
        time.sleep(0.5)
        ask(server, long)
    assert re.search(r"#new-token: (\d+)", server.log[seen:])[1] == "600"


ENGINE = """
import argparse, sys
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs
if __name__ == "__main__":
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    engine = Engine(server_args=ServerArgs.from_cli_args(parser.parse_args(sys.argv[2:])))
    reply = engine.generate(input_ids=[5] * 1500, sampling_params={"max_new_tokens": 1})
    print("cached", reply["meta_info"]["cached_tokens"])
    if sys.argv[1] == "shutdown":
        engine.shutdown()
"""


@pytest.mark.slow
def test_an_engine_writes_its_cache_out_too(tmp_path, folder, host_dir):
    """Dynamo's workers end in these two ways."""
    (script := tmp_path / "engine.py").write_text(ENGINE)
    model = Weightless()
    flags = [*model.flags(folder), *TIER, "--log-level=info"]
    ours = {"SGLANG_ENABLE_DSV4_POOLS": "1", "SGLANG_DSV4_POOLS_HOST_DIR": str(host_dir)}
    for ending, cached in (("shutdown", 0), ("exit", 1280)):
        command = [sys.executable, str(script), ending, *flags]
        with Process(ending, command, model.variables(None) | ours, tmp_path) as engine:
            assert eventually(lambda: not engine.is_running, 300)
        assert f"cached {cached}" in engine.log
        assert "left 1280 tokens" in engine.log
