"""What `plan` and `check` say, beside what SGLang's own code does."""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache import deepseek_v4_memory_pool as stock
from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.base_spec_worker import HiCacheDraftMode
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from support import V41, release_folder
from support.commands import run

from sgl_dsv4_pools.config.flags import read_settings
from sgl_dsv4_pools.config.hicache import TORCH_ALLOCATOR
from sgl_dsv4_pools.config.releases import TESTED_RELEASES
from sgl_dsv4_pools.config.sglang_settings import CHANGES, SETTINGS
from sgl_dsv4_pools.device.ranks import Ranks
from sgl_dsv4_pools.geometry.device_budget import stage_layers
from sgl_dsv4_pools.geometry.host_budget import HostRequest, plan_host
from sgl_dsv4_pools.geometry.model import PRESETS, V41_FLASH, ModelShape
from sgl_dsv4_pools.hicache import setup
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers
from sgl_dsv4_pools.launchfiles.launch import NAMES, setting_for
from sgl_dsv4_pools.launchfiles.parsers import sglang_parser
from sgl_dsv4_pools.planning.rules import combinations
from sgl_dsv4_pools.planning.rules.variables import _near_miss
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.weightless.setup import environment, write_model


@pytest.fixture(autouse=True)
def own_environment():
    with patch.dict(os.environ):  # SGLang sets variables as it resolves its flags
        yield


def resolved(flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    words = [word for word in shlex.split(flags) if word != "--enable-dsv4-pools"]
    server_args = ServerArgs.from_cli_args(parser.parse_args([*words, "--device", "cpu"]))
    server_args.resolve_once()
    return server_args


def publish(server_args):
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=0, gpu_id=0)
    runtime_context.publish(server_args, role="scheduler", ranks=ranks)


def configurator(shape, layers, attn_dp, draft_stages=0):
    algorithm = runtime_context.get_spec().speculative_algorithm
    model = SimpleNamespace(
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        index_head_dim=128,
        context_len=1 << 20,
        window_size=128,
        compress_ratios=list(shape.ratios),
        hf_config=SimpleNamespace(kv_source_layer_ids=shape.kv_source_layers),
    )
    return DSV4PoolConfigurator(
        SimpleNamespace(
            kv_cache_dtype_str="fp8_e4m3",
            model_config=model,
            spec_algorithm=SpeculativeAlgorithm.from_string(algorithm),
            layer_info=SimpleNamespace(start_layer=layers.start, end_layer=layers.stop),
            pp_size=1,
            sliding_window_size=128,
            page_size=256,
            attn_dp_size=attn_dp,
            spec_aux_config=SimpleNamespace(dspark_num_stages=draft_stages),
        )
    )


def meta_pool(shape, layers, sizes, slots):
    """Real pools whose tensors have sizes but no memory."""
    return runtime.build_pool(
        TokenToKVPool,
        shape,
        sizes.full_max_total_num_tokens,
        "meta",
        swa_size=sizes.swa_max_total_num_tokens,
        c4_state_pool_size=sizes.c4_state_pool_size,
        num_req_slots=slots,
        start_layer=layers.start,
        end_layer=layers.stop,
        online_mtp_max_draft_tokens=runtime_context.get_spec().speculative_num_draft_tokens or 0,
    )


