"""What a prefill's DP ranks compute, with a router that names no rank, a random one or its own."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sgl_dsv4_pools.bench.host_replay import RECIPES, both_plans, replaying_spec
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.host_budget import HostRank, HostRequest
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.planning.replay.dealing import (
    Dealt,
    at_random,
    by_prefill_router,
    over_mean,
    to_home,
)
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.host_spec import prompts_of
from sgl_dsv4_pools.testing.rigs.process_object import Peer

DEFAULT_RANKS = 8
_NODE = "sgl_dsv4_pools.testing.rigs.node_ranks:NodeBench"
# SGLang's default SWA ratio and --hicache-ratio, on a GPU pool that holds the longest prompt.
_PAGES, _SWA_PAGES, _HOST_RATIO = 4096, 409, 2
_CHUNK_TOKENS = 8192
_BATCH = 50  # requests, so that one call does not outlast its timeout


def measure_routing(
    turns: Sequence[Turn], num_ranks: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    """Each side has the host tier that V4-Flash gets from the same ratio, in the same memory."""
    spec = replaying_spec(folder / "routing", _PAGES, _SWA_PAGES, RECIPES.flags)
    sizes = HostRank.of(Layout.from_config("flash"), _SWA_PAGES, device_pages=_PAGES)
    plans, prompts = dict(both_plans(HostRequest(ratio=_HOST_RATIO), sizes)), prompts_of(turns)
    with Peer("routing", _NODE, spec, folder) as node:

        def computed(ours: bool, dealt: Dealt) -> list[int]:
            say(f"Replaying {len(turns):,} requests on {'our' if ours else 'stock'} ranks")
            rank_of = {id(turn): at for at, some in enumerate(dealt) for turn in some}
            requests = [(rank_of[id(t)], prompt) for t, prompt in zip(turns, prompts, strict=True)]
            node.call("start_node", ours, plans[ours], num_ranks, folder / "ranks")
            by_rank = [0] * num_ranks
            for at in range(0, len(requests), _BATCH):
                batch = requests[at : at + _BATCH]
                counts = node.call("computed_tokens", batch, _CHUNK_TOKENS)
                for (rank, _), count in zip(batch, counts, strict=True):
                    by_rank[rank] += count
            return by_rank

        def case(name: str, stock: list[int], ours: list[int]) -> Case:
            return Case(
                name, "tokens/request", sum(stock) / len(turns), sum(ours) / len(turns), None
            )

        drawn, sticky = at_random(turns, num_ranks), to_home(turns, num_ranks)
        stock = computed(False, drawn)
        routed = computed(True, by_prefill_router(turns, num_ranks, are_neighbours=True))
        return [
            case("no-rank", stock, routed),
            Case("no-rank/busiest", "x mean", over_mean(stock), over_mean(routed), None),
            case("random-rank", stock, computed(True, drawn)),
            case("own-rank", computed(False, sticky), computed(True, sticky)),
        ]
