"""Each way of turning the plugin on."""

import json
import sys
import time
from pathlib import Path

import pytest

from sgl_dsv4_pools.testing.pair import cold_answer
from sgl_dsv4_pools.testing.process import Process, RunFailed
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import environment

pytestmark = pytest.mark.servers

ENGINE = """
import pathlib, sys, time, sglang

started = pathlib.Path(__file__).with_name("started")

if __name__ != "__main__":  # in the scheduler: a transfer thread dies once the engine is up
    from sglang.srt.disaggregation.common.utils import FastQueue

    def broken_get(self):
        while not started.exists():
            time.sleep(0.1)
        raise MemoryError

    FastQueue.get = broken_get
else:
    engine = sglang.Engine(
        model_path=sys.argv[1], load_format="dummy", device="cpu", skip_tokenizer_init=True,
        max_total_tokens=8192, swa_full_tokens_ratio=0.5, max_running_requests=4,
        context_length=4096, grammar_backend="none", log_level="info",
        disaggregation_mode="prefill", disaggregation_transfer_backend="mooncake",
    )
    print("engine started")
    started.touch()
    time.sleep(60)
    print("still healthy")
    engine.shutdown()
"""


@pytest.mark.slow
def test_sglang_serve_with_a_config_file(cleanup, folder, cold):
    config = folder / "server.yaml"
    config.write_text("enable-dsv4-pools: true\ndsv4-pools-disable: [gather, best-fit]\n")
    launcher = [str(Path(sys.executable).with_name("sglang")), "serve"]
    server = Server("single", folder, ["--config", str(config)], launcher=launcher)
    cleanup.callback(server.stop)
    wait_until_ready(server)
    assert "dsv4-pools layout: 6 KV entries" in server.log
    assert [cold_answer(server, prompt) for prompt, _ in cold[0]] == [a for _, a in cold[0]]


def test_engine_takes_the_twins_and_stops_when_a_transfer_thread_dies(cleanup, folder):
    (script := folder / "engine.py").write_text(ENGINE)
    twins = {
        "SGLANG_ENABLE_DSV4_POOLS": "1",
        "SGLANG_DSV4_POOLS_STAGING_MB": "8",
        "SGLANG_DSV4_POOLS_DISABLE": "best-fit",
    }
    command = [sys.executable, str(script), str(folder / "model")]
    engine = Process("engine", command, environment("cpu") | twins, folder)
    cleanup.callback(engine.stop)
    while engine.is_running:
        time.sleep(0.2)
    assert "engine started" in engine.log
    assert "active: pools, handoff, gather (8 MiB staging), pairing" in engine.log
    assert "a PD transfer thread died" in engine.log
    assert "still healthy" not in engine.log


@pytest.mark.slow
def test_another_model_stops_start_up(cleanup, folder):
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    (folder / "model/config.json").write_text(json.dumps(llama | {"max_position_embeddings": 8192}))
    server = Server("single", folder, ["--enable-dsv4-pools"])
    cleanup.callback(server.stop)
    with pytest.raises(RunFailed, match="did not start"):
        wait_until_ready(server)
    assert "the model is LlamaForCausalLM, not DeepSeek-V4. Drop --enable-dsv4-pools" in server.log