@pytest.mark.parametrize("seed", range(24))
def test_plan_is_what_the_configurator_and_the_pools_give(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    shape = V41 if seed % 8 == 7 else PRESETS[("flash", "pro")[seed % 2]]
    write_model(tmp_path, shape)
    role, drafts = (
        rng.choice(["null", "prefill", "decode"]),
        rng.choice([0, 0, 2, 4]) * (shape is not V41),
    )
    stages = 1 if shape is V41 or drafts else rng.choice([1, 2, 3])
    attn_dp, budget = rng.choice([1, 2, 4]), rng.randrange(12 * 10**9, 90 * 10**9)
    variables = {
        "SGLANG_DSV4_COMPRESS_STATE_DTYPE": rng.choice(["float32", "bf16"]),
        "SGLANG_OPT_USE_ONLINE_COMPRESS": rng.choice("001"),
        "SGLANG_EXPERIMENTAL_ONLINE_C128_MTP": "1",
    }
    flags = ["--tp-size", 4, "--pp-size", stages, "--attn-dp-size", attn_dp]
    flags += [
        "--disaggregation-mode",
        role,
        "--swa-full-tokens-ratio",
        rng.choice([0.02, 0.056, 0.3]),
    ]
    flags += ["--max-running-requests", rng.choice([8, 100, 256])]
    flags += ["--speculative-algorithm", "EAGLE", "--speculative-num-draft-tokens", drafts] * (
        drafts > 0
    )
    host = ["--host-gb", rng.randrange(2, 200)] * (role != "decode")
    fp4 = ["--enable-deepseek-v4-fp4-indexer"] * (rng.random() < 0.3)
    more = [f"--env={name}={value}" for name, value in variables.items()]
    words = ["--model", tmp_path, "--gpu-kv-gb", f"{budget}B", *flags, *host, *fp4, *more]
    plan = run("plan", "--json", *words).json

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(stock, "ONLINE_C128", variables["SGLANG_OPT_USE_ONLINE_COMPRESS"] == "1")
    server_args = resolved(plan["flags"].replace(" ".join(fp4) or "\0", ""))
    publish(server_args)
    ranges = [range(*get_pp_indices(len(shape.ratios), at, stages)) for at in range(stages)]
    assert ranges == stage_layers(len(shape.ratios), stages)
    with runtime_context.get_exec().kernel.override(enable_deepseek_v4_fp4_indexer=bool(fp4)):
        sizers = [configurator(shape, layers, attn_dp) for layers in ranges]
        budget -= (256 << 20) * (role == "prefill")
        if host:  # as the server's own hook has it
            parallel = SimpleNamespace(
                tp_size=server_args.tp_size,
                pp_size=stages,
                nnodes=server_args.nnodes,
                attn_tp_size=server_args.tp_size // attn_dp,
            )
            monkeypatch.setattr(setup, "get_parallel", lambda: parallel)
            monkeypatch.setattr(setup.HostTier, "_may_exchange", lambda _: True)
            budget = setup.HostTier(HostRequest(size_gb=host[1]), None).less_pinning(budget)
        tokens = min(
            sizer.calculate_pool_sizes(budget, 256).max_total_num_tokens for sizer in sizers
        )
        sizes = sizers[0].calculate_pool_sizes_from_max_tokens(tokens, 256)
        slots = sizers[0]._get_num_req_slots(sizers[0].requested_max_running_requests_per_worker)
        sized = [sizer.calculate_pool_sizes_from_max_tokens(tokens, 256) for sizer in sizers]
        pools = [meta_pool(shape, *stage, slots) for stage in zip(ranges, sized, strict=True)]
        draft = [meta_pool(ModelShape((0,)), range(1), sizes, slots)] * (drafts > 0)
    assert (plan["device_tokens"], plan["device_windows"] * 256) == (
        tokens,
        sizes.swa_max_total_num_tokens,
    )
    allocated = [
        sum(t.nbytes for held in (pool, *draft) for t in held._tensors()) for pool in pools
    ]
    assert plan["device_bytes"] == max(allocated)
    assert sum(pool["allocated_bytes"] for pool in plan["pools"]) == sum(allocated)
    assert plan["pages_per_entry"] == pools[0].addressed_pages

    if host:
        allocator = SimpleNamespace(size_full=tokens, size_swa=sizes.swa_max_total_num_tokens)
        ranks = [host_rank(pool, draft, allocator, 4 // attn_dp, monkeypatch) for pool in pools]
        real = plan_host(HostRequest(size_gb=host[1]), ranks)
        assert (plan["host_tokens"], plan["host_windows"]) == (real.tokens, real.swa_pages)


_STORE = "--hicache-storage-backend"


@pytest.mark.parametrize(
    ("words", "sharers", "pinned_gb"),
    [
        ("--host-gb 100", 8, 100),
        ("--hicache-ratio 5", 8, 150 / 8),
        (f"--hicache-ratio 5 {_STORE} file", 8, 150 / 8),
        (f"--hicache-ratio 5 {_STORE} fast_file", 8, 150 / 8),
        (f"--hicache-ratio 5 {_STORE} nixl", 1, 150),
        (f"--hicache-ratio 5 {_STORE} file --hicache-storage-key-scheme unified", 1, 150),
        (f"--hicache-ratio 5 {_STORE} file --hicache-host-memory-mode buffer_only", 1, 150),
        ("--hicache-ratio 5 --env SGLANG_HUGEPAGE_SIZE=2MB", 1, 150),
        (f"--host-gb 100 {_STORE} nixl --enable-memory-saver", 1, 100),
        ("--host-gb 100 --enable-memory-saver", 8, 800),
        ("--host-gb 100 --env SGLANG_MOONCAKE_CUSTOM_MEM_POOL=True", 8, 800),
        ("--host-gb 100 --env SGLANG_MOONCAKE_CUSTOM_MEM_POOL=INTRA_NODE_NVLINK", 8, 100),
        ("--host-gb 100 --env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", 8, 800),
        ("--host-gb 100 --env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False", 8, 100),
    ],
)
def test_the_server_and_plan_budget_what_a_rank_will_pin(words, sharers, pinned_gb, planned_tier):
    plan, host_tier = planned_tier(words)
    left = host_tier.less_pinning(30 * 10**9)
    assert 30 * 10**9 - left == pytest.approx(pinned_gb * 10**9 / 512, abs=1)
    assert plan["host_sharers"] == sharers
    assert plan["gpu_pinning_bytes"] <= 30 * 10**9 - left
    bare = run("plan", "--json", "--model", "flash", "--tp", 8, "--gpu-kv-gb", f"{left}B").json
    assert plan["device_tokens"] == bare["device_tokens"]


def test_a_late_cause_of_own_copies_names_the_memory_beyond_the_budget(planned_tier, caplog):
    _, host_tier = planned_tier("--hicache-ratio 5")
    host_tier.less_pinning(30 * 10**9)
    pool = runtime.build_pool(TokenToKVPool, ModelShape((4, 128)), 2048, "cpu")
    params = runtime.cache_context(None, pool, True).params
    sidecar = SimpleNamespace(mode=HiCacheDraftMode.SIDECAR, device_pools=[pool])
    with host_tier.sizing(lambda *_, **__: nullcontext(), params, sidecar, enabled=True):
        assert "takes 244 MiB of its GPU beyond the budget" in caplog.text


@pytest.fixture
def planned_tier(tmp_path, monkeypatch):
    """A TP8 plan, and the tier of a server with its flags, whose GPUs can map each other."""

    def planned(words):
        write_model(tmp_path, PRESETS["flash"])
        words = ["--model", tmp_path, "--tp", 8, "--gpu-kv-gb", 30, *words.split()]
        plan = run("plan", "--json", *words).json
        os.environ.update(plan["environment"])
        publish(resolved(plan["flags"]))
        monkeypatch.setattr(setup, "this_rank", lambda: Ranks(None))
        monkeypatch.setattr(setup, "register_stack_strategy", lambda _: None)
        monkeypatch.setattr(setup, "why_no_exchange", lambda *_: None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        return plan, setup.tier_of_this_rank(read_settings({}, {}), {}, {})

    return planned


@pytest.mark.parametrize("seed", range(12))
def test_v41s_swa_pages_are_sized_by_its_requests_as_sglang_does(seed, tmp_path):
    rng = random.Random(seed)
    write_model(tmp_path, V41_FLASH)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"dspark_block_size": 5}))
    role, attn_dp = ("null", "prefill", "decode")[seed % 3], rng.choice([1, 2])
    words = ["--tp", 4, "--attn-dp-size", attn_dp, "--disaggregation-mode", role]
    for some in (
        ["--max-running-requests", rng.choice([8, 100])],
        ["--chunked-prefill-size", 4096],
        ["--swa-prefix-tails", 7],
        ["--disable-radix-cache"],
    ):
        words += some * (rng.random() < 0.4)
    words += ["--speculative-algorithm", "DSPARK"] * (seed % 2)
    plan = run("plan", "--json", "--model", tmp_path, "--gpu-kv-gb", 60, *words).json
    publish(resolved(plan["flags"].replace("--speculative-algorithm DSPARK", "")))
    # SGLang resolves DSpark only beside a GPU.
    dspark = {"speculative_algorithm": "DSPARK", "speculative_num_draft_tokens": 6}
    budget = 60 * 10**9 - (256 << 20) * (role == "prefill")
    with runtime_context.get_spec().override(**dspark if seed % 2 else {}):
        sizes = configurator(V41_FLASH, range(40), attn_dp).calculate_pool_sizes(budget, 256)
    assert (plan["device_tokens"], plan["device_windows"] * 256) == (
        sizes.max_total_num_tokens,
        sizes.swa_max_total_num_tokens,
    )


@pytest.mark.parametrize(
    ("requests", "attn_dp", "drafts"), [(8, 1, False), (512, 2, False), (64, 1, True)]
)
def test_encoder_replay_is_sized_as_sglang_does(requests, attn_dp, drafts, tmp_path):
    write_model(tmp_path, V41_FLASH)
    words = ["--tp", 4, "--attn-dp-size", attn_dp, "--max-running-requests", requests]
    words += ["--model", tmp_path, "--chunked-prefill-size", 8192]
    more = ["--enable-encoder-swa-bounded-replay", "--gpu-kv-gb", 40]
    dspark = {}
    if drafts:
        more += ["--speculative-algorithm", "DSPARK", "--speculative-dspark-block-size", 5]
        dspark = {"speculative_algorithm": "DSPARK", "speculative_num_draft_tokens": 6}
    plan = run("plan", "--json", *words, *more).json
    # SGLang resolves both features only beside a GPU.
    publish(resolved(shlex.join(map(str, words)).replace("--model", "--model-path")))
    with (
        runtime_context.get_exec().features.override(enable_encoder_swa_bounded_replay=True),
        runtime_context.get_spec().override(**dspark),
    ):
        sizer = configurator(V41_FLASH, range(40), attn_dp, V41_FLASH.draft_layers)
        sizes = sizer.calculate_pool_sizes(40 * 10**9, 256)
    assert (plan["device_tokens"], plan["device_windows"]) == (sizes.max_total_num_tokens, 0)


def host_rank(pool, drafts, allocator, sharers, monkeypatch):
    # Tensors with no memory all lie at address 0.
    monkeypatch.setattr("sgl_dsv4_pools.pools.token_pool.require_disjoint", lambda _: None)
    monkeypatch.setattr(
        "sgl_dsv4_pools.hicache.host_pools.page_rows",
        lambda region, _: torch.empty(0, region.item_bytes),
    )
    return replace(DeviceBuffers.of(pool, drafts, trims=True).sizes(allocator), sharers=sharers)


EAGLE = "--speculative-algorithm EAGLE --speculative-eagle-topk 1 --speculative-num-steps"


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 4 --attn-dp-size 2 --page-size 64",
        f"{EAGLE} 3",
        "--enable-hierarchical-cache --hicache-ratio 2",
        "--tp 4 --attn-dp-size 3",
        "--tp 4 --attn-cp-size 3",
        "--tp 3 --nnodes 2",
        "--tp 4 --attn-dp-size 4 --chunked-prefill-size 2560",
        "--tp 16 --enable-prefill-cp --cp-strategy interleave",
        "--speculative-algorithm EAGLE",
        "--speculative-algorithm EAGLE --speculative-eagle-topk 1",
        EAGLE.replace("EAGLE", "NEXTN") + " 3",
        EAGLE.replace("topk 1", "topk 2") + " 3",
        f"{EAGLE} 3 --pp-size 2 --disaggregation-mode decode",
        f"{EAGLE} 9",
        f"{EAGLE} 10",
        f"SGLANG_OPT_USE_ONLINE_COMPRESS=1 {EAGLE} 3",
        f"SGLANG_OPT_USE_ONLINE_COMPRESS=1 SGLANG_EXPERIMENTAL_ONLINE_C128_MTP=1 {EAGLE} 3",
        "SGLANG_DSV4_COMPRESSED_KV_LAYOUT=fp4 --tp 1",
        "--kv-cache-dtype fp8_e5m2",
        "--max-total-tokens 4096",
        "--max-total-tokens 7680",
        "--enable-hierarchical-cache --hicache-ratio 2 --disable-radix-cache",
        "--enable-hierarchical-cache --hicache-ratio 2 --disaggregation-mode decode",
        "--disaggregation-mode prefill --disaggregation-enable-kv-checksum",
        "--enable-hisparse",
        "--tp 2 --dp-size 2 --nnodes 2",
        "--tp 2 --enable-prefill-cp",
        "--tp 2 --enable-prefill-cp --cp-strategy zigzag",
        "--disaggregation-mode prefill --disaggregation-transfer-backend fake",
        "--enable-encoder-swa-bounded-replay",
    ],
)
def test_check_refuses_what_sglang_refuses(flags, tmp_path, monkeypatch):
    write_model(tmp_path, PRESETS["flash"])
    for name, _, value in (word.partition("=") for word in flags.split() if "=" in word):
        monkeypatch.setenv(name, value)
    words = " ".join(word for word in flags.split() if "=" not in word)
    try:
        server_args = resolved(f"--model-path {tmp_path} {words}")
        server_args.check_server_args()
        publish(server_args)
        schedule = runtime_context.get_schedule()
        sizer = configurator(PRESETS["flash"], range(43), 1)
        sizer.calculate_pool_sizes_from_max_tokens(schedule.max_total_tokens or 1 << 20, 256)
        assert schedule.max_running_requests == 256
        assert (schedule.page_size, sizer.swa_cap_tokens, sizer.swa_ratio) == (256, None, 0.1)
        refusal = None
    except (ValueError, AssertionError) as error:
        refusal = repr(error)
    result = run("check", "--decode" if "mode decode" in flags else "--prefill", flags)
    assert result.status == (refusal is not None), (refusal, result.out)


