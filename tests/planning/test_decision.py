"""`plan FILE`: its verdict on a whole deployment, and the changes that it prints."""

import copy
import json
import re
import shlex

import pytest
import yaml
from support import ROOT
from support.commands import run

from sgl_dsv4_pools.planning.replay import traffic

RADIX = "--disaggregation-decode-enable-radix-cache"
RETIRED = "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW"
ROLE = {"tp-size": 8, "dp-size": 8, "enable-dp-attention": True, "cuda-graph-max-bs": 64}
TIER = {"enable-hierarchical-cache": True, "hicache-ratio": 1}
RECIPE = {
    "name": "pair-c16",
    "model": {"path": "deepseek-v4-pro", "container": "dynamo-sglang"},
    "dynamo": {"install": True, "wheel": "1.6.1"},
    "resources": {"gpu_type": "gb300", "prefill_workers": 3, "decode_workers": 2},
    "backend": {
        "prefill_environment": {"MC_FORCE_MNNVL": "1", RETIRED: "1", "HF_TOKEN": "hush"},
        "sglang_config": {"prefill": ROLE | TIER, "decode": dict(ROLE)},
    },
}
NEWEST = ("--sglang", "1.0.1")
SERVE = "sglang serve --model-path deepseek-ai/DeepSeek-V4-Flash --tp 4"
SMALL = ("--tokens", "512k", "--concurrency", 16)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="launch.yaml"):
        text = content if isinstance(content, str) else yaml.safe_dump(content)
        (path := tmp_path / name).write_text(text)
        return path

    return save


def decision(*words):
    result = run("plan", "--json", *words)
    assert result.status == 0, result
    return result.json["decision"]


def applied(document, printed):
    """As an operator would: from the text alone."""
    document, holder, key = copy.deepcopy(document), None, None
    for line in printed.partition("\nChanges:")[2].partition("\n\n")[0].splitlines():
        if heading := re.fullmatch(r"  In ([\w.\[\]]+).*:", line):
            *outer, key = (int(k) if k.isdecimal() else k for k in re.findall(r"\w+", heading[1]))
            holder = document
            for step in outer:
                holder = holder[step]
        elif change := re.fullmatch(r"    (add|remove) +(.*)", line):
            value = yaml.safe_load(change[2])
            section = holder.setdefault(key, type(value)())
            if isinstance(value, list):
                (section.append if change[1] == "add" else section.remove)(*value)
            elif change[1] == "add":
                assert not value.keys() & section.keys()
                section.update(value)
            else:
                del section[next(iter(value))]
    return document


def assert_changes_pass_check(document, saved, *words):
    path = saved(document)
    printed = run("plan", path, *words).out
    path = saved(changed := applied(document, printed))
    result = run("check", "--strict", path)
    assert result.status == 0, result.out
    assert decision(path, *words)["changes"] == []
    return changed


@pytest.mark.parametrize("words", [(), NEWEST])
def test_a_recipes_changes_pass_check(saved, words):
    assert run("check", "--strict", saved(RECIPE)).status == 1
    backend = assert_changes_pass_check(RECIPE, saved, *words)["backend"]
    assert backend["decode_environment"] == {"SGLANG_ENABLE_DSV4_POOLS": "1"}
    assert (RADIX[2:] in backend["sglang_config"]["decode"]) == bool(words)


@pytest.mark.parametrize("name", ["agentic__disagg-gb300-2p4d*", "8k1k__disagg-b300-4p1d*"])
def test_and_so_do_those_of_the_public_recipes(shared_data, saved, name):
    (path,) = (shared_data / "recipes").glob(name)
    assert_changes_pass_check(yaml.safe_load(path.read_text()), saved, *NEWEST)


def container(role):
    words = ["--model-path=flash", "--tp=4", f"--disaggregation-mode={role}"]
    return {
        "image": "sglang-runtime:1.6.1",
        "command": ["python", "-m", "dynamo.sglang"],
        "args": words,
    }


