"""Starting DP ranks that read each other's host tiers."""

from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.testing.rigs.host_spec import NodePlace
from support.connectors import eventually, on_all
from support.host import start_ranks

PLAN = HostPlan(pages=90, swa_pages=16, swa_page_blocks=3)
PYTHON_TREE = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}


def start_group(cleanup, folder, write, tp_size=1, flags=(), **more):
    flags = ("--hicache-write-policy", write, *flags)
    rank_class = "support.node_ranks:NodeRank"
    return start_ranks(cleanup, folder, tp_size, flags=flags, rank_class=rank_class, **more)


def serve_at(group, place, plan=PLAN):
    on_all(group, "rouse")
    on_all(group, "start", True, plan, 0, place)
    on_all(group, "idle")


def join(groups, folder, plan=PLAN):
    for group in groups:
        on_all(group, "shut_down")
    for number, group in enumerate(groups):
        serve_at(group, NodePlace(folder / "launch", number), plan)
    others = [len(groups) - 1] * len(groups)
    assert eventually(lambda: [group[0].call("neighbours_met") for group in groups] == others)


def cold(group, prompts):
    on_all(group, "rouse")
    on_all(group, "start", True, PLAN)
    return on_all(group, "cold", prompts)[0]


def hit_of(answer):
    return sum(answer[1][1:])