_VALUES = {
    "--hicache-storage-backend": "file",
    "--radix-cache-backend": "x",
    "--engram-config": "{}",
    "--max-running-requests-cap": "8",
    "--speculative-algorithm": "EAGLE --speculative-eagle-topk 1 --speculative-num-steps 3",
    "--enable-hierarchical-cache": "--hicache-ratio 2",
}
_TRAITS = {
    "V4": "",
    "PD disaggregation": "--disaggregation-mode prefill",
    "DP attention": "--tp 2 --attn-dp-size 2",
    "--pp-size above 1": "--pp-size 2",
    "expert parallelism": "--tp 2 --ep-size 2",
}
# Not what SGLang refuses only for V4.1, beside a GPU or once its pools are built.
_ON_A_CPU = ("--enable-encoder-swa", "--enable-two-batch", "--enable-hisparse", "--disaggregation")
_COMBINATIONS = [
    *(
        (one, other)
        for one, others in combinations.EXCLUDES.items()
        for other in others
        if not one.startswith(_ON_A_CPU)
    ),
    *(
        (one, other, "PD disaggregation")
        for one, others in combinations.EXCLUDES_UNDER_PD.items()
        for other in others
    ),
    *((one,) for one in combinations.NEEDS),
    *((one, "--enable-hierarchical-cache") for one in combinations.NEEDS_UNDER_HICACHE),
]