def graph(**replicas):
    services = {
        role: {"replicas": count, "extraPodSpec": {"mainContainer": container(role)}}
        for role, count in replicas.items()
    }
    header = {"apiVersion": "nvidia.com/v1alpha1", "kind": "DynamoGraphDeployment"}
    return header | {"metadata": {"name": "v4"}, "spec": {"services": services}}


def compose(environment, **replicas):
    words = [*SERVE.split(), "--cuda-graph-max-bs=8"]
    return {
        "services": {
            role: {
                "command": [*words, f"--disaggregation-mode={role}"],
                "environment": copy.copy(environment),
                "deploy": {"replicas": count},
            }
            for role, count in replicas.items()
        }
    }


@pytest.mark.parametrize(
    "document",
    [
        graph(prefill=3, decode=2),
        compose([f"{RETIRED}=1"], prefill=3, decode=2),
        compose({RETIRED: "1"}, prefill=3, decode=2),
    ],
)
def test_a_manifests_changes_are_in_its_own_form(document, saved):
    words = (*SMALL, *NEWEST, "--host-gb", 9)
    assert [group["workers"] for group in decision(saved(document), *words)["workers"]] == [3, 2]
    assert_changes_pass_check(document, saved, *words)


def test_a_scripts_workers_are_counted_once_for_all_their_nodes(saved):
    lines = [
        f"{SERVE} --nnodes 2 --node-rank {n % 2} --disaggregation-mode prefill" for n in range(4)
    ]
    script = saved(" &\n".join([*lines, f"{SERVE} --disaggregation-mode decode"]), "launch.sh")
    got = decision(script, *SMALL)
    assert [group["workers"] for group in got["workers"]] == [2, 1]
    assert [change["line"] for change in got["changes"]] == [*["--enable-dsv4-pools"] * 5, RADIX]


def test_a_variant_has_its_own_workers(saved):
    variants = {"base": RECIPE, "zip_override_n": {"resources": {"prefill_workers": [1, 5]}}}
    result = run("plan", "--json", saved(variants), "--server", 3).json
    assert [group["workers"] for group in result["decision"]["workers"]] == [5, 2]
    assert "2 more servers" in result["notes"][0]
    for change in result["decision"]["changes"]:
        assert re.match(r"zip_override_n\..* also starts zip_override_n\[0]", change["section"])


def test_the_release_is_the_files_unless_one_is_named(saved):
    own, named = (run("plan", "--json", saved(RECIPE), *words).json for words in ((), NEWEST))
    assert (own["sglang"], named["sglang"]) == ("0.5.21", "1.0.1")
    assert own["decision"]["workers"][0]["features_off"]["handoff"] == "needs SGLang 1.0.1"
    assert "handoff" not in own["gpu_staging"]
    assert (own["decision"]["answer"], named["decision"]["answer"]) == ("no-gain", "maybe")
    assert "--sglang 1.0.1" in own["decision"]["prospects"][0]
    assert "--dp-size 8 --enable-dp-attention" in own["flags"]
    assert "1.0.1 is assumed" in run("plan", saved(SERVE, "s.sh"), *SMALL).out


def test_dynamos_command_has_variables_and_all_that_the_file_needs(saved):
    printed = run("plan", saved(RECIPE), *NEWEST, "--dsv4-pools-staging-mb", 32).out
    assert not re.search("--(enable-)?dsv4-pools|hush", printed)
    command = printed.splitlines()[-1]
    assert {
        *("MC_FORCE_MNNVL=1", "SGLANG_OPT_RELEASE_PREFILL_SWA=1", "dynamo.sglang"),
        *("SGLANG_ENABLE_DSV4_POOLS=1", "SGLANG_DSV4_POOLS_STAGING_MB=32"),
        *("--nnodes", "--dist-init-addr", "--node-rank"),
    } <= set(shlex.split(command))
    assert printed.index("Traffic: made-up agentic") < printed.index("B a token")


def test_the_figures_are_those_of_all_the_workers(saved):
    result = run("plan", "--json", saved(RECIPE), *NEWEST).json
    now, planned = (result["decision"]["figures"][name] for name in ("now", "planned"))
    assert now["prefill_gpu_tokens"] == 3 * 8 * result["stock_device_tokens"]
    assert planned["sent_bytes"] < now["sent_bytes"] / 4
    for unchanged in ("computed_tokens", "restart_tokens"):
        assert planned[unchanged] == now[unchanged] > 0
    assert "no gain in the tokens that prefill computes" in result["decision"]["reasons"][-1]


