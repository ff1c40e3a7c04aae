"""What a prefill's DP ranks compute when the router names none of them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.replay.dealing import Dealt, at_random, by_prefill_router, over_mean
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.host_spec import RANK, HostSpec, prompts_of
from sgl_dsv4_pools.testing.rigs.process_object import Peer

DEFAULT_RANKS = 8
# SGLang's default SWA ratio and --hicache-ratio, on a GPU pool that holds the longest prompt.
_PAGES, _SWA_PAGES, _HOST_RATIO = 4096, 409, 2
_CHUNK_TOKENS = 8192
_BATCH = 100  # requests, so that one call does not outlast its timeout


def measure_routing(
    turns: Sequence[Turn], num_ranks: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    """Both sides have SGLang's own cache and host tier, so only the choice of a rank differs."""
    spec = HostSpec(ModelShape((128,)), _PAGES, _SWA_PAGES, folder / "routing")
    with Peer("routing", RANK, spec, folder) as cache:

        def computed(name: str, dealt: Dealt) -> list[int]:
            tokens = []
            for rank, prompts in enumerate(map(prompts_of, dealt)):
                say(f"Replaying {len(prompts):,} requests on rank {rank}: {name}")
                cache.call("start", False, HostPlan(_HOST_RATIO * _PAGES, _HOST_RATIO * _SWA_PAGES))
                batches = (prompts[at : at + _BATCH] for at in range(0, len(prompts), _BATCH))
                served = [cache.call("replay", batch, _CHUNK_TOKENS) for batch in batches]
                tokens.append(sum(s.tokens - s.from_device - s.from_host for s in served))
            return tokens

        ours = computed("by prefix", by_prefill_router(turns, num_ranks))
        stock = computed("at random", at_random(turns, num_ranks))
    return [
        Case("computed", "tokens/request", sum(stock) / len(turns), sum(ours) / len(turns), None),
        Case("busiest-rank", "x mean", over_mean(stock), over_mean(ours), None),
    ]
