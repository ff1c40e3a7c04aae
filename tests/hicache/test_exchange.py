"""Ranks that each load their share of a host copy into all their pools."""

import pytest
from support.connectors import DEVICE, WITH_TESTS, on_all
from support.host import conversations, start_ranks

from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.geometry.model import ModelShape

PROMPTS = conversations(4, 3, 1400, 260)
ONE_POOL, TWO_POOLS = HostPlan(32, 8, swa_page_blocks=3), HostPlan(34, 10)


def start(cleanup, folder, count):
    variables = WITH_TESTS | {"MAPPABLE": "1"}
    return start_ranks(cleanup, folder, count, pages=14, swa_pages=10, variables=variables)


def all_are_right(ranks, wanted):
    answers = on_all(ranks, "ask", PROMPTS)
    assert sum(served.from_host for _, served in answers[0]) > 7000
    return all([digest for digest, _ in mine] == wanted for mine in answers)


@pytest.mark.parametrize(("count", "plan"), [(2, TWO_POOLS), (3, ONE_POOL)])
def test_each_loads_a_share_and_all_hold_the_whole_though_one_is_slow(
    cleanup, tmp_path, count, plan
):
    ranks = start(cleanup, tmp_path, count)
    on_all(ranks, "start_exchanging", plan)
    wanted = on_all(ranks, "cold", PROMPTS)[0]
    on_all(ranks, "count_loads")
    ranks[1].call("slow_down")
    assert all_are_right(ranks, wanted)
    loaded = on_all(ranks, "loaded_bytes")
    assert max(loaded) < 1.3 * sum(loaded) / count


@pytest.mark.skipif(DEVICE == "cuda", reason="the race is certain only with blocking copies")
def test_without_the_barriers_a_slow_rank_spoils_the_answers(cleanup, tmp_path):
    ranks = start(cleanup, tmp_path, 2)
    on_all(ranks, "start_exchanging", ONE_POOL)
    wanted = on_all(ranks, "cold", PROMPTS)[0]
    on_all(ranks, "skip_barriers")
    ranks[1].call("slow_down")
    assert not all_are_right(ranks, wanted)


def test_where_one_rank_cannot_map_all_load_everything(cleanup, tmp_path):
    ranks = start(cleanup, tmp_path, 2)
    ranks[1].call("refuse_to_map")
    on_all(ranks, "start_exchanging", ONE_POOL)
    for facts in on_all(ranks, "facts"):
        assert (facts["sharers"], facts["why_all"]) == (2, "rank 1: no peer access")
    assert all_are_right(ranks, on_all(ranks, "cold", PROMPTS)[0])


def test_a_stage_with_no_compressed_layer(cleanup, tmp_path):
    more = {"shape": ModelShape((0, 0)), "variables": WITH_TESTS | {"MAPPABLE": "1"}}
    ranks = start_ranks(cleanup, tmp_path, 2, pages=14, swa_pages=10, **more)
    for plan in (ONE_POOL, TWO_POOLS):
        on_all(ranks, "start_exchanging", plan)
        wanted = on_all(ranks, "cold", PROMPTS)[0]
        if DEVICE == "cpu" and plan is ONE_POOL:
            on_all(ranks, "copy_with_the_interpreted_kernel")
        assert all_are_right(ranks, wanted)
