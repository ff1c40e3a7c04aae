"""`dsv4-pools plan`: what the plugin gains for a deployment, and what a server would hold."""

import argparse
import json
import shlex
import time
from collections.abc import Callable
from typing import Any

from sgl_dsv4_pools.cli.output import Commands, add_command, one_line, progress
from sgl_dsv4_pools.cli.plan_options import EXAMPLES, add_options, read_options, require_companions
from sgl_dsv4_pools.cli.plan_output import draw_curve, print_plan
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import whole_number
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Reading, supplied_by
from sgl_dsv4_pools.launchfiles.files import read_files
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.advice import with_host_for
from sgl_dsv4_pools.planning.check import of_v4
from sgl_dsv4_pools.planning.decision.deployment import Deployment, plan_deployment
from sgl_dsv4_pools.planning.decision.fleet import choose_server
from sgl_dsv4_pools.planning.decision.outline import Outline
from sgl_dsv4_pools.planning.decision.report import decision_report, with_advised_decode
from sgl_dsv4_pools.planning.decision.workload import made_up_traffic
from sgl_dsv4_pools.planning.plan_options import PlanOptions
from sgl_dsv4_pools.planning.plan_settings import PlanInputs
from sgl_dsv4_pools.planning.replay.curve import Curve, Workers, hit_curve
from sgl_dsv4_pools.planning.replay.decode import decode_saving
from sgl_dsv4_pools.planning.replay.ranks import PrefillRanks
from sgl_dsv4_pools.planning.replay.traces import read_conversations
from sgl_dsv4_pools.planning.replay.traffic import AGENTIC, Traffic, recorded
from sgl_dsv4_pools.planning.server_plan import NoRoom, ServerPlan, plan_server

_PROGRESS_EVERY_S = 2


def add_parser(commands: Commands) -> None:
    summary = (
        "show what the plugin gains for a launch file, what to change, and what a server holds"
    )
    parser = add_command(commands, "plan", summary, EXAMPLES)
    add_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require_companions(args)
    options, notes = read_options(args), list[str]()
    try:
        report = (
            _plan_file(args, options, notes) if args.file else _plan_typed(args, options, notes)
        )
    except NoRoom as error:
        report = error.report
    report |= {"ok": not report["problems"], "notes": list(map(shown, notes + report["notes"]))}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)
    return int(not report["ok"])


def _plan_typed(args: argparse.Namespace, options: PlanOptions, notes: list[str]) -> dict[str, Any]:
    plan = plan_server(PlanInputs(args.sglang or FULL_RELEASE), options)
    if not args.trace:
        return _with_prompts(plan, None)
    ranks = PrefillRanks(_read_trace(args, notes))
    curve = _curve(plan, [(plan.capacity, 1)], ranks)
    plan = _sized_for(plan, curve, notes)
    return _with_prompts(plan, ranks.traffic) | _replay_report(
        args, curve, [(plan.capacity, 1)], ranks
    )


def _plan_file(args: argparse.Namespace, options: PlanOptions, notes: list[str]) -> dict[str, Any]:
    deployment, number = _read_deployment(args, options, notes)
    plans = [member.plan for member in deployment.members]
    if args.trace:
        traffic = _read_trace(args, notes)
    else:
        traffic = made_up_traffic(
            deployment.command, deployment.outline, plans, _concurrency(args), notes
        )
    # Dynamo's KV router names a DP rank, and SGLang's router names none.
    ranks, replayed = PrefillRanks(traffic, deployment.command.launcher == DYNAMO), {}
    prefills = [member.plan for member in deployment.in_role(is_decode=False)]
    curve = None
    if prefills and traffic.kind != AGENTIC:  # which is no ground for a size
        curve = _curve(prefills[0], deployment.workers(is_decode=False), ranks)
        deployment = deployment.with_plans(False, [_sized_for(p, curve, notes) for p in prefills])
    deployment = with_advised_decode(deployment, traffic)
    chosen = deployment.chosen
    if args.trace:
        workers = deployment.workers(is_decode=chosen.launch.role == "decode")
        replayed = _replay_report(args, curve or _curve(chosen, workers, ranks), workers, ranks)
    report = _with_prompts(chosen, traffic if args.trace else None) | replayed
    if report["host_tokens"]:
        report["host_bytes_per_node"] = deployment.host_node_bytes
    decision = decision_report(deployment, ranks) | {"check_command": _check_command(args)}
    return report | {"server": number, "place": deployment.command.place, "decision": decision}


