"""The decision on a deployment, as the fields of `plan --json`."""

from collections.abc import Iterator
from typing import Any

from sgl_dsv4_pools.config.features import FEATURES, PAIRING, PREFILL_AFFINITY
from sgl_dsv4_pools.config.releases import PAGE_COUNT_FAULT_RELEASE
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.advice import with_decode_cache
from sgl_dsv4_pools.planning.check import Checker
from sgl_dsv4_pools.planning.decision.changes import edited
from sgl_dsv4_pools.planning.decision.deployment import Deployment, Member
from sgl_dsv4_pools.planning.decision.effects import Effects, Servers, effects_of
from sgl_dsv4_pools.planning.decision.forms import Forms, Placed
from sgl_dsv4_pools.planning.decision.images import image_advice
from sgl_dsv4_pools.planning.decision.nodes import NodeSharing
from sgl_dsv4_pools.planning.decision.prospects import idle_host_tier, prospects
from sgl_dsv4_pools.planning.decision.shared_lines import merged_changes
from sgl_dsv4_pools.planning.decision.verdict import (
    NO_GAIN,
    NOTABLE,
    UNKNOWN,
    Use,
    Verdict,
    verdict_on,
)
from sgl_dsv4_pools.planning.decision.workload import stated_concurrency
from sgl_dsv4_pools.planning.features import features_off, why_no_reuse
from sgl_dsv4_pools.planning.replay.decode import decode_saving
from sgl_dsv4_pools.planning.replay.ranks import PrefillRanks
from sgl_dsv4_pools.planning.replay.traffic import UNRELATED, Traffic
from sgl_dsv4_pools.planning.server_plan import plan_server
from sgl_dsv4_pools.protocol.description import speculates_on_decode_only

_HOST_FIGURES = ("computed_tokens", "host_tokens", "host_node_bytes")
_OUTER_CACHES = (
    "--hicache-storage-backend",
    "--enable-unified-cache-external-linker",
    "--enable-lmcache",
)


def with_advised_decode(deployment: Deployment, traffic: Traffic) -> Deployment:
    """With decode's cache, if it may have one and that saves bytes."""
    decodes = deployment.in_role(is_decode=True)
    cached = with_decode_cache([member.plan for member in decodes])
    if not cached:
        return deployment
    advised = deployment.with_plans(True, cached)
    saving = decode_saving(advised.workers(is_decode=True), traffic)
    return advised if saving.saved_percent >= 100 * NOTABLE else deployment


def decision_report(deployment: Deployment, ranks: PrefillRanks) -> dict[str, Any]:
    traffic, members = ranks.traffic, sorted(deployment.members, key=lambda m: m.is_decode)
    report = {
        "runtime": _runtime(deployment),
        "workers": [_worker_report(member) for member in members],
        "traffic": {
            "kind": traffic.kind,
            "concurrency": traffic.concurrency,
            "stated_concurrency": stated_concurrency(deployment.command, deployment.outline),
            "mean_prompt_tokens": traffic.prompt_tokens // len(traffic.turns),
        },
        **_changes(deployment, members),
    }
    has_tier = deployment.host_node_bytes or deployment.chosen.options.node_bytes
    on_nodes = [deployment.sharing.caveat] if has_tier and deployment.sharing.caveat else []
    obstacles = [*deployment.unplanned, *_misfits(members, traffic)]
    if obstacles:
        verdict = Verdict(
            UNKNOWN,
            "There is no verdict, because a part of the deployment would not run.",
            obstacles,
        )
        return verdict._asdict() | {"prospects": [], "figures": {}, "caveats": on_nodes} | report
    sharing = deployment.sharing
    now = _as_it_stands(members, ranks, sharing)
    stock, planned = (
        effects_of(
            [Servers(m.plan.capacity, m.group.workers, ours) for m in members], ranks, sharing
        )
        for ours in (False, True)
    )
    has_plugin = all(map(_has_plugin, members))
    # Stock SGLang at its best may be the file's own larger tier.
    if now and not has_plugin and (now.host_node_bytes or 0) > (stock.host_node_bytes or 0):
        stock = stock._replace(**{name: getattr(now, name) for name in _HOST_FIGURES})
    idle = list(idle_host_tier(deployment, ranks, planned))
    verdict = verdict_on(stock, planned, list(_needs(members)), has_plugin, bool(idle))
    further = list(prospects(deployment, ranks, planned))
    if further and verdict.answer == NO_GAIN:
        verdict = verdict._replace(
            summary=f"{verdict.summary} An upgrade or other settings would gain, as below."
        )
    if report["errors_left"]:
        verdict.reasons.append(
            "The changes are not enough to start it: fix the errors that are listed after them."
        )
    figures = {"now": now, "stock": stock, "planned": planned}
    return verdict._asdict() | {
        "prospects": further,
        "figures": {name: effects._asdict() for name, effects in figures.items() if effects},
        "caveats": [*idle, *on_nodes, *_routing_caveats(members, ranks), *_caveats(members)],
        **report,
    }


def _has_plugin(member: Member) -> bool:
    command = member.group.commands[0]
    return Launch(command.typed, command.place).plugin.enabled