@pytest.mark.parametrize(
    "more",
    [
        {"benchmark": {"isl": 8192, "concurrencies": "4x64"}},
        {"environment": {"SGLANG_RADIX_FORCE_MISS": "1"}},
    ],
)
def test_without_reuse_there_is_no_gain(saved, more):
    got = decision(saved(RECIPE | more), *NEWEST)
    assert got["answer"] == "no-gain"
    assert got["figures"]["planned"]["computed_tokens"] == got["traffic"]["mean_prompt_tokens"]
    assert not any(RADIX[2:] in change["line"] for change in got["changes"])


def test_a_shared_tier_is_a_gain_and_hicache_alone_is_not(saved):
    tier = "--enable-hierarchical-cache --hicache-ratio 2"
    got = decision(saved(f"{SERVE} {tier}", "s.sh"), *SMALL)
    assert got["answer"] == "adopt"
    assert "--host-gb" in got["prospects"][0]
    got = decision(saved(SERVE, "s.sh"), *SMALL, "--tp", 1, "--host-gb", 400)
    computed = {name: each["computed_tokens"] for name, each in got["figures"].items()}
    assert computed["now"] > 2 * computed["stock"] == 2 * computed["planned"]
    assert got["answer"] != "adopt"


def test_neighbours_and_a_host_folder_make_a_misrouted_turn_and_a_restart_cheap(saved):
    def figures(flags):
        line = f"{SERVE} --attn-dp-size 4 --enable-hierarchical-cache --hicache-ratio 4 {flags}"
        found = decision(saved(line, "s.sh"), *SMALL)["figures"]
        return found["stock"], found["planned"]

    stock, ours = figures("--enable-dsv4-pools --dsv4-pools-host-dir /dev/shm/kv")
    assert ours["misrouted_tokens"] == pytest.approx(ours["computed_tokens"], abs=1)
    assert ours["restart_tokens"] == 0 < stock["restart_tokens"]
    stock, ours = figures("--enable-dsv4-pools --dsv4-pools-disable neighbours")
    assert ours["misrouted_tokens"] == stock["misrouted_tokens"]
    assert ours["restart_tokens"] > 0
    _, two_nodes = figures("--nnodes 2")
    assert two_nodes["computed_tokens"] < two_nodes["misrouted_tokens"] < stock["misrouted_tokens"]


def test_a_files_text_stays_text(saved):
    variables = {"A;reboot": "1", "B": "$(reboot)\x1b"}
    more = {"environment": variables, "benchmark": {"isl": ["8k"]}}
    printed = run("plan", saved(RECIPE | more), "--concurrency", 1).out
    command = printed.splitlines()[-1]
    assert ("A;reboot" in command, "B='$(reboot) '" in command) == (False, True)
    assert ("leaves out HF_TOKEN, A;reboot" in printed, "isl must be" in printed) == (True, True)


def test_a_peer_that_cannot_run_leaves_no_verdict(saved):
    pair = f"{SERVE} --disaggregation-mode prefill &\n{SERVE} --disaggregation-mode decode --pp 99"
    got = decision(saved(pair, "s.sh"), *SMALL)
    assert (got["answer"], "--pp-size 99" in got["reasons"][0]) == ("unknown", True)


def test_an_error_that_the_changes_leave_is_named(saved):
    script = saved(f"{SERVE} --no-such-flag", "s.sh")
    assert "--no-such-flag" in decision(script, *SMALL)["errors_left"][0]


def test_a_sample_of_the_clients_stands_for_all(saved, monkeypatch):
    def computed():
        script = saved(f"{SERVE} --attn-dp-size 4", "s.sh")
        return decision(script, "--tokens", "2M", "--concurrency", 128)["figures"]["now"]

    sample = computed()
    monkeypatch.setattr(traffic, "_MADE_UP_CLIENTS", 128)
    whole = computed()
    for key in ("computed_tokens", "restart_tokens"):
        assert sample[key] == pytest.approx(whole[key], rel=0.15)


