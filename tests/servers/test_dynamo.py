"""Under Dynamo, on the SGLang releases that it ships, and what it cannot do on a later one."""

import json
import os

import pytest
from support import release_folder
from support.connectors import eventually
from support.servers import ON, assert_answers_as_cold

from sgl_dsv4_pools.compat.dynamo import needs_bridge
from sgl_dsv4_pools.testing.dynamo import DynamoPair, Worker, as_variables
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import ON_CPU, wait_until_ready

pytestmark = pytest.mark.servers
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-size=1", "--max-total-tokens=4096"]
HOST_TIER += ["--swa-full-tokens-ratio=0.9"]


@pytest.fixture(
    params=["0.5.21", *(pytest.param(r, marks=pytest.mark.slow) for r in ("0.5.22", "0.5.23"))]
)
def release(request, monkeypatch):
    paths = [str(release_folder(request.param)), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    return request.param


def test_our_flags_reach_dynamo_as_variables():
    words = [ON, "--dsv4-pools-disable", "gather", "--dsv4-pools-staging-mb=4", "--tp-size", "2"]
    assert as_variables(words) == [
        *("SGLANG_ENABLE_DSV4_POOLS=1", "SGLANG_DSV4_POOLS_DISABLE=gather"),
        *("SGLANG_DSV4_POOLS_STAGING_MB=4", "--tp-size", "2"),
    ]


def test_dynamo_gets_host_hits_our_metrics_and_kv_events(cleanup, folder, cold, release):
    events = json.dumps({"publisher": "zmq", "endpoint": f"tcp://*:{free_port()}"})
    # A typed 0.8 bounds a size, and SGLang's default of 0.8 does not.
    prefill = [ON, *HOST_TIER, "--kv-events-config", events, "--hicache-host-memory-fraction=0.8"]
    pair = DynamoPair(cleanup, folder, "mooncake", prefill, [ON], ON_CPU, ["--router-mode=kv"])
    wait_until_ready(pair.prefill, pair.decode)
    assert_answers_as_cold(pair, cold)
    assert f"on SGLang {release}: active: pools, host, layout-check" in pair.prefill.log
    assert "the host tier may take 0.8 of" in pair.prefill.log
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    assert 0.99e9 < pair.prefill.metric("sglang:dsv4_pools_host_bytes") <= 1e9
    applied = "dynamo_component_kv_cache_events_applied", 'event_type="stored"', 'status="ok"'
    assert eventually(lambda: pair.frontend.metric(*applied))


@pytest.mark.slow
def test_dynamo_is_told_of_a_mismatch_by_name(cleanup, folder, release):
    prefill = [ON, "SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16"]
    pair = DynamoPair(cleanup, folder, "mooncake", prefill, [ON], ON_CPU)
    wait_until_ready(pair.prefill, pair.decode)
    for _ in range(2):
        with pytest.raises(RunFailed, match="HTTP 5"):
            pair.ask([5] * 300)
    assert "disagree on the state dtype: bfloat16 on prefill, float32 on decode" in pair.decode.log
    assert pair.decode.metric("sglang:dsv4_pools_refused_peers_total", 'cause="layout"') == 1
    with pytest.raises(RunFailed, match=r"HTTP 500.*state dtype"):
        pair.decode.request("GET", "/engine/dsv4_pools/ready")


@pytest.mark.parametrize(
    ("pin", "release", "expected"),
    [("0.5.21", "1.0.1", True), ("0.5.22", "0.5.22", False), ("1.0.1", "1.0.1", False)],
)
def test_only_a_dynamo_for_an_older_sglang_is_bridged(pin, release, expected):
    requirements = ["sglang-kernel==0.3.1", f"sglang[diffusion]=={pin}; extra == 'sglang'"]
    assert needs_bridge(requirements, release) is expected


def test_gateway_workers_are_refused_before_the_model_loads(cleanup, folder):
    words = [ON, "--gateway-workers=2"]
    worker = cleanup.enter_context(Worker("prefill", folder, words, ON_CPU, "nixl", free_port()))
    with pytest.raises(RunFailed, match="Drop --gateway-workers"):
        wait_until_ready(worker)
    assert "Load weight" not in worker.log
