"""Traffic replayed through SGLang's real radix cache, on ranks that have no model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.bench.traffic import TRAFFICS, phases
from sgl_dsv4_pools.geometry.host_budget import HostPlan, HostRank, HostRequest, plan_host
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.host_spec import HostSpec, Prompt, prompts_of
from sgl_dsv4_pools.testing.rigs.process_object import Peer, on_all

TRACE = "trace"
_REPLAY_BATCH = 250


class Settings(NamedTuple):
    flags: tuple[str, ...]
    chunk_tokens: int


DEFAULTS = Settings(("--hicache-write-policy", "write_through"), 8192)
# The recipes share chunks of 32,768 among eight DP ranks.
RECIPES = Settings(("--hicache-write-policy", "write_back"), 4096)


def replaying_spec(file: Path, pages: int, swa_pages: int, flags: Sequence[str]) -> HostSpec:
    """A one-layer model has any model's page counts, so that any budget can be replayed."""
    shape = ModelShape((128,))
    return HostSpec(shape, pages, swa_pages, file, flags=tuple(flags), copies_bytes=False)


def both_plans(request: HostRequest, sizes: HostRank) -> list[tuple[bool, HostPlan]]:
    """Stock SGLang's, and ours."""
    stocks = replace(request, stock_pools=True, swa_fraction=None)
    return [(False, plan_host(stocks, [sizes.untrimmed])), (True, plan_host(request, [sizes]))]


def hit_rates(
    name: str,
    turns: Sequence[Turn],
    ranks: Sequence[Peer],
    plans: Sequence[tuple[bool, HostPlan]],
    chunk_tokens: int,
) -> dict[str, list[float]]:
    """Under each plan, ours or stock's, by the ending of a case's name.

    A changing traffic has a case for each phase, because a sum would hide a loss in one.
    """
    prompts = prompts_of(turns)
    if name == TRACE:
        parts = {"": prompts}
    elif len(TRAFFICS[name]) == 1:
        parts = {f"/{name}": prompts}
    else:
        kinds = enumerate(zip(TRAFFICS[name], phases(name, len(prompts)), strict=True), 1)
        parts = {f"/{name}/{number}-{kind}": prompts[part] for number, (kind, part) in kinds}
    rates: dict[str, list[float]] = {ending: [] for ending in parts}
    for first in range(0, len(plans), len(ranks)):
        some = plans[first : first + len(ranks)]
        busy = ranks[: len(some)]
        for peer, plan in zip(busy, some, strict=True):
            peer.call("start", *plan)
        for ending, part in parts.items():
            rates[ending] += _replay(part, busy, chunk_tokens)
    return rates


def _replay(prompts: Sequence[Prompt], ranks: Sequence[Peer], chunk_tokens: int) -> list[float]:
    hits, tokens = [0] * len(ranks), 0
    for start in range(0, len(prompts), _REPLAY_BATCH):
        served = on_all(ranks, "replay", prompts[start : start + _REPLAY_BATCH], chunk_tokens)
        hits = [sum(s[1:], total) for s, total in zip(served, hits, strict=True)]
        tokens += served[0].tokens
    return [100 * total / tokens for total in hits]