def _as_it_stands(
    members: list[Member], ranks: PrefillRanks, sharing: NodeSharing
) -> Effects | None:
    """None if the file can be planned only with the options."""
    fleet = []
    try:
        for member in members:
            plan = plan_server(member.plan.start, member.plan.options.facts_only())
            fleet.append(Servers(plan.capacity, member.group.workers, _has_plugin(member)))
        return effects_of(fleet, ranks, sharing)
    except ConfigError:
        return None


def _misfits(members: list[Member], traffic: Traffic) -> Iterator[str]:
    longest = max(turn.prompt_tokens for turn in traffic.turns)
    for member in members:
        for problem in (*member.plan.report["problems"], *member.plan.prompt_problems(longest)):
            yield f"The server at {member.group.commands[0].place} does not fit: {problem}"


def _needs(members: list[Member]) -> Iterator[Use]:
    first, last = members[0].plan, members[-1].plan
    if (first.launch.role, last.launch.role) != ("prefill", "decode"):
        return
    described = [p.launch.description(p.model.shape, p.capacity.gpu) for p in (first, last)]
    if speculates_on_decode_only(*described) and PAIRING not in features_off(first.capacity):
        yield Use(
            "if you want to keep speculation on decode alone",
            "Decode speculates and prefill does not. Their cache layouts then differ, which stock "
            f"SGLang {first.start.release} does not handle and the plugin does. The other way out "
            "is to give prefill the same --speculative flags.",
        )
    if first.start.release == PAGE_COUNT_FAULT_RELEASE and first.launch.backend == "nixl":
        yield Use(
            f"if you stay on SGLang {PAGE_COUNT_FAULT_RELEASE} with NIXL",
            f"Over NIXL, stock SGLang {PAGE_COUNT_FAULT_RELEASE} hangs on its first V4 request.",
        )


def _routing_caveats(members: list[Member], ranks: PrefillRanks) -> Iterator[str]:
    prefills = (member.plan.capacity for member in members if not member.is_decode)
    if ranks.traffic.kind == UNRELATED or all(
        PREFILL_AFFINITY in features_off(c) for c in prefills
    ):
        return
    if ranks.is_named:
        yield (
            "Dynamo's router is taken to return each conversation to its DP rank. If yours names "
            "no rank, the plugin routes by prefix, and stock SGLang computes more than is shown."
        )
    else:
        yield (
            "Your router is taken to name no DP rank, as SGLang's does by default. If it returns "
            "each conversation to its rank, stock SGLang computes less than is shown."
        )


def _caveats(members: list[Member]) -> Iterator[str]:
    launches = [member.plan.launch for member in members]
    for cause in dict.fromkeys(filter(None, map(why_no_reuse, launches))):
        yield f"{cause} turns the reuse of prefixes off, with or without the plugin."
    for flag in _OUTER_CACHES:
        if any(launch.lookup(flag) for launch in launches):
            yield f"Hits through {flag} are not modelled, so the modelled costs are too high."


def _worker_report(member: Member) -> dict[str, Any]:
    plan, launch = member.plan, member.plan.launch
    off = features_off(plan.capacity)
    return {
        "role": launch.role,
        "place": member.group.commands[0].place,
        "workers": member.group.workers,
        "gpus": launch["--tp-size"] * launch["--pp-size"] * launch.replicas,
        "dp_groups": plan.report["dp_groups"],
        "is_estimated": "gpu" in plan.report and not plan.options.tokens,
        "features_on": [name for name in FEATURES if name not in off],
        "features_off": {n: plan.start.reworded(off[n]) for n in FEATURES if n in off},
    }


def _runtime(deployment: Deployment) -> str:
    """With the Dynamo that the changes leave."""
    command = deployment.command
    runtime = runtime_of(command, deployment.release)
    changed = image_advice(command, runtime.release, deployment.outline).applied(command)
    return str(runtime._replace(dynamo=runtime_of(changed).dynamo))


def _changes(deployment: Deployment, members: list[Member]) -> dict[str, Any]:
    """Also the errors that `check --strict` would still find after them."""
    outline, frontends = deployment.outline, deployment.frontends
    placed: list[tuple[Command, Placed]] = []
    commands: list[Command] = []
    by_hand: list[str] = []
    for member in members:
        for command in member.group.commands:
            new, edits = edited(command, member.plan)
            image = image_advice(command, member.plan.start.release, outline)
            own = (*image.changes, *Forms(command, outline).changes(edits))
            placed += ((command, each) for each in own)
            commands.append(image.applied(new))
            frontends = list(map(image.applied, frontends))
            by_hand.append(image.by_hand)
    checked = Checker(deployment.release, deployment.chosen.model.shape, is_strict=True)
    report = checked.check(commands, frontends)
    errors = [
        f"{f.place}: {f.message}".removeprefix(": ")
        for f in report.findings
        if f.severity == "error"
    ]
    return {
        "changes": [each._asdict() for each in merged_changes(placed, deployment.servers, outline)],
        "by_hand": list(dict.fromkeys(filter(None, by_hand))),
        "errors_left": list(map(shown, dict.fromkeys([*report.unread, *errors]))),
    }
