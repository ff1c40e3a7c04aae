"""DP ranks with SGLang's real radix cache, which read each other's host tiers."""

import random
import signal
import time
from contextlib import ExitStack

import pytest
from support import MTP
from support.connectors import WITH_TESTS, eventually, on_all
from support.host import conversations
from support.node import PYTHON_TREE, cold, hit_of, join, start_group

from sgl_dsv4_pools.geometry.host_budget import HostPlan


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    with ExitStack() as cleanup:
        yield [start_group(cleanup, folder, "write_back") for _ in range(2)]


@pytest.fixture
def pair(two, tmp_path):
    join(two, tmp_path)
    return two[0][0], two[1][0]


@pytest.mark.parametrize(
    ("write", "tp_size", "flags", "variables"),
    [
        ("write_back", 1, MTP, {}),
        ("write_back", 2, (), PYTHON_TREE),
        ("write_through", 1, MTP, PYTHON_TREE),
        ("write_through_selective", 1, (), {}),
    ],
)
def test_each_turn_hits_on_the_other_rank(cleanup, tmp_path, write, tp_size, flags, variables):
    more = {"variables": WITH_TESTS | variables, "events": True}
    groups = [start_group(cleanup, tmp_path, write, tp_size, flags, **more) for _ in range(2)]
    prompts = conversations(3, 5, 1700, 300)
    wanted = cold(groups[0], prompts)
    join(groups, tmp_path)
    for at, prompt in enumerate(prompts):
        for (answer,) in on_all(groups[at % 2], "turn", [prompt]):
            assert answer[0] == wanted[at]
            assert hit_of(answer) == (len(prompts[at - 3]) // 256 * 256 if at >= 3 else 0)
    for group in groups:
        assert group[0].call("hits_by_source")["neighbour"] > 3000
        assert all(on_all(group, "holds_nothing"))
        assert all(free == size for free, size in on_all(group, "free_and_size"))


def test_a_salt_an_adapter_or_other_weights_keep_pages_apart(pair):
    one, other = pair
    (prompt,) = conversations(1, 1, 1100, 0)
    for namespace in ({"cache_salt": "a"}, {"cache_salt": "b"}, {"lora_id": "a"}, {}):
        assert one.call("salted", prompt, namespace) == 0
    assert other.call("salted", prompt, {"cache_salt": "c"}) == 0
    assert other.call("salted", prompt, {"lora_id": "b"}) == 0
    assert other.call("salted", prompt, {"cache_salt": "a"}) == 1024
    assert other.call("salted", prompt, {"lora_id": "a"}) == 1024
    for ours, theirs, hit, salt in (("new", "old", 0, "b"), (None, None, 0, None)):
        one.call("set_author", theirs)
        other.call("set_author", ours)
        assert other.call("salted", prompt, {"cache_salt": salt}) == hit
    on_all(pair, "set_author", "weights")


def test_a_request_does_not_wait_through_long_steps_for_a_short_prefix(pair):
    one, other = pair
    prompts = conversations(3, 1, 2100, 0)
    one.call("turn", prompts)
    loads = (
        {"chunk_tokens": 4096},
        {"chunk_tokens": 512},
        {"chunk_tokens": 4096, "has_backlog": True},
    )
    for prompt, load, hit in zip(prompts, loads, (0, 2048, 2048), strict=True):
        other.call("set_load", load | {"is_prefilling": True})
        assert hit_of(other.call("turn", [prompt])[0]) == hit


def test_a_neighbour_whose_scheduler_is_stuck_is_waited_for_once(pair):
    one, other = pair
    prompts = conversations(2, 1, 1100, 0)
    one.call("turn", prompts)
    one.call("rouse")
    assert hit_of(other.call("turn", prompts[:1])[0]) == 0
    assert other.call("is_held_on_arrival", prompts[1]) is False
    one.call("idle")
    time.sleep(0.1)
    assert hit_of(other.call("turn", prompts[1:])[0]) == 1024


@pytest.mark.parametrize(("seconds", "is_asked"), [(3, True), (11, False)])
def test_a_neighbour_is_asked_in_a_long_step_but_not_once_it_is_stuck(pair, seconds, is_asked):
    one, other = pair
    (prompt,) = conversations(1, 1, 1100, 0)
    one.call("turn", [prompt])
    one.call("rouse")
    other.call("idle")
    time.sleep(seconds)
    assert other.call("is_held_on_arrival", prompt) is is_asked


def test_a_burst_for_one_prefix_copies_it_once(pair):
    one, other = pair
    (prompt,) = conversations(1, 1, 1100, 0)
    one.call("turn", [prompt])
    assert other.call("burst", prompt, 6) == (4, [1024] * 6)


def test_an_ask_outlasts_steps_that_are_longer_than_its_patience(pair):
    one, other = pair
    (prompt,) = conversations(1, 1, 1100, 0)
    one.call("turn", [prompt])
    one.call("rouse")
    hit = other.call("one_step", prompt)
    other.call("lose_patience")
    while hit is None:
        hit = other.call("one_step")
        one.call("one_step")
    assert hit == 1024


def disturbed_reads(cleanup, folder, faults, is_validated=True):
    """For each fault in a neighbour's read: whether the answer was right, and what it hit."""
    reader = start_group(cleanup, folder, "write_back")
    owner = start_group(cleanup, folder, "write_back")
    rng, results = random.Random(0), []
    prompts = conversations(len(faults), 1, 2400, 0)
    wanted = cold(reader, prompts)
    join([reader, owner], folder, HostPlan(pages=28, swa_pages=6, swa_page_blocks=3))
    (reader,), (owner,) = reader, owner
    if not is_validated:
        reader.call("trust_every_copy")
    for number, (fault, prompt) in enumerate(zip(faults, prompts, strict=True)):
        owner.call("turn", [prompt])
        if fault == "evict" or rng.random() < 0.5:
            owner.call("move_to_host")
        number_of = {"freeze": signal.SIGSTOP, "kill": signal.SIGKILL}.get(fault)
        reader.call(
            "pause_copies", 1.0 if fault == "evict" else 0, number_of and (owner.pid, number_of)
        )
        reader.begin("turn", [prompt])
        if fault == "evict":
            time.sleep(rng.uniform(0.05, 0.2))
            owner.call("churn", 0.7, 100 * number)
        ((digest, served),) = reader.result()
        results.append((digest == wanted[number], sum(served[1:])))
        if fault == "freeze":
            owner.send_signal(signal.SIGCONT)
            assert eventually(lambda: reader.call("neighbours_met"))
    assert reader.call("holds_nothing")
    free, size = reader.call("free_and_size")
    assert free == size
    return results


def test_a_neighbour_that_evicts_freezes_or_dies_in_a_read_gives_no_wrong_byte(cleanup, tmp_path):
    faults = [*random.Random(0).sample(["evict", "freeze", "none"] * 3, 9), "kill"]
    results = disturbed_reads(cleanup, tmp_path, faults)
    assert results == [(True, 0 if fault == "evict" else 2304) for fault in faults]


def test_without_the_check_after_the_copy_it_does(cleanup, tmp_path):
    results = disturbed_reads(cleanup, tmp_path, ["evict"] * 2, is_validated=False)
    assert not all(is_right for is_right, _ in results)


def test_a_frozen_neighbour_is_not_asked_and_its_host_tier_is_still_read(pair):
    one, other = pair
    on_gpu, on_host = conversations(2, 1, 1100, 0)
    one.call("turn", [on_host])
    one.call("move_to_host")
    one.call("turn", [on_gpu])
    one.send_signal(signal.SIGSTOP)
    try:
        assert eventually(lambda: not other.call("neighbours_met"))
        assert other.call("is_held_on_arrival", on_gpu) is False
        assert hit_of(other.call("turn", [on_host])[0]) == 1024
    finally:
        one.send_signal(signal.SIGCONT)
