"""What the host benchmark's processes are told, and what they answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.planning.replay.traces import MAX_TOKENS, Branch, Turn

RANK = "sgl_dsv4_pools.testing.rigs.host_rank:HostRankBench"
Prompt = tuple[list[tuple[int, int]], int]  # runs of page ids as (first, count), and further tokens


@dataclass(frozen=True)
class HostSpec:
    shape: ModelShape
    device_pages: int
    device_swa_pages: int
    rendezvous_file: Path  # where the ranks find each other
    device: str = "cpu"
    flags: tuple[str, ...] = ()
    rank: int = 0
    world_size: int = 1
    our_pools: bool = True
    events: bool = False
    copies_bytes: bool = True
    uses_storage: bool = False  # as a server does: it prefetches, and ours skips SWA pages
    hashes_pairs: bool = False  # of tokens, as under MTP
    sidecar_draft_layout: str | None = None  # of a draft whose records are not the model's
    variables: Mapping[str, str] = field(default_factory=dict)
    backend: None = None


class NodePlace(NamedTuple):
    """Where a DP rank and its neighbours find each other."""

    launch: Path
    rank: int = 0
    host_dir: Path | None = None


class Served(NamedTuple):
    tokens: int
    from_device: int
    from_host: int

    @property
    def hit_percent(self) -> float:
        return 100 * (self.from_device + self.from_host) / self.tokens


def prompts_of(turns: Sequence[Turn]) -> list[Prompt]:
    bases: dict[Branch, int] = {}
    return [
        (
            [
                (
                    bases.setdefault(branch, len(bases) * MAX_TOKENS) + branch.start,
                    stop - branch.start,
                )
                for branch, stop in turn.path()
            ],
            turn.prompt_tokens - turn.pages * LOGICAL_PAGE_TOKENS,
        )
        for turn in turns
        if turn.prompt_tokens
    ]
