import json
import random
import tarfile

import pytest
from support.commands import run
from support.connectors import DEVICE, WITH_TESTS

from sgl_dsv4_pools.bench import decode
from sgl_dsv4_pools.geometry.device_budget import DevicePlan
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.replay.model import Replay
from sgl_dsv4_pools.planning.replay.ranks import PrefillRanks, RankCache
from sgl_dsv4_pools.planning.replay.traces import interleave, read_conversations
from sgl_dsv4_pools.planning.replay.traffic import agentic
from sgl_dsv4_pools.testing.rigs.host_spec import RANK, HostSpec, prompts_of
from sgl_dsv4_pools.testing.rigs.process_object import Peer

SERVER = ("--model", "pro", "--tp", 4, "--tokens", "32k")


def conversation(seed):
    """Turns that add to the prompt, and now and then go back on some of it."""
    rng, ids, requests, fresh = random.Random(seed), [], [], iter(range(1 << 30))
    for turn in range(25):
        kept = len(ids) if rng.random() < 0.9 else rng.randrange(len(ids) + 1)
        ids = ids[:kept] + [next(fresh) for _ in range(rng.randrange(20) + 80 * (not turn))]
        time = turn * 10 + rng.random() * 9
        requests.append({"t": time, "in": len(ids) * 64 + 5, "out": 9, "hash_ids": ids})
    return {"block_size": 64, "requests": requests}


