"""One rank: SGLang's real radix cache over our host tier."""

import random

import pytest
import torch
from support import MTP, SMALL, V41
from support.host import conversations, start_ranks

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.bench.host_spec import prompts_of
from sgl_dsv4_pools.bench.traffic import TRAFFICS, made_up
from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.geometry.host import HostPlan, HostRank, HostRequest, plan_host
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.host.memory import HostMemory

POLICIES = ("write_through", "write_back")


def policy(name):
    return ("--hicache-write-policy", name)


@pytest.mark.parametrize(
    ("write", "shape", "flags"),
    [
        ("write_through", SMALL, MTP),  # the digest covers the draft's window too
        ("write_back", SMALL, MTP),
        ("write_through_selective", SMALL, ()),
        ("write_through", V41, ()),
    ],
)
def test_evicted_prompts_come_back_byte_for_byte(cleanup, tmp_path, write, shape, flags):
    (rank,) = start_ranks(cleanup, tmp_path, shape=shape, flags=(*policy(write), *flags))
    rank.call("start", True, HostRequest(ratio=4))
    prompts = conversations(4, 3, 1700, 300)
    prompts = [prompt for prompt in prompts for _ in range(1 + ("selective" in write))]
    wanted = rank.call("cold", prompts)
    answers = rank.call("ask", prompts)
    assert [digest for digest, _ in answers] == wanted
    assert sum(served.from_host for _, served in answers) > 8000
    assert has_gpu() or rank.call("facts")["core"] == "RustUnifiedTreeCore"