@pytest.mark.slow
@pytest.mark.parametrize("settings", _COMBINATIONS, ids=" ".join)
def test_sglang_refuses_each_combination_that_check_does(settings, tmp_path):
    write_model(tmp_path, PRESETS["flash"])
    flags = " ".join(_TRAITS.get(each, f"{each} {_VALUES.get(each, '')}") for each in settings)
    word = settings[0].split()[0].removeprefix("--enable").strip("-").replace("-", ".")
    with pytest.raises((ValueError, AssertionError, NotImplementedError), match=f"(?i){word}"):
        resolved(f"--model-path {tmp_path} {flags}").check_server_args()
    assert f"error: {settings[0]} " in run("check", "--server", flags).out


_NAMES = """
import argparse, json
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
flags = {n: [a.option_strings, a.choices and list(a.choices)] for a in parser._actions
         if "Deprecated" not in type(a).__name__ for n in a.option_strings}
print(json.dumps({n: [[n], None] for n in vars(type(envs)) if n.isupper()} | flags))
"""


@pytest.mark.parametrize(
    "release",
    [*(pytest.param(old, marks=pytest.mark.slow) for old in TESTED_RELEASES[:-1]), "1.0.1"],
)
def test_the_table_of_settings_fits_each_release(release):
    variables = environment("cpu")
    if release != "1.0.1":
        variables["PYTHONPATH"] += os.pathsep + str(release_folder(release))
    done = subprocess.run(
        [sys.executable, "-c", _NAMES], env=variables, capture_output=True, check=True
    )
    real = json.loads(done.stdout.splitlines()[-1])
    assert [
        n for n in real if n not in NAMES and (setting_for(n) or (n.isupper() and _near_miss(n)))
    ] == []
    ours = {name for name in NAMES if "dsv4_pools" in name.lower().replace("-", "_")}
    changed = {name for name, all in CHANGES.items() if any(c.holds_in(release) for c in all)}
    assert {name for name in NAMES if name.isupper()} - {*real, *ours, *TORCH_ALLOCATOR} == changed
    assert all(
        any(sglang_parser(r).matches(n) for r in TESTED_RELEASES) for n in NAMES if n[0] == "-"
    )
    for key, (spellings, choices) in ((key, real[key]) for key in SETTINGS if key in real):
        assert all(NAMES.get(spelling) == key for spelling in spellings)
        assert not isinstance(SETTINGS[key].kind, tuple) or set(choices or ()) <= set(
            SETTINGS[key].kind
        )
