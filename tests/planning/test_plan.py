import json
import shlex
import subprocess
import sys

import pytest
from support.commands import run

from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.testing.weightless.setup import write_model

TP8 = ("--model", "flash", "--tp", 8, "--tokens", "1M")


def plan(*words):
    result = run("plan", "--json", *words)
    assert result.status == 0, result
    return result.json


@pytest.mark.parametrize(
    ("model", "entries", "page_bytes"),
    [("flash", 62, 998_208), ("deepseek-ai/DeepSeek-V4-Pro", 91, 1_430_208)],
)
def test_the_headline_figures(model, entries, page_bytes):
    got = plan("--model", model, *TP8[2:], "--node-dram", "1.83TiB", "--dram-utilization", 0.8)
    assert (got["kv_entries"], got["page_bytes"]) == (entries, page_bytes)
    assert (got["device_tokens"], got["host_gb_per_rank"]) == (1 << 20, 201)
    assert got["host_tokens"] > 10 * got["stock_host_tokens"]
    assert "--hicache-size 201 --hicache-host-memory-fraction 0.8" in got["flags"]


def test_flash_hands_over_and_stock_stages_what_was_measured():
    got = plan(*TP8, "--host-gb", 160)
    assert round(got["handoff_bytes"] / 1e6) == 519
    assert plan(*TP8)["stock_gpu_staging_bytes"] == plan(*TP8)["stock_host_tokens"] == 0
    assert round(got["stock_gpu_staging_bytes"] / 1e6) == 586


@pytest.mark.parametrize(
    "size", ["160", "160GB", "160 gb", "160G", "0.16TB", "160,000 MB", "149.1GiB"]
)
def test_sizes_as_typed(size):
    assert plan(*TP8, "--host-gb", size) == plan(*TP8, "--host-gb", 160)


def test_dp_attention_in_either_spelling_shares_nothing():
    old, new = (
        plan(*TP8, "--host-gb", 160, *words)
        for words in (("--dp", 8, "--enable-dp-attention"), ("--attn-dp-size", 8))
    )
    assert old == new
    assert (new["host_sharers"], new["dp_groups"]) == (1, 8)


def test_a_group_over_two_nodes_has_a_copy_on_each():
    got = plan("--model", "pro", "--tp", 16, "--tokens", "1M", "--node-dram", "1.83 tib")
    assert (got["host_sharers"], got["host_gb_per_rank"]) == (8, 201)
    assert "--nnodes 2" in got["flags"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--host-gb", 250, "--node-dram", "1.83TiB"), "--host-gb 201 or less"),
        (("--gpu-headroom", "10MB"), "over the headroom of 10 MB"),
    ],
)
def test_what_does_not_fit_exits_1_and_gives_no_command(words, cause):
    result = run("plan", *TP8, *words)
    assert result.status == 1
    assert cause in result.out
    assert "launch_server" not in result.out


def test_the_flags_quote_a_path_and_pass_check(tmp_path):
    folder = tmp_path / "my $(model); it's"
    write_model(folder, PRESETS["pro"])
    words = ("--host-gb", 9, "--speculative-algorithm", "nextn", "--disaggregation-mode", "prefill")
    flags = plan("--model", folder / "config.json", *TP8[2:], *words)["flags"]
    assert shlex.split(flags)[:2] == ["--model-path", str(folder)]
    assert run("check", "--json", "--prefill", flags).json["findings"] == []


def test_a_hub_name_is_read_from_the_local_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tuned"
    write_model(repository / "snapshots" / "abc", PRESETS["pro"])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert plan("--model", "someone/tuned", "--tokens", "1M")["kv_entries"] == 91
    run("plan", "--model", "someone/other", "--tokens", "1M").assert_refused("Hugging Face")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--host-gb", "-5GB"), "--host-gb must be a size"),
        (("--host-gb", "nan"), "--host-gb must be a size"),
        (("--node-dram", "1,83TiB"), "--node-dram must be a size"),
        (("--node-dram", "1TB", "--dram-utilization", 80), "at most 1 (100%)"),
        (("--dram-utilization", "80%"), "needs --node-dram"),
        (("--gpu-kv-gb", "1"), "lower --max-running-requests"),
        (("--tokens", "1k"), "window pages"),
        (("--tp", "0"), "--tp-size must be a whole number"),
        (("--tp", "1e6"), "over the limit"),
        (("--attn-dp-size", 3), "multiple of 3"),
        (("--tp", 16), "8 output groups"),
        (("--dp", 8), "--attn-dp-size 8"),
        (("--env", "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW=1"), "cache variable"),
        (("--env", "PATH=x"), "cache variable"),
        (("--model", "nothing"), "no model at"),
        (("--trace", "absent"), "cannot read"),
        (("--trace", "absent", "--plot", "x.txt"), ".png"),
        (("--bogus",), "unrecognized"),
    ],
)
def test_bad_input(words, cause):
    run("plan", *TP8, *words).assert_refused(cause)


def test_neither_command_imports_torch_or_sglang(tmp_path):
    trace = tmp_path / "trace.json"
    trace.write_text(json.dumps({"requests": [{"in": 256, "out": 1, "hash_ids": [1, 2, 3, 4]}]}))
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "sglang", "numpy", "triton"]))
from sgl_dsv4_pools.cli.main import main
sys.exit(
    main(["plan", "--model", "pro", "--tokens", "1M", "--host-gb", "9", "--trace", {str(trace)!r}])
    or main(["check", "--prefill", "--tp 8", "--decode", "--tp 8"])
)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
