import contextlib
import json
import sys
import time
from concurrent.futures import FIRST_EXCEPTION, wait

import torch
from safetensors.torch import save_file

from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, Pair, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import WebProcess, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import environment, write_model
from support import SMALL
from support.commands import run

ON = "--enable-dsv4-pools"
DSPARK = "--speculative-algorithm=DSPARK"
ADMIN = "--admin-api-key=test"
TWO_RANKS = "SGLANG_CPU_OMP_THREADS_BIND=0|1"
TP2 = [ON, "--tp-size=2", TWO_RANKS]
DP2 = ["--tp-size=2", "--attn-dp-size=2", TWO_RANKS]
RETRACTING = ["SGLANG_TEST_RETRACT=1", "SGLANG_TEST_RETRACT_INTERVAL=7"]
SHARDED = [*TP2, "--dsv4-pools-shard-kv"]


def start(cleanup, folder, backend, prefill, decode, *more):
    pair = Pair(cleanup, folder, backend, prefill, decode, *more)
    wait_until_ready(pair.prefill, pair.decode)
    return pair


def assert_answers_as_cold(pair, cold):
    assert [pair.ask(prompt).tokens for prompt, _ in cold[0]] == [answer for _, answer in cold[0]]


def check_live(pair):
    urls = (f"http://127.0.0.1:{server.port}" for server in (pair.prefill, pair.decode))
    return run("check", "--json", "--live", *urls)


def abort(server, rid):
    with contextlib.suppress(RunFailed):
        server.request("POST", "/abort_request", json.dumps({"rid": rid}))


def route(pair, body, rng, abort_share, abort_within_s, timeout_s=REQUEST_TIMEOUT_S):
    """One request, handled as a router would: when one side fails, it aborts the other.

    Returns "served" with both replies, or "aborted", "failed" or "hung" with None.
    """
    servers, rid = (pair.prefill, pair.decode), f"request-{rng.getrandbits(64)}-"
    replies = pair.submit(body | {"rid": rid}, timeout_s)
    aborted = rng.random() < abort_share
    if aborted:
        time.sleep(rng.uniform(0, abort_within_s))
        abort(rng.choice(servers), rid)
    while True:
        done, pending = wait(replies, timeout=0.5, return_when=FIRST_EXCEPTION)
        if not pending:
            break
        if aborted or any(reply.exception() for reply in done):
            for server in servers:
                abort(server, rid)
            wait(replies, timeout=0.2)
    if any("gave no answer" in str(reply.exception()) for reply in replies):
        return "hung", None
    if (
        replies[1].exception()
        or replies[1].result()["meta_info"]["finish_reason"]["type"] == "abort"
    ):
        return "aborted" if aborted else "failed", None
    return "served", replies


def checkpoint(folder, seed, shape=SMALL):
    write_model(folder, shape)
    gains = torch.rand(len(shape.ratios), 8, generator=torch.Generator().manual_seed(seed))
    weights = {f"layers.{at}.input_layernorm.weight": row.clone() for at, row in enumerate(gains)}
    save_file(weights, folder / "model.safetensors")
    return folder


def serving(folder, seed, shape=SMALL):
    path = checkpoint(folder, seed, shape)
    return [ON, ADMIN, "--load-format=safetensors", f"--model-path={path}"]


def update_weights(server, folder):
    administer(server, "/update_weights_from_disk", model_path=str(folder))


def administer(server, path, **body):
    """The server needs `ADMIN`."""
    server.request("POST", path, json.dumps(body), 120)


def weights_of(server):
    info = json.loads(server.request("GET", "/server_info"))
    return info["internal_states"][0]["dsv4_pools"]["weights"]


def features_of(server):
    info = json.loads(server.request("GET", "/server_info"))
    return info["internal_states"][0]["dsv4_pools"]["features"]


def is_ready(server):
    try:
        return server.request("GET", "/dsv4_pools/ready") == "ready"
    except RunFailed as error:
        assert "HTTP 503" in str(error)
        return False


def holds_no_page(server):
    """SGLang flushes only when idle, and when idle it dies if any page is unaccounted for."""
    try:
        server.request("POST", "/flush_cache")
    except RunFailed:
        return False
    return True


def start_router(cleanup, folder, pair, *words):
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation", *words]
    command += ["--prefill", f"http://127.0.0.1:{pair.prefill.port}", str(pair.bootstrap_port)]
    command += ["--decode", f"http://127.0.0.1:{pair.decode.port}"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    return cleanup.enter_context(WebProcess("router", command, environment("cpu"), folder, port))


def routed(router, prompt):
    """The answer's tokens, or None if it failed."""
    with contextlib.suppress(RunFailed):
        reply = router.request("POST", "/generate", json.dumps(generate_body(prompt)))
        return json.loads(reply)["output_ids"]


def assert_conversations_return(pair, rng):
    """Three on two DP ranks, which taken in turn or by their rooms would each change ranks."""
    talks = [random_tokens(2100, rng) for _ in range(3)]
    assert [pair.ask(talk).cached_tokens for talk in talks] == [0] * 3
    assert [pair.ask(talk + random_tokens(50, rng)).cached_tokens for talk in talks] == [2048] * 3