def _read_deployment(
    args: argparse.Namespace, options: PlanOptions, notes: list[str]
) -> tuple[Deployment, int]:
    """Also the chosen server's number."""
    reading = Reading(args.sglang, supplied_by(args.env))
    commands, unread = read_files([args.file], reading)
    if unread:
        raise ConfigError(unread[0])
    servers = of_v4(commands)[0]
    number = None if args.server is None else whole_number(args.server, "--server", 1, 1 << 20)
    outline = Outline()
    chosen = choose_server(servers, number, options.settings.get("--disaggregation-mode"), outline)
    notes += [f"{remark.place}: {remark.message}" for remark in reading.remarks]
    deployment = plan_deployment(chosen, servers, options, reading, outline, notes)
    return deployment, servers.index(chosen) + 1


def _concurrency(args: argparse.Namespace) -> int | None:
    text = args.concurrency
    return None if text is None else whole_number(text, "--concurrency", 1, 1 << 20)


def _read_trace(args: argparse.Namespace, notes: list[str]) -> Traffic:
    concurrency = _concurrency(args)
    progress(one_line(f"Reading {args.trace}"))
    return recorded(read_conversations(args.trace, notes=notes), concurrency, notes)


def _curve(plan: ServerPlan, workers: Workers, ranks: PrefillRanks) -> Curve:
    return hit_curve(workers, ranks, int(plan.report["host_gb_per_rank"]), _now_and_then())


def _now_and_then() -> Callable[[str], None]:
    last_s = time.monotonic()

    def say(message: str) -> None:
        nonlocal last_s
        if time.monotonic() - last_s >= _PROGRESS_EVERY_S:
            last_s = time.monotonic()
            progress(message)

    return say


def _sized_for(plan: ServerPlan, curve: Curve, notes: list[str]) -> ServerPlan:
    sized = with_host_for(plan, curve.knee_gb)
    before, after = (each.report["host_gb_per_rank"] for each in (plan, sized))
    if after != before:
        need = f"the host tier has {after:g} GB a rank" if after else "no host tier is planned"
        notes.append(
            f"To suit the traffic, {need}, in place of {before:g} GB a rank. --host-gb sets a size."
        )
    return sized


def _replay_report(
    args: argparse.Namespace, curve: Curve, workers: Workers, ranks: PrefillRanks
) -> dict[str, Any]:
    report = {"trace": curve._asdict() | {"curve": [row._asdict() for row in curve.curve]}}
    if workers[0][0].launch.role == "decode":
        report["decode_cache"] = decode_saving(workers, ranks.traffic)._asdict()
    if args.plot:
        draw_curve(curve, args.plot)
    return report


def _with_prompts(plan: ServerPlan, trace: Traffic | None) -> dict[str, Any]:
    lengths = [turn.prompt_tokens for turn in trace.turns] if trace else []
    longest = max([*lengths, plan.options.prompt_tokens or 0])
    return plan.report | {"problems": plan.report["problems"] + plan.prompt_problems(longest)}


def _check_command(args: argparse.Namespace) -> str:
    words = ["dsv4-pools", "check", "--strict", str(args.file)]
    for option, values in (
        ("--sglang", [args.sglang]),
        ("--model", [args.model]),
        ("--env", args.env),
    ):
        words += (word for value in values if value for word in (option, value))
    return shlex.join(words)
