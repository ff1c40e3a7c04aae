"""The bytes that decode is sent, with its own prefix cache and without."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.replay.dealing import by_decode_router, in_turn
from sgl_dsv4_pools.planning.replay.decode import busiest
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.host_spec import HostSpec, prompts_of
from sgl_dsv4_pools.testing.rigs.process_object import Peer

RANK = "sgl_dsv4_pools.bench.decode_rank:DecodeRankBench"
DEFAULT_PAGES = 8192
_DP, _MIB = 8, 1 << 20
_SWA_PAGES = 16


def measure_bytes(
    shape: ModelShape, turns: Sequence[Turn], pages: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    """A one-layer model stands in, with `pages` on each rank."""
    layout, dealt = Layout(shape), by_decode_router(turns, _DP)
    whole = sum(layout.transfer_bytes(turn.prompt_tokens) for turn in turns)
    spec = HostSpec(ModelShape((128,)), pages, _SWA_PAGES, folder / "decode")
    with Peer("decode", RANK, spec, folder) as rank:

        def sent(name: str, by_rank: Sequence[Sequence[Turn]]) -> Case:
            say(f"Replaying {len(turns):,} requests: {name}")
            unsent = sum(rank.call("unsent_pages", prompts_of(some)) for some in by_rank)
            return Case(
                name, "MiB", whole / _MIB, (whole - unsent * layout.page_bytes) / _MIB, None
            )

        round_robin = in_turn(turns, _DP)
        return [
            sent("bytes/agentic", [turns]),
            sent("bytes/agentic-dp", dealt),
            sent("bytes/agentic-dp-round-robin", round_robin),
            Case("busiest-rank/agentic-dp", "x mean", busiest(round_robin), busiest(dealt), None),
        ]
