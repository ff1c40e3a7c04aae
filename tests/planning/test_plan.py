import json
import shlex
import subprocess
import sys
from itertools import pairwise

import pytest
from support.commands import run

from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.launchfiles.command import Reading
from sgl_dsv4_pools.launchfiles.files import read_files
from sgl_dsv4_pools.testing.weightless.setup import write_model

FP4 = "--enable-deepseek-v4-fp4-indexer"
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


def flags_of(plan):
    return dict(pairwise(shlex.split(plan["flags"])))


def test_sglangs_own_flags_have_its_units():
    assert plan(*TP8[:4], "--max-total-tokens", "1M")["device_tokens"] == 999_936
    assert (
        plan(*TP8[:4], "--max-total-tokens", "1Mi") == plan(*TP8, "--hicache-size", 0) == plan(*TP8)
    )


def test_a_prompt_larger_than_the_pool_is_a_problem(tmp_path):
    request = {"input_length": 70_000, "hash_ids": list(range(137))}
    (trace := tmp_path / "t.jsonl").write_text(json.dumps(request))
    for words in (("--prompt-tokens", 70_000), ("--trace", trace)):
        result = run("plan", "--json", "--model", "flash", "--tokens", "64k", *words)
        assert (result.status, "70,000 tokens is larger" in result.json["problems"][0]) == (1, True)


def test_v41_by_name_drafts_its_configs_block():
    words = (
        "--model",
        "deepseek-ai/DeepSeek-V4.1-Flash",
        *TP8[2:],
        "--speculative-algorithm",
        "dspark",
    )
    assert flags_of(plan(*words))["--chunked-prefill-size"] == "8192"
    assert plan(*words, "--speculative-num-draft-tokens", 6)["pools"] == plan(*words)["pools"]
    run("plan", *words, "--speculative-num-draft-tokens", 8).assert_refused("block size: 6")


def test_a_gpu_sets_the_room_the_nodes_and_the_formats():
    small, large = (plan("--model", "pro", "--tp", 8, "--gpu", gpu) for gpu in ("H200", "gb300"))
    assert small["estimated_weight_bytes"] * 8 == pytest.approx(865e9, rel=0.05)
    assert small["device_bytes"] == pytest.approx(small["estimated_kv_bytes"], rel=0.01)
    assert large["device_tokens"] > 4 * small["device_tokens"]
    assert (flags_of(small).get("--nnodes"), flags_of(large)["--nnodes"]) == (None, "2")
    assert "Estimate: weights take" in run("plan", *TP8, "--gpu", "h100").out
    assert plan(*TP8, "--gpu", "b200", FP4)["page_bytes"] < plan(*TP8)["page_bytes"]
    run("plan", *TP8, "--gpu", "h100", FP4).assert_refused("Hopper")


@pytest.mark.parametrize("more", [(), ("--tokens", "1M")])
def test_weights_that_do_not_fit_are_a_problem(more):
    result = run("plan", "--model", "pro", "--tp", 8, "--gpu", "h100", *more)
    assert (result.status, "Does not fit: by estimate" in result.out) == (1, True)


SCRIPT = """\
export SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16
COMMON=(--model-path /mnt/DeepSeek-V4-Pro --tp "$TP" --max-total-tokens 1M --cuda-graph-max-bs 8)
sglang serve "${COMMON[@]}" --disaggregation-mode decode --dp 8 --enable-dp-attention &
sglang serve "${COMMON[@]}" --disaggregation-mode prefill --port $PORT --api-key hush \\
  --enable-hierarchical-cache --hicache-ratio 3 --trust-remote-code
"""


def test_a_files_server_is_planned_as_if_typed(tmp_path):
    (path := tmp_path / "launch.sh").write_text(SCRIPT)
    run("plan", path).assert_refused("--env TP=")
    got = plan(path, "--env", "TP=8")
    typed = ["--model", "pro", "--tp", 8, "--tokens", 10**6, "--disaggregation-mode", "prefill"]
    typed = plan(*typed, "--hicache-ratio", 3, "--env", "SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16")
    assert {key: got[key] for key in typed} | {"flags": "", "notes": []} == typed | {"flags": ""}
    assert got["flags"].startswith("--model-path /mnt/DeepSeek-V4-Pro")
    assert got["flags"].endswith("--cuda-graph-max-bs-decode 8 --trust-remote-code")
    assert "leaves out --port, --api-key" in got["notes"][-1]
    assert run("check", "--strict", "--server", f"sglang serve {got['flags']}").status == 0
    for words in (("--server", 1), ("--disaggregation-mode", "decode")):
        assert plan(path, "--env", "TP=8", *words)["dp_groups"] == 8
    resized = flags_of(plan(path, "--env", "TP=8", "--host-gb", 50, "--tokens", "2M"))
    assert (resized["--hicache-size"], resized["--max-total-tokens"]) == ("50", "2097152")
    assert "--hicache-ratio" not in resized


def test_the_servers_of_the_shared_recipes_fit_their_gpus(shared_data):
    for path in sorted((shared_data / "recipes").rglob("*.yaml")):
        for number in range(len(read_files([path], Reading("1.0.1"))[0])):
            result = run("plan", path, "--server", number + 1)
            assert result.status == 0 or "online c128" in result.err, (path, result)


@pytest.mark.parametrize(("redirect", "status"), [(">/dev/full", 2), (">&-", 0), (">&- 2>&-", 0)])
def test_a_full_or_closed_stdout(redirect, status):
    command = f"{sys.executable} -m sgl_dsv4_pools.cli plan --model flash --tokens 1M {redirect}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    said = "dsv4-pools: cannot write to stdout: No space left on device\n"
    assert (done.returncode, done.stderr) == (status, said * bool(status))


def test_no_escape_code_reaches_the_terminal(tmp_path):
    write_model(folder := tmp_path / "a\x1b[31m\x9b", PRESETS["flash"])
    (script := folder / "s.sh").write_text(f"sglang serve '{folder}' --x\x1b --host \x1b")
    for words in (
        ("plan", script, "--tokens", "1M"),
        ("check", script),
        ("plan", *TP8, "--trace", folder),
    ):
        result = run(*words)
        assert "[31m" in result.out + result.err
        assert not {"\x1b", "\x9b"} & set(result.out + result.err)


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


@pytest.mark.parametrize(
    ("words", "nodes"), [(("--gpu", "b200"), "4"), (("--tp", 16), "4"), (("--tp", 8), None)]
)
def test_a_files_nodes_stand_until_its_ranks_change(words, nodes, tmp_path):
    (path := tmp_path / "launch.sh").write_text("sglang serve pro --tp 16 --nnodes 4")
    assert flags_of(plan(path, "--tokens", "1M", *words)).get("--nnodes") == nodes


@pytest.mark.parametrize(("context", "status"), [("8192", 1), ("64k", 1), ("65Ki", 0)])
def test_a_prompt_must_fit_the_files_context(context, status, tmp_path):
    (path := tmp_path / "launch.sh").write_text(f"sglang serve flash --context-length {context}")
    assert plan(path, "--tokens", "1M")["ok"]
    result = run("plan", path, "--tokens", "1M", "--prompt-tokens", "64k")
    assert (result.status, "longer than the --context-length" in result.out) == (status, status)
