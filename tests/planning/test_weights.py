"""What `plan` takes the weights and the draft to be."""

import json

import pytest
from support.commands import run

from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.testing.model import cache_config

V41 = "sglang serve deepseek-ai/DeepSeek-V4.1-Flash --tp 4"
TABLE_BYTES = 768 * 10**6 * 256


@pytest.fixture
def plan(tmp_path):
    def planned(command, *words):
        (path := tmp_path / "launch.sh").write_text(command)
        result = run("plan", "--json", path, "--gpu", "b300", "--concurrency", 1, *words)
        assert result.status == 0, result
        return result.json

    return planned


def write_config(folder, **more):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(cache_config(PRESETS["flash"]) | more))
    return folder


@pytest.mark.parametrize(
    ("command", "experts"),
    [
        ("sglang serve /w/DeepSeek-V4-Flash-FP8/", "fp8"),
        ("sglang serve /hub/models--x--DeepSeek-V4-Flash-FP8/snapshots/0a1b", "fp8"),
        ("sglang serve /w/deepseek_v4_flash_fp8_v2", "fp8"),
        ("sglang serve /model --served-model-name DeepSeek-V4-Flash-Base", "fp8"),
        ("SGLANG_DSV4_FP4_EXPERTS=0 sglang serve /w/DeepSeek-V4-Flash", "fp8"),
        ("sglang serve /base/fp8/DeepSeek-V4-Flash", "fp4"),
    ],
)
def test_the_experts_format_follows_the_name(plan, command, experts):
    weights = {"fp4": 160e9, "fp8": 290e9}[experts]
    assert 4 * plan(f"{command} --tp 4")["estimated_weight_bytes"] == pytest.approx(
        weights, rel=0.05
    )


def test_a_checkpoints_own_tensors_outrank_its_name(plan, tmp_path):
    folder = write_config(tmp_path / "DeepSeek-V4-Flash-FP4")
    header = json.dumps({"layers.0.ffn.experts.0.w1.weight": {"dtype": "F8_E4M3"}}).encode()
    (folder / "1.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert plan(f"sglang serve {folder} --tp 4")["expert_format"] == "fp8"


@pytest.mark.parametrize(
    ("command", "saved_bytes"),
    [
        (f"""{V41} --engram-config '{{"placement": "cpu"}}'""", TABLE_BYTES / 4),
        (f"""{V41} --engram-config='{{"placement":"cpu"}}'""", TABLE_BYTES / 4),
        (f"SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE=1 {V41}", TABLE_BYTES / 4),
        (f"""{V41} --engram-config '{{"group_size": 8}}'""", TABLE_BYTES / 8),
        (f"{V41} --cpu-offload-gb 10", 10 << 30),
    ],
)
def test_what_is_not_on_the_gpu_leaves_room(plan, command, saved_bytes):
    saved = plan(V41)["estimated_weight_bytes"] - plan(command)["estimated_weight_bytes"]
    assert saved == pytest.approx(saved_bytes, abs=2)


def test_dspark_has_a_stage_for_each_target_layer(plan, tmp_path):
    def stages(model, flags):
        pools = plan(f"sglang serve {model} --tp 4 --speculative-algorithm {flags}")["pools"]
        return sum(pool["entries"] for pool in pools if pool["name"] == "draft_window")

    model = write_config(tmp_path / "target", dspark_target_layer_ids=[39, 40, 41, 42])
    draft = write_config(tmp_path / "draft", dspark_target_layer_ids=[41, 42])
    assert (stages(model, "DSPARK"), stages(model, "EAGLE")) == (4, 1)
    assert stages(model, f"DSPARK --speculative-draft-model-path {draft}") == 2
    assert stages("deepseek-ai/DeepSeek-V4-Flash-DSpark", "DSPARK") == 3


def test_encoder_replay_hits_without_swa_pages(plan):
    replay = plan(f"{V41} --enable-encoder-swa-bounded-replay --max-running-requests 8")
    assert replay["device_windows"] == 0
    figures = [each["decision"]["figures"]["planned"] for each in (replay, plan(V41))]
    assert figures[0]["computed_tokens"] == figures[1]["computed_tokens"]


def test_a_gb_of_host_memory_holds_nearly_twice_the_swa_pages(plan):
    hosted = f"{V41} --speculative-algorithm DSPARK --enable-hierarchical-cache"
    trimmed = plan(hosted)
    for cause in ("--dsv4-pools-disable swa-trim", "--hicache-storage-backend file"):
        whole = plan(f"{hosted} {cause}")
        assert whole["host_window_bytes"] > 1.8 * trimmed["host_window_bytes"]
        assert 1.8 * whole["host_windows"] < trimmed["host_windows"]
        assert whole["host_gb_per_rank"] >= 0.999 * trimmed["host_gb_per_rank"]


def test_under_encoder_replay_the_host_tier_is_ours_and_has_kv_pages_alone(plan):
    flags = "--enable-encoder-swa-bounded-replay --enable-hierarchical-cache --hicache-size 10"
    replay = plan(f"{V41} {flags}")
    assert (replay["host_windows"], replay["host_sharers"]) == (0, 4)
    assert replay["host_tokens"] == pytest.approx(40e9 / replay["token_bytes"], rel=0.001)
