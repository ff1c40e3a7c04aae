"""Two ranks on one host copy."""

import os
import re
import stat
from pathlib import Path

import psutil
import pytest
from support.connectors import DEVICE, on_all
from support.host import conversations, shared_bytes, start_ranks

from sgl_dsv4_pools.bench.traffic import TRAFFICS, made_up
from sgl_dsv4_pools.device import host_memory
from sgl_dsv4_pools.geometry.host_budget import GB, HostPlan, HostRequest
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.testing.rigs.host_spec import prompts_of

PROMPTS = conversations(4, 5, 1400, 260)


def stress(cleanup, folder, write, fenced):
    """Whether every answer was right, with one slowed rank and constant eviction."""
    flags = ("--hicache-write-policy", write)
    ranks = start_ranks(cleanup, folder, 2, pages=14, swa_pages=10, flags=flags)
    if DEVICE == "cpu":
        on_all(ranks, "acknowledge_alone")
    on_all(ranks, "start", True, HostPlan(pages=32, swa_pages=8, swa_page_blocks=3))
    wanted = on_all(ranks, "cold", PROMPTS)[0]
    on_all(ranks, "fence_on_streams")
    if not fenced:
        on_all(ranks, "drop_fence")
    ranks[1].call("slow_down")
    answers = on_all(ranks, "ask", PROMPTS)
    assert sum(served.from_host for _, served in answers[0]) > 15000
    return all([digest for digest, _ in mine] == wanted for mine in answers)


@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_a_slowed_rank_causes_no_stale_read(cleanup, tmp_path, write):
    assert stress(cleanup, tmp_path, write, fenced=True)


@pytest.mark.skipif(DEVICE == "cuda", reason="the race is certain only with blocking copies")
def test_without_the_fence_it_does(cleanup, tmp_path):
    assert not stress(cleanup, tmp_path, "write_back", fenced=False)


@pytest.mark.parametrize("write", ["write_through", "write_back", "write_through_selective"])
def test_ranks_choose_alike_while_a_full_pool_evicts_pages_and_swa_pages(cleanup, tmp_path, write):
    more = {"flags": ("--hicache-write-policy", write), "copies_bytes": False}
    ranks = start_ranks(cleanup, tmp_path, 2, 300, 40, ModelShape((128,)), **more)
    for name in TRAFFICS:
        on_all(ranks, "start", True, HostPlan(pages=900, swa_pages=40, swa_page_blocks=8))
        prompts = prompts_of(made_up(name, requests=200, crowding=0.1))
        first, second = on_all(ranks, "replay", prompts, 8192)  # the fence compares their choices
        assert first == second
        assert first.from_host > 0


def test_one_copy_fills_the_budget_and_dies_with_its_ranks(cleanup, tmp_path):
    ranks = start_ranks(cleanup, tmp_path, 2)
    before = psutil.virtual_memory().shared
    plans = on_all(ranks, "start", True, HostRequest(size_gb=0.5))
    assert plans[0] == plans[1]
    assert 0.99 * GB <= shared_bytes(rank.pid for rank in ranks) <= GB
    assert re.match("for NUMA node 0|by first touch .mbind", ranks[0].call("facts")["placement"])
    for rank in ranks:  # no descriptor is left for another process to open
        links = (os.readlink(link) for link in Path(f"/proc/{rank.pid}/fd").iterdir())
        assert not any(host_memory.NAME in link for link in links)
    assert psutil.virtual_memory().shared - before > 0.9 * GB
    cleanup.close()  # SIGKILL
    assert psutil.virtual_memory().shared - before < 0.1 * GB


def test_the_file_is_private_and_a_stranger_is_not_opened(tmp_path):
    handle = host_memory.create_file()
    assert stat.S_IMODE(os.fstat(handle.descriptor).st_mode) == 0o600
    with (tmp_path / "other").open("w") as other, pytest.raises(OSError, match="not the group's"):
        host_memory.open_file(handle._replace(descriptor=other.fileno()))
    os.close(handle.descriptor)


def test_a_small_dev_shm_does_not_matter(cleanup, tmp_path):
    ranks = start_ranks(cleanup, tmp_path, 2)
    if failure := any(on_all(ranks, "shrink_dev_shm")):
        pytest.skip(f"no mount namespace here: {failure}")
    on_all(ranks, "start", True, HostRequest(size_gb=0.1))
    assert shared_bytes(rank.pid for rank in ranks) > 0.19 * GB


def test_where_one_rank_cannot_share_all_fall_back_within_the_budget(cleanup, tmp_path):
    ranks = start_ranks(cleanup, tmp_path, 2)
    shared = on_all(ranks, "start", True, HostRequest(size_gb=0.2))[0]
    ranks[1].call("refuse_to_open")
    alone = on_all(ranks, "start", True, HostRequest(size_gb=0.2))
    assert alone[0] == alone[1]
    assert alone[0].pages == pytest.approx(shared.pages / 2, rel=0.02)
    for facts in on_all(ranks, "facts"):
        assert facts["sharers"] == 1
        assert "rank 1" in facts["why"]
        assert "Permission denied" in facts["why"]


def test_dp_attention_ranks_keep_a_copy_each(cleanup, tmp_path):
    ranks = start_ranks(cleanup, tmp_path, 2)
    for tp_group, rank in enumerate(ranks):
        rank.begin("start", True, HostRequest(), tp_group)
    assert ranks[0].result() == ranks[1].result()
    assert [(f["sharers"], f["why"]) for f in on_all(ranks, "facts")] == [(1, None)] * 2


def test_a_budget_that_does_not_fit_is_refused_on_every_rank_before_any_is_mapped(
    cleanup, tmp_path
):
    ranks = start_ranks(cleanup, tmp_path, 2)
    for message in on_all(ranks, "refusal", "start", True, HostRequest(size_gb=100_000)):
        assert re.search(
            r"free memory over 2 ranks allows .* Use --hicache-size \d+ or less", message
        )
    assert shared_bytes(rank.pid for rank in ranks) == 0


@pytest.mark.skipif(DEVICE == "cuda", reason="acknowledging alone needs blocking copies")
def test_ranks_that_pick_other_pages_or_stall_end_in_an_error(cleanup, tmp_path):
    ranks = start_ranks(cleanup, tmp_path, 2, pages=14, swa_pages=10)
    on_all(ranks, "acknowledge_alone")
    on_all(ranks, "shorten_timeout")
    on_all(ranks, "start", True, HostRequest(ratio=4))
    assert "has not finished backup" in ranks[0].call("refusal", "ask", PROMPTS)
    ranks[1].call("take_a_host_page")
    assert "chose different pages" in ranks[1].call("refusal", "ask", PROMPTS)