@pytest.fixture
def trace(saved):
    requests = [
        {"t": turn, "in": 256 * pages, "out": 1, "hash_ids": list(range(pages))}
        for turn, pages in enumerate(range(200, 240, 4))
    ]
    return saved(f"{json.dumps({'block_size': 256, 'requests': requests})}\n" * 4, "t.jsonl")


def replayed(trace, *words):
    return run(
        "plan", "--json", "--model", "flash", "--tokens", "1M", "--trace", trace, *words
    ).json


def test_the_host_tier_follows_the_replay(trace):
    idle, busy = (replayed(trace, "--node-dram", "500GB", "--concurrency", n) for n in (4, 64))
    assert (idle["trace"]["knee_gb"], "hicache" in idle["flags"]) == (0, False)
    assert 0 < busy["host_gb_per_rank"] == busy["trace"]["knee_gb"] < 400
    assert replayed(trace, "--host-gb", 400)["host_gb_per_rank"] == 400


def test_a_files_tier_grows_only_into_the_memory_that_stock_takes(trace, saved):
    script = saved(f"{SERVE} --enable-hierarchical-cache --hicache-ratio 2", "s.sh")
    got = decision(script, "--tokens", "256k", "--trace", trace, "--concurrency", 64)
    now, planned = (got["figures"][name] for name in ("now", "planned"))
    assert now["host_node_bytes"] / 2 < planned["host_node_bytes"] <= now["host_node_bytes"]
    assert "--hicache-ratio 2" in [c["line"] for c in got["changes"] if c["action"] == "remove"]


def test_a_trace_is_repeated_with_distinct_content(trace, monkeypatch):
    once, often = (replayed(trace, "--concurrency", count) for count in (4, 30))
    assert (often["trace"]["concurrency"], often["trace"]["requests"]) == (30, 8 * 40)
    assert often["trace"]["best_hit_percent"] == once["trace"]["best_hit_percent"]
    assert "8 times over" in often["notes"][0]
    monkeypatch.setattr(traffic, "MAX_REPEATED_REQUESTS", 100)
    words = ("--model", "flash", "--tokens", "1M", "--trace", trace, "--concurrency", 30)
    run("plan", *words).assert_refused("Lower --concurrency")


@pytest.mark.parametrize(
    "flags",
    [
        "--dsv4-pools-shard-kv",
        f"--disaggregation-mode decode {RADIX}",
        "--enable-hierarchical-cache --hicache-host-memory-fraction 0.5",
        "--disaggregation-mode prefill --disaggregation-enable-kv-checksum --dsv4-pools-map-fabric",
    ],
)
def test_plan_takes_the_flags_that_the_docs_recommend(flags):
    result = run("plan", "--json", "--model", "flash", "--tp", 4, "--tokens", "1M", *flags.split())
    assert set(flags.split()) <= set(result.json["flags"].split())


def test_the_docs_example_is_what_plan_prints(saved, monkeypatch):
    page = (ROOT / "docs/planning.md").read_text()
    recipe, shown = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("yaml", "text"))
    monkeypatch.chdir(saved(recipe, "recipe.yaml").parent)
    printed = run("plan", "recipe.yaml").out
    assert [part for part in shown.split("\n\n") if part not in printed] == []


def test_a_dp_server_gains_from_routing_by_prefix(saved):
    def decision(*words):
        script = saved(" ".join((SERVE, "--attn-dp-size 4", *words)), "serve.sh")
        return run("plan", script, "--json", *SMALL).json["decision"]

    routed, figures = decision(), decision("--dsv4-pools-disable prefill-affinity")["figures"]
    stock, ours = (routed["figures"][side]["computed_tokens"] for side in ("stock", "planned"))
    assert routed["answer"] == "adopt"
    assert ours < stock / 2
    assert any("name no DP rank" in caveat for caveat in routed["caveats"])
    assert figures["planned"]["computed_tokens"] == pytest.approx(stock, rel=0.05)
