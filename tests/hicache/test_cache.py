"""One rank: SGLang's real radix cache over our host tier."""

import random

import pytest
import torch
from support import MTP, SMALL, V41
from support.host import conversations, start_ranks

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.bench.host_replay import both_plans
from sgl_dsv4_pools.bench.traffic import TRAFFICS, made_up
from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.device.host_memory import HostMemory
from sgl_dsv4_pools.geometry.host_budget import HostPlan, HostRank, HostRequest
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn
from sgl_dsv4_pools.testing.rigs.host_spec import prompts_of

POLICIES = ("write_through", "write_back")


def policy(name):
    return ("--hicache-write-policy", name)


@pytest.mark.parametrize(
    ("write", "shape", "flags"),
    [
        ("write_through", SMALL, MTP),  # the digest covers the draft's SWA page too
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
@pytest.mark.parametrize("share", [None, 0.01])
def test_long_conversations_keep_their_swa_pages_where_stock_loses_them(
    cleanup, tmp_path, write, share
):
    flags = (*policy(write), "--hicache-ratio", "4")
    (rank,) = start_ranks(cleanup, tmp_path, pages=200, swa_pages=6, flags=flags)
    prompts, hits = conversations(3, 3, 8300, 520), {}
    for ours in (False, True):
        rank.call("start", ours, HostRequest(ratio=4, swa_fraction=share) if ours else None)
        hits[ours] = [sum(served[1:]) for _, served in rank.call("ask", prompts)][3:]
    assert hits[True] == [len(prompt) // 256 * 256 for prompt in prompts[:-3]]
    assert hits[False][0] == 0


@pytest.mark.parametrize("write", POLICIES)
@pytest.mark.parametrize("keeps_output", [True, False])
def test_a_turn_resumes_after_its_output_or_before_it(cleanup, tmp_path, write, keeps_output):
    (rank,) = start_ranks(cleanup, tmp_path, flags=policy(write))
    rank.call("start", True, HostPlan(pages=100, swa_pages=20, swa_page_blocks=3))
    first, other, output = conversations(3, 1, 2400, 0)
    output = output[:400]
    again = first + output * keeps_output + [7] * 300
    *_, (_, served) = rank.call("ask", [first, other * 2, again], [output, (), ()])
    assert served.from_device + served.from_host == (2560 if keeps_output else 2304)


@pytest.mark.parametrize("write", POLICIES)
@pytest.mark.parametrize("plan", [HostPlan(40, 14), HostPlan(40, 40), HostPlan(40, 8, 5)], ids=str)
def test_forks_and_pressure_lose_no_byte_page_or_event(cleanup, tmp_path, write, plan):
    (rank,) = start_ranks(cleanup, tmp_path, flags=policy(write), events=True)
    rank.call("start", True, plan)
    rng, prompts, outputs = random.Random(plan.swa_pages), [[5]], [[]]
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
    free = (plan.blocks, plan.blocks // plan.swa_page_blocks) if plan.swa_page_blocks else plan[:2]
    assert rank.call("free_after_evicting_everything") == (24, 12, *free)


@pytest.mark.parametrize("write", POLICIES)
def test_a_long_session_keeps_its_swa_page_among_short_requests(cleanup, tmp_path, write):
    (rank,) = start_ranks(cleanup, tmp_path, pages=192, swa_pages=9, flags=policy(write))
    rank.call("start", True, HostRequest(size_gb=0.2))
    talk, hits = conversations(1, 5, 3300, 300), []
    for number, turn in enumerate(talk):
        ((_, served),) = rank.call("ask", [turn])
        hits.append(sum(served[1:]))
        rank.call("ask", conversations(10, 1, 270, 0, seed=1 + number))
    assert hits[2:] == [len(turn) // 256 * 256 for turn in talk[1:-1]]


def test_short_chats_hit_as_on_stock_at_one_ratio(cleanup, tmp_path):
    flags, prompts = ("--hicache-ratio", "6"), conversations(48, 2, 600, 40)
    (rank,) = start_ranks(cleanup, tmp_path, pages=200, swa_pages=20, flags=flags)
    for ours, request in ((False, None), (True, HostRequest(ratio=6))):
        rank.call("start", ours, request)
        assert all(sum(served[1:]) == 512 for _, served in rank.call("ask", prompts)[48:])


def hits_at_one_ratio(cleanup, folder, write, before, after):
    """Stock's and ours, in percent of the turns `after`, with a host five times the device."""
    shape, more = ModelShape((128,)), {"flags": policy(write), "copies_bytes": False}
    (rank,) = start_ranks(cleanup, folder, pages=48, swa_pages=12, shape=shape, **more)
    sizes = HostRank.of(Layout.from_config("flash"), device_pages=48, device_swa_pages=12)
    prompts, hits = prompts_of([*before, *after]), []
    for ours, plan in both_plans(HostRequest(ratio=5), sizes):
        rank.call("start", ours, plan)
        rank.call("replay", prompts[: len(before)], 2048)
        hits.append(rank.call("replay", prompts[len(before) :], 2048).hit_percent)
    return hits


def new_prompt(tokens):
    return Turn(tokens, 0, branch=Branch(Branch(None, 0), 0), pages=tokens // 256)


def continued(turn, tokens):
    total = turn.pages * 256 + tokens
    return Turn(total, 0, branch=Branch(turn.branch, turn.pages), pages=total // 256)


@pytest.mark.parametrize("write", POLICIES)
def test_short_chats_hit_as_on_stock_after_short_prompts_never_did(cleanup, tmp_path, write):
    rng, before = random.Random(0), []
    talks = [new_prompt(4500) for _ in range(20)]
    for _ in range(200):
        at = rng.randrange(len(talks))
        before += [talks[at], new_prompt(rng.randrange(300, 1500))]
        talks[at] = continued(talks[at], 300) if rng.random() < 0.8 else new_prompt(4500)
    chats = [new_prompt(700) for _ in range(20)]
    after = [continued(chat, 300) for chat in chats]
    stock, ours = hits_at_one_ratio(cleanup, tmp_path, write, before + chats, after)
    assert ours >= stock > 60


@pytest.mark.parametrize("write", POLICIES)
def test_an_early_turn_hits_as_on_stock_after_a_flood_of_long_prompts(cleanup, tmp_path, write):
    """The flood turns the pool over, but leaves fewer SWA pages than stock has room for."""
    first = new_prompt(1900)
    latest = continued(first, 1900)
    before = [first]
    for _ in range(50):
        before += [latest, new_prompt(1900)]
    stock, ours = hits_at_one_ratio(cleanup, tmp_path, write, before, [continued(first, 300)])
    assert ours >= stock > 60


def test_room_for_an_swa_page_is_not_made_of_its_own_kv_pages(cleanup, tmp_path):
    """Written back, a node that was loaded and then forked from lacks only its SWA page."""
    (rank,) = start_ranks(cleanup, tmp_path, flags=policy("write_back"))
    rank.call(
        "start", True, HostPlan(pages=8, swa_pages=1, swa_page_blocks=5, reserved_swa_pages=9)
    )
    (document,) = conversations(1, 1, 1000, 0)
    fork = document[:300] + [7] * 100
    rank.call("ask", [document])
    rank.call("evict_from_device")
    rank.call("ask", [document, fork])
    rank.call("fill_host")
    rank.call("evict_from_device")
    ((_, served),) = rank.call("ask", [fork])
    assert served.from_host == 256


@pytest.mark.parametrize("write", POLICIES)
@pytest.mark.parametrize("name", TRAFFICS)
def test_one_pool_hits_more_than_stock_in_as_many_bytes(cleanup, tmp_path, name, write):
    shape, more = ModelShape((128,)), {"flags": policy(write), "copies_bytes": False}
    (rank,) = start_ranks(cleanup, tmp_path, pages=300, swa_pages=40, shape=shape, **more)
    sizes = HostRank.of(Layout.from_config("flash"), device_pages=300, device_swa_pages=40)
    prompts, hits = prompts_of(made_up(name, requests=200, crowding=0.1)), {}
    for ours, plan in both_plans(HostRequest(size_gb=1.5), sizes):
        rank.call("start", ours, plan)
        hits[ours] = rank.call("replay", prompts, 8192).hit_percent
    assert hits[True] > hits[False] > 10


def test_the_kernel_moves_an_swa_page_that_lies_in_blocks(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path, pages=8, swa_pages=6, shape=ModelShape((4,)))
    rank.call("start", True, HostPlan(20, 4, 3))
    prompts = conversations(3, 2, 800, 100)
    wanted = rank.call("cold", prompts)
    if not has_gpu():
        rank.call("copy_with_the_interpreted_kernel")
    answers = rank.call("ask", prompts)
    assert [digest for digest, _ in answers] == wanted
    assert sum(served.from_host for _, served in answers) > 700


def test_a_load_lands_after_the_forward_that_wrote_its_pages(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path, pages=270, shape=ModelShape((4,)))
    rank.call("start", True, HostPlan(600, 4))
    assert rank.call("load_behind_a_late_forward", 128, 3)
    assert rank.call("load_behind_a_late_forward", 3, 128)


def test_attaching_storage_later_is_refused_with_the_way_out(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path)
    rank.call("start", True, HostRequest())
    assert "Start with --hicache-storage-backend" in rank.call("refusal", "attach_storage")


def test_an_open_session_outlasts_newer_prompts(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path, flags=("--enable-session-radix-cache",))
    rank.call("start", True, HostPlan(pages=40, swa_pages=64))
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
    from sgl_dsv4_pools.hicache.transfer_engine import LayerEvents

    events = LayerEvents(6, None)
    for last_layers, firsts in (((1, 2, 5), [0, 0, 2, 3, 3, 3]), ((0, 5), [0, 1, 1, 1, 1, 1])):
        for layer in last_layers:
            events.complete(layer)
        assert list(map(events.load_events.index, events.load_events)) == firsts
