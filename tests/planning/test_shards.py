"""`plan` and `check` with --dsv4-pools-shard-kv."""

import pytest
from support.commands import run

from sgl_dsv4_pools.bench.split import server_tokens

SERVE = "sglang serve deepseek-ai/DeepSeek-V4-Flash --tp 8"
OURS = f"{SERVE} --enable-dsv4-pools"
SHARDED = f"{OURS} --dsv4-pools-shard-kv"


def test_plan_has_the_tokens_of_the_servers_own_sizing(tmp_path):
    (case,) = (case for case in server_tokens("cpu") if case.name == "server-tokens/w8")
    (launch := tmp_path / "decode.sh").write_text(
        f"{SHARDED} --disaggregation-mode decode --max-running-requests 256 "
        "--swa-full-tokens-ratio 0.002 --speculative-algorithm EAGLE "
        "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    )
    plan = run("plan", "--json", launch, "--gpu-kv-gb", 40).json
    assert (plan["stock_device_tokens"], plan["device_tokens"]) == (case.baseline, case.ours)
    assert plan["device_bytes"] + plan["gpu_staging"]["shards"] <= 40e9
    assert "--dsv4-pools-shard-kv" in plan["flags"]


def test_the_slabs_follow_the_context_length_however_it_is_spelled(tmp_path):
    def slabs(context):
        (launch := tmp_path / "single.sh").write_text(f"{SHARDED} --context-length {context}")
        return run("plan", "--json", launch, "--gpu-kv-gb", 40).json["gpu_staging"]["shards"]

    assert slabs("128Ki") == slabs(131072) < slabs("1M")


@pytest.mark.parametrize(
    ("prefill", "decode", "cause"),
    [
        (SERVE, SHARDED, "cannot send each rank its own pages"),
        (f"{OURS} --dsv4-pools-disable handoff", SHARDED, "cannot send each rank"),
        (SHARDED, SERVE, "a stock decode"),
        (f"{SHARDED} --enable-hierarchical-cache", OURS, "cannot run with --enable-hierarchical"),
        (OURS, f"{SHARDED} --attn-dp-size 8", "there is one"),
        (OURS, f"{SHARDED} --nnodes 2", "on one node"),
        (OURS, f"{SHARDED} --dsv4-pools-disable indexer", "needs indexer"),
        (OURS, f"{SHARDED} --dsv4-pools-shard-replicate-queries 2,3", "names layer 3"),
        (OURS, f"{SHARDED} --dsv4-pools-shard-replicate-queries some", "all, or numbers"),
        (OURS, f"{OURS} --dsv4-pools-shard-stride 2", "Add --dsv4-pools-shard-kv"),
    ],
)
def test_check_names_what_cannot_shard(prefill, decode, cause):
    done = run("check", "--prefill", prefill, "--decode", decode)
    assert done.status
    assert cause in done.out + done.err


def test_check_passes_a_sharded_decode():
    decode = f"{SHARDED} --dsv4-pools-shard-replicate-queries 2 4 --dsv4-pools-shard-stride 2"
    assert run("check", "--prefill", OURS, "--decode", decode).status == 0
