"""Sharded pools beside replicated ones: capacity, bytes moved and time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sgl_dsv4_pools.bench.results import BenchReport
from sgl_dsv4_pools.testing.rigs.process_object import on_all, peers

GROUPS = ("tokens-per-gpu", "bytes-per-step", "step", "server-tokens", "fixed-cost")
_ON_ONE_RANK = {"tokens-per-gpu", "server-tokens", "fixed-cost"}
WORLDS = (1, 2, 4, 8)
_RANK = "sgl_dsv4_pools.bench.sharding_rank:ShardRank"


@dataclass(frozen=True)
class ShardSpec:
    device: str
    rendezvous_file: Path  # where the ranks find each other
    rank: int
    world_size: int
    variables: Mapping[str, str] = field(default_factory=dict)
    backend: None = None


def measure_sharding(
    groups: Sequence[str], device: str, folder: Path, progress: Callable[[str], None]
) -> BenchReport:
    most = WORLDS[-1]
    count = 1 if set(groups) <= _ON_ONE_RANK else most
    progress(f"Starting {count} ranks")
    specs = [ShardSpec(device, folder / "shard", rank, count) for rank in range(count)]
    with peers(_RANK, specs, folder) as ranks:
        cases = []
        for group in groups:
            for world in WORLDS if group == "step" else [most]:
                progress(f"Measuring {group} on {world} ranks")
                busy = ranks[: 1 if group in _ON_ONE_RANK else world]
                for by_rank in zip(*on_all(busy, "run", group, world), strict=True):
                    worst = max(by_rank, key=lambda case: case.ours)
                    verified = worst.verified and all(case.verified for case in by_rank)
                    cases.append(worst._replace(verified=verified))
        return BenchReport(ranks[0].call("device_name"), cases)