@pytest.mark.parametrize("write", POLICIES)
def test_two_long_conversations_keep_their_windows_where_stock_loses_them(cleanup, tmp_path, write):
    (rank,) = start_ranks(cleanup, tmp_path, pages=44, windows=10, flags=policy(write))
    prompts, hits = conversations(2, 4, 8300, 520), {}
    for ours in (False, True):
        rank.call("start", ours, HostPlan(pages=200, windows=4))
        hits[ours] = [sum(served[1:]) for _, served in rank.call("ask", prompts)][2:]
    assert hits[True] == [len(prompt) // 256 * 256 for prompt in prompts[:-2]]
    assert hits[False][0] == 0
    assert sum(hits[False]) < sum(hits[True])


@pytest.mark.parametrize("write", POLICIES)
@pytest.mark.parametrize("keeps_output", [True, False])
def test_a_turn_resumes_after_its_output_or_before_it(cleanup, tmp_path, write, keeps_output):
    (rank,) = start_ranks(cleanup, tmp_path, flags=policy(write))
    rank.call("start", True, HostPlan(pages=100, windows=8))
    first, other, output = conversations(3, 1, 2400, 0)
    output = output[:400]
    again = first + output * keeps_output + [7] * 300
    *_, (_, served) = rank.call("ask", [first, other * 2, again], [output, (), ()])
    assert served.from_device + served.from_host == (2560 if keeps_output else 2304)


@pytest.mark.parametrize("write", POLICIES)
@pytest.mark.parametrize(
    ("plan", "as_long"),
    [
        (HostPlan(40, 4), False),
        (HostPlan(40, 40), False),
        (HostPlan(40, 8, 5), False),
        (HostPlan(40, 8, 5), True),
    ],
    ids=str,
)
def test_forks_and_pressure_lose_no_byte_page_or_event(cleanup, tmp_path, write, plan, as_long):
    (rank,) = start_ranks(cleanup, tmp_path, flags=policy(write), events=True)
    if as_long:
        rank.call("take_two_pages_for_long")
    rank.call("start", True, plan)
    rng, prompts, outputs = random.Random(plan.windows), [[5]], [[]]
    for _ in range(50):
        at = rng.randrange(max(len(prompts) - 8, 0), len(prompts))
        earlier = prompts[at] + outputs[at]
        kept = len(earlier) if rng.random() < 0.6 else rng.randrange(len(earlier) + 1)
        new = [rng.randrange(3, 1024) for _ in range(rng.randrange(1, 1500))]
        prompts.append(earlier[: kept % 3300] + new)
        outputs.append([rng.randrange(3, 1024)] * rng.choice((0, 0, 300)))
    wanted = rank.call("cold", prompts, outputs)
    rank.call("pages_by_events")
    answers = rank.call("ask", prompts, outputs)
    assert [digest for digest, _ in answers] == wanted
    assert any(served.from_host for _, served in answers)
    announced, held = rank.call("pages_by_events")
    assert announced == held
    free = (plan.blocks, plan.blocks // plan.window_blocks) if plan.window_blocks else plan[:2]
    assert rank.call("free_after_evicting_everything") == (24, 12, *free)


@pytest.mark.parametrize("write", [*POLICIES, "write_through_selective"])
def test_a_long_session_keeps_its_window_among_short_requests(cleanup, tmp_path, write):
    (rank,) = start_ranks(cleanup, tmp_path, pages=192, windows=9, flags=policy(write))
    rank.call("start", True, HostRequest(size_gb=0.2))
    talk, hits = conversations(1, 5, 3300, 300), []
    for number, turn in enumerate(talk):
        ((_, served),) = rank.call("ask", [turn])
        hits.append(sum(served[1:]))
        rank.call("ask", conversations(10, 1, 270, 0, seed=1 + number))
    assert hits[2:] == [len(turn) // 256 * 256 for turn in talk[1:-1]]


def test_short_chats_hit_as_on_stock_at_one_ratio(cleanup, tmp_path):
    flags, prompts = ("--hicache-ratio", "6"), conversations(48, 2, 600, 40)
    (rank,) = start_ranks(cleanup, tmp_path, pages=200, windows=20, flags=flags)
    for ours, request in ((False, None), (True, HostRequest(ratio=6))):
        rank.call("start", ours, request)
        assert all(sum(served[1:]) == 512 for _, served in rank.call("ask", prompts)[48:])


@pytest.mark.parametrize("write", POLICIES)
@pytest.mark.parametrize("name", TRAFFICS)
def test_one_pool_hits_more_than_stock_in_as_many_bytes(cleanup, tmp_path, name, write):
    shape, more = ModelShape((128,)), {"flags": policy(write), "copies_bytes": False}
    (rank,) = start_ranks(cleanup, tmp_path, pages=300, windows=40, shape=shape, **more)
    sizes = HostRank.of(Layout.from_config("flash"), device_pages=300, device_windows=40)
    prompts, hits = prompts_of(made_up(name, requests=200, crowding=0.1)), {}
    for ours in (False, True):
        rank.call("start", ours, plan_host(HostRequest(size_gb=1.5, stock_pools=not ours), [sizes]))
        hits[ours] = rank.call("replay", prompts, 8192).hit_percent
    assert hits[True] > hits[False] > 10


def test_the_kernel_moves_a_window_that_lies_in_blocks(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path, pages=8, windows=6, shape=ModelShape((4,)))
    rank.call("start", True, HostPlan(20, 4, 3))
    prompts = conversations(3, 2, 800, 100)
    wanted = rank.call("cold", prompts)
    if not has_gpu():
        rank.call("copy_with_the_interpreted_kernel")
    answers = rank.call("ask", prompts)
    assert [digest for digest, _ in answers] == wanted
    assert sum(served.from_host for _, served in answers) > 700


def test_long_copies_start_at_once_and_lose_no_slot_or_byte(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path, pages=270, shape=ModelShape((4,)))
    rank.call("start", True, HostPlan(600, 4))
    assert rank.call("write_unflushed", 256) == (0, list(range(256)))
    assert rank.call("write_unflushed", 32768) == (2, list(range(256, 256 + 32768)))
    assert rank.call("load_behind_a_late_forward", 128, 3) == ([32, 99], True)
    assert rank.call("load_behind_a_late_forward", 3, 128) == ([131], True)
    assert rank.call("load_behind_a_late_forward", 127) == ([127], True)


def test_attaching_storage_later_is_refused_with_the_way_out(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path)
    rank.call("start", True, HostRequest())
    assert "Start with --hicache-storage-backend" in rank.call("refusal", "attach_storage")


def test_an_open_session_outlasts_newer_prompts(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path, flags=("--enable-session-radix-cache",))
    rank.call("start", True, HostPlan(pages=40, windows=64))
    rank.call("in_session", [9] * 2100)
    rank.call("ask", [[100 + n] * 1100 for n in range(30)])
    assert sum(rank.call("in_session", [9] * 2400)[1:]) == 2048


@pytest.mark.gpu
def test_a_failed_pin_leaves_the_gpu_usable():
    memory = HostMemory(2 << 20)
    memory.pin()
    with pytest.raises(RuntimeError):
        memory.pin()
    assert torch.ones(2, device="cuda").sum() == 2
    memory.close()


def test_a_layer_waits_for_the_launch_that_loads_it():
    from sgl_dsv4_pools.host.engine import LayerEvents

    events = LayerEvents(6, None)
    for last_layers, firsts in (((1, 2, 5), [0, 0, 2, 3, 3, 3]), ((0, 5), [0, 1, 1, 1, 1, 1])):
        for layer in last_layers:
            events.complete(layer)
        assert list(map(events.load_events.index, events.load_events)) == firsts
