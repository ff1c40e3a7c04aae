"""`plan` and `check` with --dsv4-pools-shard-kv."""

import pytest
from support.commands import run

from sgl_dsv4_pools.bench.sharding_server import server_tokens

SERVE = "sglang serve deepseek-ai/DeepSeek-V4-Flash --tp 8"
OURS = f"{SERVE} --enable-dsv4-pools"
SHARDED = f"{OURS} --dsv4-pools-shard-kv"
_QUERIES = "--dsv4-pools-shard-replicate-queries"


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
        (OURS, f"{SHARDED} --enable-streaming-session", "with --enable-streaming-session"),
        (OURS, f"{SHARDED} --enable-session-radix-cache", "with --enable-session-radix-cache"),
        (OURS, f"{SHARDED} --enable-two-batch", "with --enable-two-batch-overlap"),
        (OURS, f"{SHARDED} --speculative-adaptive", "with --speculative-adaptive"),
        (OURS, f"SGLANG_FLASHINFER_AUTOTUNE_EXTEND=true {SHARDED}", "with SGLANG_FLASHINFER"),
        (f"{SHARDED} --attn-cp-size 2", OURS, "with --attn-cp-size"),
        (f"{SHARDED} --cuda-graph-backend-prefill full", OURS, "prefills outside graphs"),
        (OURS, f"{SHARDED} --dsv4-attn-backend trtllm {_QUERIES} all", "needs --dsv4-attn-backend"),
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


@pytest.mark.parametrize(
    ("variable", "flags", "status"),
    [
        ("", "--attn-dp-size 2 --moe-a2a-backend pplx", 1),
        ("", "--attn-dp-size 2 --moe-a2a-backend deepep_v2", 0),
        ("SGLANG_DEEPEP_V2_FORCE_MAX_LEN=1", "--attn-dp-size 2 --moe-a2a-backend deepep_v2", 1),
        ("", "--moe-a2a-backend pplx", 0),
    ],
)
def test_check_refuses_a_single_server_that_pads_decode_to_prefill(
    variable, flags, status, tmp_path
):
    (launch := tmp_path / "single.sh").write_text(f"{variable} {SHARDED} {flags}")
    assert run("check", launch).status == status


def test_the_slabs_follow_the_gpus_default_chunk(tmp_path):
    def slabs(*words):
        (launch := tmp_path / "single.sh").write_text(SHARDED)
        return run("plan", "--json", launch, "--gpu-kv-gb", 40, *words).json["gpu_staging"][
            "shards"
        ]

    assert slabs("--gpu", "h200") < slabs("--gpu", "b200") == slabs("--chunked-prefill-size", 16384)


def test_check_passes_a_sharded_decode():
    decode = f"SGLANG_FLASHINFER_AUTOTUNE_EXTEND=0 {SHARDED} {_QUERIES} 2 4"
    decode += " --dsv4-pools-shard-stride 2"
    assert run("check", "--prefill", OURS, "--decode", decode).status == 0