@pytest.fixture
def traces(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    for seed in range(16):
        (folder / f"{seed:02}.json").write_text(json.dumps(conversation(seed)))
    return folder


def assert_within(points, turns, device, hosts, write, tmp_path, cleanup):
    flags = ("--hicache-write-policy", write)
    spec = HostSpec(
        ModelShape((128,)),
        *device,
        tmp_path / "meet",
        flags=flags,
        copies_bytes=False,
        variables=WITH_TESTS,
    )
    cleanup.callback((peer := Peer("cache", RANK, spec, tmp_path)).stop)
    replay = Replay(turns, 8192)
    for host in hosts:
        peer.call("start", True, host)
        real = peer.call("replay", prompts_of(turns), 8192).hit_percent
        model = 100 * replay.hit_tokens(device, host, write == "write_back") / replay.tokens
        assert model == pytest.approx(real, abs=points), host


@pytest.mark.skipif(DEVICE == "cuda", reason="forks")
@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_the_model_follows_sglangs_radix_cache(traces, write, tmp_path, cleanup):
    turns = interleave(read_conversations(traces), 8)
    hosts = [HostPlan(300, 64), HostPlan(900, 4, 8), HostPlan(900, 4, 8, 80)]
    assert_within(2, turns, DevicePlan(200, 60), hosts, write, tmp_path, cleanup)


@pytest.mark.slow
@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_and_on_the_shared_conversations(shared_data, write, tmp_path, cleanup):
    turns = interleave(read_conversations(shared_data / "traces" / "agentic-80.tar.xz"), 32)
    hosts = [HostPlan(7600, 29, 8, 440)]  # 8 GB of Flash
    assert_within(3, turns, DevicePlan(4096, 409), hosts, write, tmp_path, cleanup)


@pytest.mark.skipif(DEVICE == "cuda", reason="forks")
@pytest.mark.parametrize("pages", [120, 4000])
def test_decodes_saving_follows_sglangs_radix_cache(traces, pages, tmp_path, cleanup):
    turns = interleave(read_conversations(traces), 3)
    spec = HostSpec(ModelShape((128,)), pages, 16, tmp_path / "meet", variables=WITH_TESTS)
    cleanup.callback((peer := Peer("cache", decode.RANK, spec, tmp_path)).stop)
    real, whole = peer.call("unsent_pages", prompts_of(turns)), sum(turn.pages for turn in turns)
    # The model lets the one or two pages under an SWA page take room, which decode does not keep.
    assert Replay(turns, 1).unsent_pages(pages) == pytest.approx(real, abs=2 * len(turns))
    assert real > whole / 4
    # MTP keys the tree by pairs of tokens, which costs a prompt at most its last shared page.
    assert real - len(turns) <= peer.call("unsent_pages", prompts_of(turns), True) <= real


def test_a_decodes_plan_shows_its_saving_and_its_host_memory(traces):
    words = ("--disaggregation-mode", "decode", "--attn-dp-size", 4, "--tokens", "256k")
    plan = run("plan", "--json", *SERVER, *words, "--trace", traces).json
    assert plan["decode_cache"]["saved_percent"] > 40
    assert plan["decode_cache"]["busiest_rank"] < 1.25
    assert plan["retraction_host_bytes"] == 8 << 30


def curve(path, *words):
    return run("plan", "--json", *SERVER, "--trace", path, *words).json["trace"]


def test_the_curve_its_knee_and_its_plot(traces, tmp_path):
    got = curve(traces, "--host-gb", 7, "--plot", plot := tmp_path / "hits.png")
    rows = {row["host_gb"]: row for row in got["curve"]}
    assert got["requests"] == 400
    assert {0, 7} <= set(rows)
    assert max(row["hit_percent"] for row in got["curve"]) <= got["best_hit_percent"]
    assert rows[0]["hit_percent"] < got["best_hit_percent"] - 20
    assert rows[got["knee_gb"]]["hit_percent"] >= got["best_hit_percent"] - 1.01
    assert 0 < got["knee_gb"] < got["stock_knee_gb"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert curve(traces, "--concurrency", 1)["curve"][0]["hit_percent"] > rows[0]["hit_percent"]


def test_an_archive_of_files_saved_otherwise_reads_the_same(traces, tmp_path):
    clean = curve(traces)
    for file in traces.iterdir():
        text = json.dumps(json.loads(file.read_text(), parse_int=str), indent=1, sort_keys=True)
        file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with tarfile.open(tmp_path / "traces.tar.gz", "w:gz") as archive:
        archive.add(traces, "traces")
    assert curve(tmp_path / "traces.tar.gz") == clean


def test_lengths_alone_keep_their_order_whatever_else_a_trace_holds(tmp_path):
    requests = [{"t": "noon", "in": 9000, "out": 1, "hash_ids": []}, {"t": 0, "in": 5, "out": 2}]
    (file := tmp_path / "a.json").write_text(json.dumps({"block_size": 3, "requests": requests}))
    with tarfile.open(tmp_path / "traces.bin", "w:bz2") as archive:
        archive.add(file, file.name)
    (turns,) = read_conversations(tmp_path / "traces.bin", lengths_only=True)
    assert [turn[:2] for turn in turns] == [(9000, 1), (5, 2)]


def test_dp_groups_share_out_a_single_stream(tmp_path):
    lines = [
        {
            "input_length": 16384 + 600 * turn,
            "hash_ids": [0, *range(100 * talk, 100 * talk + 31 + turn)],
        }
        for turn in range(4)
        for talk in range(1, 5)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    one, four = (curve(path, "--attn-dp-size", n)["curve"][0]["hit_percent"] for n in (1, 4))
    assert one < 10 < 65 < four


def test_a_mooncake_trace_shares_blocks_between_lines(tmp_path):
    lines = [
        {"timestamp": at, "input_length": 1100, "output_length": 1, "hash_ids": [0, last, 9]}
        for at, last in enumerate((1, 1, 2, 3))
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    # The third finds pages but no SWA page at the fork, and leaves one for the fourth.
    assert curve(path)["curve"][0]["recomputed_tokens"] == 4400 - 1024 - 512


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("{}", "not a trace"),
        ('{"requests": []}', "holds no request"),
        ('{"requests": [{"in": -1, "out": 1}]}', "whole number"),
        ('{"requests": [{"in": 1, "out": 1}]}', "no hash_ids"),
        ('{"requests": [{"in": 0, "out": 1, "hash_ids": []}]}', "all empty"),
    ],
)
def test_a_bad_trace(tmp_path, text, cause):
    (path := tmp_path / "trace.json").write_text(text)
    run("plan", *SERVER, "--trace", path).assert_refused(cause)


@pytest.mark.parametrize("write_back", [False, True])
@pytest.mark.parametrize("device", [DevicePlan(60, 400), DevicePlan(4000, 4)])
def test_a_tiny_host_tier_does_not_merge_the_devices_pools(traces, device, write_back):
    replay = Replay(interleave(read_conversations(traces), 16), 8192)
    alone, beside = (
        replay.hit_tokens(device, host, write_back) for host in (HostPlan(0, 0), HostPlan(0, 1, 8))
    )
    assert beside == pytest.approx(alone, abs=0.1 * replay.tokens)


def test_prefill_is_routed_by_prefix_unless_the_router_names_ranks():
    apart = RankCache(DevicePlan(1 << 20, 1 << 20), HostPlan(0, 0), 4096, False, True, dp_ranks=8)
    traffic = agentic(16, 160_000)

    def computed(cache, is_named=False):
        return traffic.prompt_tokens - PrefillRanks(traffic, is_named).hit_tokens([cache] * 16)

    routed, sticky = apart._replace(by_prefix=True), computed(apart, is_named=True)
    assert computed(routed, is_named=True) == sticky
    assert sticky <= computed(routed) < 1.1 * sticky < computed(apart) / 4
