"""A public agentic PD recipe under Dynamo's KV router, on the installed SGLang.

It has two DP ranks a server, and smaller pools. Left out is what needs a GPU: MTP, the MoE
kernels and NVLink. The recipe's two flags and one variable that SGLang 1.0.1 refuses are spelt
as `dsv4-pools check` advises.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

import pytest
from support import SMALL
from support.commands import run
from support.connectors import eventually
from support.dashboards import unserved_selectors
from support.servers import ON, TWO_RANKS, assert_answers_as_cold

from sgl_dsv4_pools.testing.dynamo import DynamoPair
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S
from sgl_dsv4_pools.testing.server import ON_CPU, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE, write_model

pytestmark = pytest.mark.servers
BOTH = [
    *(ON, TWO_RANKS, "SGLANG_DISAGGREGATION_WAITING_TIMEOUT=900"),
    *("SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK=1", "SGLANG_DEFAULT_THINKING=1"),
    *("SGLANG_DSV4_REASONING_EFFORT=high", "SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT=1"),
    *("SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS=1", "SGLANG_OPT_USE_ONLINE_COMPRESS=0"),
    *("SGLANG_OPT_RELEASE_PREFILL_SWA=1", "SGLANG_ENABLE_UNIFIED_RADIX_TREE=1"),
    *("SGLANG_LOG_FORWARD_ITERS=1", "SGLANG_LOG_MS=1", "SGLANG_REQUEST_STATE_WAIT_TIMEOUT=60"),
    "DYN_SKIP_SGLANG_LOG_FORMATTING=1",
    *("--trust-remote-code", "--watchdog-timeout=86400", "--stream-interval=60"),
    *("--tp-size=2", "--attn-dp-size=2", "--ep-size=2", "--enable-dp-lm-head"),
    *("--moe-dense-tp-size=1", "--load-balance-method=total_tokens", "--mem-fraction-static=0.9"),
    *("--cuda-graph-max-bs-decode=4", "--disable-flashinfer-autotune"),
]
PREFILL = [
    *("--enable-hierarchical-cache", "--hicache-write-policy=write_back", "--hicache-ratio=4"),
    *("--hicache-io-backend=direct", "--max-total-tokens=6144", "--swa-full-tokens-ratio=0.9"),
]
DECODE = ["SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION=8", "--disaggregation-decode-enable-radix-cache"]
FRONTEND = [
    *("--router-mode=kv", "--router-session-affinity-ttl-secs=3600"),
    *("--active-decode-blocks-threshold=None", "--active-prefill-tokens-threshold=None"),
    "--active-prefill-tokens-threshold-frac=None",
]


def kv_events():
    """Each DP rank takes the next port."""
    config = {"publisher": "zmq", "topic": "kv-events", "endpoint": f"tcp://*:{free_port()}"}
    return f"--kv-events-config={json.dumps(config)}"


@pytest.fixture(scope="module", params=["1.6.1", pytest.param("1.7", marks=pytest.mark.slow)])
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    write_model(folder / "model", SMALL)
    (folder / "flip").touch()
    decode = [*BOTH, *DECODE, kv_events(), f"{FLIP_FILE_VARIABLE}={folder / 'flip'}"]
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        if request.param == "1.7":
            if not (newer := Path(sys.prefix, "releases", "dynamo-1.7")).is_dir():
                pytest.skip(f"Dynamo's 1.7 pre-release is not in {newer}")
            patch.setenv("PYTHONPATH", str(newer), prepend=os.pathsep)
        prefill = [*BOTH, *PREFILL, kv_events()]
        pair = DynamoPair(cleanup, folder, "mooncake", prefill, decode, ON_CPU, FRONTEND)
        wait_until_ready(pair.prefill, pair.decode)
        pair.wait_for_routes()
        patch.setenv("DYN_SYSTEM_PORT", str(pair.prefill.port))
        pair.url, pair.flip = f"http://127.0.0.1:{pair.frontend.port}", folder / "flip"
        # Dynamo 1.7's frontend does not list its workers.
        workers = (pair.prefill, pair.decode) if request.param == "1.7" else ()
        pair.workers = [f"{worker.host}:{worker.port}" for worker in workers]
        yield pair


def verify(fleet):
    servers = [f"--server={address}" for address in fleet.workers]
    return run("verify", "--json", "--rounds=30", fleet.url, *servers)


def test_answers_host_hits_and_features(fleet, cold):
    assert_answers_as_cold(fleet, cold)
    for token in range(3, 13):  # enough to push the conversations out of both ranks' GPU pools
        fleet.ask([token] * 2000)
    assert_answers_as_cold(fleet, cold)
    assert fleet.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    assert fleet.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0
    applied = "dynamo_component_kv_cache_events_applied", 'event_type="stored"', 'status="ok"'
    assert eventually(lambda: fleet.frontend.metric(*applied))
    for worker, features in (
        (fleet.prefill, "pools handoff gather pairing host weights-check verify early-send"),
        (fleet.prefill, "neighbours prefill-affinity swa-trim"),
        (fleet.decode, "pools best-fit pairing retraction decode-cache affinity verify"),
    ):
        for feature in features.split():
            assert worker.metric("sglang:dsv4_pools_feature_active", f'feature="{feature}"') == 2


def test_verify_finds_the_workers_and_proves_every_path(fleet):
    result = verify(fleet)
    assert [row for row in result.json["paths"] if row["outcome"] != "proved"] == []
    assert (result.status, result.json["errors"]) == (0, [])
    assert len(result.json["paths"]) == 2 * 5


def test_verify_names_a_flipped_entry(fleet):
    fleet.flip.write_text("arrived:c4/2")
    try:
        result = verify(fleet)
    finally:
        fleet.flip.write_text("")
    differing = {row["detail"] for row in result.json["paths"] if row["outcome"] == "differs"}
    assert (result.status, differing) == (1, {"in c4/2"})


def test_check_takes_the_frontend(fleet):
    if fleet.workers:
        run("check", "--live", fleet.url).assert_refused("Name each worker as HOST:PORT")
    result = run("check", "--json", "--live", *fleet.workers or [fleet.url])
    assert (result.status, result.json["findings"]) == (0, []), result.out


def test_the_workers_are_ready_and_serve_the_dashboards_metrics(fleet):
    workers = fleet.prefill, fleet.decode
    for worker in workers:
        assert json.loads(worker.request("GET", "/engine/dsv4_pools/ready")) == {"status": "ready"}
        assert json.loads(worker.request("GET", "/health"))["status"] == "ready"
    assert unserved_selectors("".join(w.request("GET", "/metrics") for w in workers)) == []


def test_a_client_that_leaves_has_its_request_aborted(fleet, cold):
    body = {"model": "dsv4", "prompt": [7] * 900, "max_tokens": 7000, "ignore_eos": True}
    client = HTTPConnection("127.0.0.1", fleet.frontend.port, timeout=REQUEST_TIMEOUT_S)
    headers = {"Content-Type": "application/json"}
    client.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
    assert client.getresponse().readline().startswith(b"data:")
    client.close()
    assert eventually(lambda: fleet.decode.metric("sglang:num_aborted_requests_total"), 20)
    prompt, answer = cold[0][-1]
    assert fleet.ask(prompt).tokens == answer


def test_sigterm_stops_the_workers(fleet):
    """It comes last, as it uses the pair up."""
    for worker in (fleet.prefill, fleet.decode):
        os.kill(worker.pid, signal.SIGTERM)
    assert eventually(lambda: not (fleet.prefill.is_running or fleet.decode.is_running), 30)
    assert all("engine shutdown" in w.log.lower() for w in (fleet.prefill, fleet.decode))
