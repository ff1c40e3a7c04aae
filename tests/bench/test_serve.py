import shlex

import pytest
from support.commands import run

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.bench.serve import Deployment, Schedule
from sgl_dsv4_pools.bench.trace_prompts import requests_of, shrink_factor
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.planning.replay.traces import interleave, read_conversations
from sgl_dsv4_pools.testing.weightless.setup import Weightless, write_model

CONVERSATIONS = 12


def shared_pages(one, other):
    pages = range(256, min(len(one), len(other)) + 1, 256)
    return sum(one[:end] == other[:end] for end in pages)


@pytest.mark.parametrize(("most_tokens", "shrink"), [(4096, 1), (2048, 2)])
def test_prompts_share_what_the_traces_turns_share(trace, most_tokens, shrink):
    turns = interleave(read_conversations(trace), 2)[:10]
    assert shrink_factor(turns, most_tokens) == shrink
    requests = requests_of(turns, shrink, 8)
    prompts = [request.prompt() for request in requests]
    assert list(map(len, prompts)) == [turn.prompt_tokens // shrink for turn in turns]
    for later, request in enumerate(requests):
        same = [at for at in range(later) if turns[at].branch is turns[later].branch]
        assert request.follows == (same[-1] if same else None)
        for at in range(later):
            expected = turns[at].pages // shrink if at in same else 0
            assert shared_pages(prompts[at], prompts[later]) == expected


def test_each_case_goes_on_where_the_last_ended():
    schedule = Schedule.of(range(11), 2, ["one-client", "load"])
    assert schedule == (range(2), {"one-client": range(2, 6), "load": range(6, 10)})


def test_a_warm_up_that_leaves_nothing_to_time_is_refused(trace):
    result = run("bench", "serve", "--trace", trace, "--warm-up=59")
    result.assert_refused("60 requests, which leaves too few after the 59 of --warm-up")


@pytest.mark.slow
@pytest.mark.servers
def test_plan_predicts_what_the_benchmark_measures(trace, tmp_path):
    traffic = ("--trace", trace, f"--concurrency={CONVERSATIONS}")
    words = ("--backend=mooncake", "--layers=6", "--decode-cache", "--device=cpu")
    words += ("--warm-up=0", "--case=one-client")
    cases = run("bench", "serve", "--json", *traffic, *words).json["cases"]
    assert len(cases) == 7
    assert all(case["verified"] for case in cases)
    measured = {case["name"].removeprefix("mooncake/one-client/"): case for case in cases}

    write_model(tmp_path / "model", shape := PRESETS["flash"].first_layers(6))
    turns = interleave(read_conversations(trace), CONVERSATIONS)
    deployment = Deployment(Weightless(), requests_of(turns, 1, 8), CONVERSATIONS, [], True)
    with (script := tmp_path / "serve.sh").open("w") as file:
        for role in ("prefill", "decode"):
            flags = [word for word in deployment.words(role, False) if word.startswith("--")]
            flags += [f"--disaggregation-mode={role}", "--max-running-requests=4"]
            print(f"sglang serve {tmp_path / 'model'} {shlex.join(flags)} &", file=file)
    figures = run("plan", "--json", script, "--gpu=h200", *traffic).json["decision"]["figures"]

    layout = Layout(shape)  # the plan counts each request's state too, which no cache saves
    pages = sum(-(-turn.prompt_tokens // 256) for turn in turns)
    whole_bytes = sum(layout.transfer_bytes(turn.prompt_tokens) for turn in turns)
    state_bytes = (whole_bytes - pages * layout.page_bytes) / len(turns)
    for column, side in (("now", "baseline"), ("planned", "ours")):
        predicted = figures[column]["computed_tokens"], figures[column]["sent_bytes"] - state_bytes
        found = measured["computed"][side], measured["kv-pages-sent"][side] * (1 << 20)
        print(column, predicted, found)
        assert predicted == pytest.approx(found, rel=0.1)


def test_tried_flags_are_compared_with_the_plugin_without_them(trace):
    requests = requests_of(interleave(read_conversations(trace), 2)[:4], 1, 8)
    deployment = Deployment(Weightless(), requests, 2, [], False, ["--schedule-policy=lpm"])
    baseline, ours = (deployment.words("prefill", is_ours) for is_ours in (False, True))
    assert "--enable-dsv4-pools" in baseline
    assert set(ours) ^ set(baseline) == {"--schedule-policy=lpm"}
    assert deployment.words("decode", False) == deployment.words("decode", True)
