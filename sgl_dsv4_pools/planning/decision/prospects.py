"""Gains that the printed changes do not bring, each with the option that would plan it."""

from collections.abc import Iterator
from dataclasses import replace

from sgl_dsv4_pools.config.releases import FULL_RELEASE, gets_every_feature
from sgl_dsv4_pools.planning.advice import room_gb, with_decode_cache
from sgl_dsv4_pools.planning.decision.deployment import Deployment
from sgl_dsv4_pools.planning.decision.effects import Effects, computed_tokens
from sgl_dsv4_pools.planning.decision.verdict import NOTABLE, saved
from sgl_dsv4_pools.planning.plan_settings import start_from
from sgl_dsv4_pools.planning.replay.curve import caches_with_host
from sgl_dsv4_pools.planning.replay.decode import decode_saving
from sgl_dsv4_pools.planning.replay.ranks import PrefillRanks

_TRIED_HOST_GB = 100  # a rank, where the node's memory is not known


def prospects(deployment: Deployment, ranks: PrefillRanks, planned: Effects) -> Iterator[str]:
    yield from _after_an_upgrade(deployment, ranks)
    yield from _with_more_host_memory(deployment, ranks, planned)


def idle_host_tier(deployment: Deployment, ranks: PrefillRanks, planned: Effects) -> Iterator[str]:
    workers = deployment.workers(is_decode=False)
    if planned.host_tokens:
        without = computed_tokens(caches_with_host(workers, 0, ours=True), ranks)
        if saved(without, planned.computed_tokens) < NOTABLE:
            yield "This traffic does not need the host tier, because the GPUs hold what it reuses."


def _after_an_upgrade(deployment: Deployment, ranks: PrefillRanks) -> Iterator[str]:
    decodes = deployment.in_role(is_decode=True)
    if not decodes or gets_every_feature(deployment.chosen.start.release):
        return
    starts = [start_from(member.group.commands[0], FULL_RELEASE) for member in decodes]
    upgraded = [replace(m.plan, start=start) for m, start in zip(decodes, starts, strict=True)]
    if (cached := with_decode_cache(upgraded)) is None:
        return
    workers = deployment.with_plans(True, cached).workers(is_decode=True)
    percent = decode_saving(workers, ranks.traffic).saved_percent
    if percent >= 100 * NOTABLE:
        yield (
            f"On SGLang {FULL_RELEASE}, the plugin lets decode keep prefixes, which stock SGLang "
            f"cannot for V4. Prefill would then send {percent:.0f}% fewer bytes. "
            f"Add --sglang {FULL_RELEASE} to this command for the changes."
        )


def _with_more_host_memory(
    deployment: Deployment, ranks: PrefillRanks, planned: Effects
) -> Iterator[str]:
    prefills = deployment.in_role(is_decode=False)
    if not prefills or prefills[0].plan.capacity.why_stock_path:
        return
    plan, workers = prefills[0].plan, deployment.workers(is_decode=False)
    size_gb = room_gb(plan) if planned.host_tokens else _TRIED_HOST_GB
    if plan.options.host_gb or size_gb <= plan.report["host_gb_per_rank"]:
        return
    ours, stock = (
        computed_tokens(caches_with_host(workers, size_gb, ours), ranks) for ours in (True, False)
    )
    if (share := saved(planned.computed_tokens, ours)) >= NOTABLE:
        yield (
            f"With a host tier of {size_gb:,} GB a rank, prefill would compute {share:.0%} fewer "
            f"tokens: {ours:,} a request, and {stock:,} on stock SGLang in the same memory. "
            f"Add --host-gb {size_gb} to this command for the changes."
        )
