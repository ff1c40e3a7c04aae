"""`dsv4-pools plan`: what a server would hold, and the flags that give it."""

import argparse
import json
from functools import partial
from typing import Any

from sgl_dsv4_pools.cli.output import Commands, add_command, one_line, progress
from sgl_dsv4_pools.cli.plan_options import EXAMPLES, PASSED_ON, add_options, require_companions
from sgl_dsv4_pools.cli.plan_output import draw_curve, print_plan
from sgl_dsv4_pools.config.hicache import why_stock_path
from sgl_dsv4_pools.config.quantities import parse_bytes, parse_tokens, show_bytes
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import fraction, whole_number
from sgl_dsv4_pools.geometry.host_budget import DEFAULT_MEMORY_FRACTION, GB, HostRequest
from sgl_dsv4_pools.launchfiles.command import Reading, supplied_by
from sgl_dsv4_pools.launchfiles.files import read_files
from sgl_dsv4_pools.launchfiles.launch import HOPPER, Launch
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.check import of_v4
from sgl_dsv4_pools.planning.gpus import GPUS, generation_of
from sgl_dsv4_pools.planning.models import Model
from sgl_dsv4_pools.planning.plan_settings import (
    HICACHE,
    PlanInputs,
    choose_server,
    completed,
    is_cache_variable,
    launch_of,
)
from sgl_dsv4_pools.planning.replay.curve import hit_curve
from sgl_dsv4_pools.planning.replay.decode import decode_saving
from sgl_dsv4_pools.planning.replay.traces import interleave, read_conversations
from sgl_dsv4_pools.planning.report import (
    device_report,
    gpu_report,
    host_report,
    launch_report,
    staging_report,
)
from sgl_dsv4_pools.planning.rules.server import require_swa_pages, server_findings

_DEFAULT_GPU, _DEFAULT_PROMPT, _DEFAULT_CONCURRENCY = "h200", "128k", 32


def add_parser(commands: Commands) -> None:
    summary = "work out a server's GPU and host capacity, and its launch flags"
    parser = add_command(commands, "plan", summary, EXAMPLES)
    add_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require_companions(args)
    report = _plan(args)
    report |= {"ok": not report["problems"], "notes": list(map(shown, report["notes"]))}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)
    return int(not report["ok"])


def _plan(args: argparse.Namespace) -> dict[str, Any]:
    start = _start(args)
    model, card = start.model(args.model), args.gpu or (start.command.gpu if start.command else "")
    start.settings = completed(start.settings, model.shape, GPUS.get(card, GPUS[_DEFAULT_GPU]))
    launch = launch_of(start.settings)
    for finding in server_findings(launch, model.shape, FULL_RELEASE, generation_of(card)):
        if finding.severity == "error":
            raise ConfigError(finding.message)
    problems: list[str] = []
    report = {"problems": problems, "notes": start.notes}
    report |= gpu_report(card, model, launch) if card in GPUS and args.gpu_kv_gb is None else {}
    capacity = _capacity(args, launch, model, card, report)
    if capacity is None:
        return report
    require_swa_pages(launch, capacity.device.swa_pages, FULL_RELEASE)
    prompt = parse_tokens(args.prompt_tokens or _DEFAULT_PROMPT, "--prompt-tokens")
    report |= device_report(capacity, prompt)
    request = _add_host(args, capacity, report)
    _add_staging(args, capacity, report)
    report |= launch_report(model.path, start, capacity, request)
    longest = _add_trace(args, capacity, report)
    if args.prompt_tokens:
        longest = max(longest, prompt)
    if longest > capacity.device.tokens:
        problems.append(
            f"a prompt of {longest:,} tokens is larger than the pool of "
            f"{capacity.device.tokens:,}. Give the cache more room, or its windows less."
        )
    if (context := launch.context_tokens) and longest > context:
        problems.append(
            f"a prompt of {longest:,} tokens is longer than the --context-length of "
            f"{context:,}. Raise that, or plan for shorter prompts."
        )
    return report


def _start(args: argparse.Namespace) -> PlanInputs:
    typed = {flag: text for flag in PASSED_ON if (text := getattr(args, flag)) is not None}
    supplied, start = supplied_by(args.env), PlanInputs()
    if args.file:
        reading = Reading(FULL_RELEASE, supplied)
        commands, unread = read_files([args.file], reading)
        if unread:
            raise ConfigError(unread[0])
        number = None if args.server is None else whole_number(args.server, "--server", 1, 1 << 20)
        start = choose_server(of_v4(commands)[0], number, typed.get("--disaggregation-mode"))
        start.notes += [f"{remark.place}: {remark.message}" for remark in reading.remarks]
        _give_way(start.settings, args, typed)
    elif stray := [name for name in supplied if not is_cache_variable(name)]:
        raise ConfigError(
            f"--env takes NAME=value for a cache variable of SGLang {FULL_RELEASE}, "
            f"got {stray[0][:60]!r}"
        )
    start.settings |= typed | {n: text for n, text in supplied.items() if is_cache_variable(n)}
    return start


def _give_way(settings: dict[str, str], args: argparse.Namespace, typed: dict[str, str]) -> None:
    """Drops a file's settings that have no effect, or that follow from one that is overridden."""
    is_hosted, has_size = HICACHE in settings, launch_of(settings)["--hicache-size"] > 0
    is_resized = args.host_gb is not None or "--hicache-ratio" in typed
    before, after = launch_of(settings), launch_of(settings | typed)
    dropped = {
        "--hicache-size": not is_hosted or is_resized,
        "--hicache-ratio": not is_hosted or bool(args.host_gb) or (has_size and not is_resized),
        "--max-total-tokens": args.tokens is not None,
        "--nnodes": any(before[size] != after[size] for size in ("--tp-size", "--pp-size")),
        "--speculative-num-draft-tokens": "--speculative-num-steps" in typed,
    }
    for flag in (flag for flag, is_dropped in dropped.items() if is_dropped):
        settings.pop(flag, None)


def _capacity(
    args: argparse.Namespace, launch: Launch, model: Model, card: str, report: dict[str, Any]
) -> Capacity | None:
    """None if the weights leave no room to plan with."""
    tokens = None if args.tokens is None else parse_tokens(args.tokens, "--tokens")
    budget = None if args.gpu_kv_gb is None else parse_bytes(args.gpu_kv_gb, "--gpu-kv-gb")
    room, most = report.get("estimated_kv_bytes"), tokens or launch["--max-total-tokens"]
    request, _ = _host_request(args, Capacity(launch, model.shape))
    gpu = generation_of(card) or HOPPER
    capacity = partial(Capacity, launch, model.shape, gpu=gpu, host_request=request)
    if room is None:
        if most is None and budget is None:
            ways = "--gpu-kv-gb SIZE or --tokens TOKENS"
            if card in GPUS:
                cause = "this config.json does not give the weights' sizes"
                raise ConfigError(f"{cause}, so say what a GPU holds: {ways}")
            raise ConfigError(f"say what a GPU holds: --gpu GPU, {ways}")
        return capacity(most, budget)
    try:
        fitting = capacity(most, room).device.tokens
    except ConfigError:
        fitting = 0
    if fitting < (capacity(tokens).device.tokens if tokens else 1):
        report["problems"].append(
            f"by estimate, {show_bytes(report['estimated_weight_bytes'])} of weights on each "
            f"{card} leave {show_bytes(room)}, which holds {fitting:,} tokens. Use more GPUs, "
            "or give the room that a server has shown with --gpu-kv-gb."
        )
    if tokens:
        return capacity(tokens)
    return capacity(most, room) if fitting else None


def _add_host(
    args: argparse.Namespace, capacity: Capacity, report: dict[str, Any]
) -> HostRequest | None:
    request, node_bytes = _host_request(args, capacity)
    try:
        report |= host_report(capacity, request, node_bytes)
    except ConfigError as error:
        message = str(error).replace("--hicache-size", "--host-gb")
        message = message.replace("--hicache-host-memory-fraction", "--dram-utilization")
        report["problems"].append(message)
        report |= host_report(capacity, None, None)
    return request


def _add_staging(args: argparse.Namespace, capacity: Capacity, report: dict[str, Any]) -> None:
    headroom = parse_bytes(args.gpu_headroom, "--gpu-headroom", least=0)
    report |= staging_report(capacity, report["gpu_pinning_bytes"], headroom)
    budgeted = report["gpu_pinning_bytes"] + capacity.stages[0].exchange_bytes
    if capacity.budget_bytes is not None and capacity.launch.role == "prefill":
        budgeted += capacity.gather_bytes
    if (beyond := report["gpu_staging_bytes"] - budgeted) > headroom:
        report["problems"].append(
            f"{show_bytes(beyond)} of GPU staging is over the headroom of "
            f"{show_bytes(headroom)}. Leave more, or lower --dsv4-pools-staging-mb or the scratch."
        )


def _add_trace(args: argparse.Namespace, capacity: Capacity, report: dict[str, Any]) -> int:
    """Gives the tokens of its longest prompt."""
    if not args.trace:
        return 0
    concurrency = whole_number(
        args.concurrency or _DEFAULT_CONCURRENCY, "--concurrency", 1, 1 << 20
    )
    progress(one_line(f"Replaying {args.trace}"))
    conversations = read_conversations(args.trace, notes=report["notes"])
    curve = hit_curve(capacity, conversations, concurrency, int(report["host_gb_per_rank"]))
    report["trace"] = curve._asdict() | {"curve": [row._asdict() for row in curve.curve]}
    if capacity.launch.role == "decode":
        turns = interleave(conversations, concurrency)
        report["decode_cache"] = decode_saving(capacity, turns)._asdict()
    if args.plot:
        draw_curve(curve, args.plot)
    return max(turn.prompt_tokens for turns in conversations for turn in turns)


def _host_request(
    args: argparse.Namespace, capacity: Capacity
) -> tuple[HostRequest | None, int | None]:
    launch, node_bytes = capacity.launch, None
    size_gb, ratio = launch["--hicache-size"], launch["--hicache-ratio"]
    share = launch["--hicache-host-memory-fraction"]
    if args.host_gb:
        size_gb = parse_bytes(args.host_gb, "--host-gb") // GB
        if not size_gb or ratio:
            raise ConfigError("give --host-gb of 1 GB or more, or --hicache-ratio, but not both")
    if args.node_dram is not None:
        node_bytes = parse_bytes(args.node_dram, "--node-dram")
        if args.dram_utilization is not None:
            share = fraction(args.dram_utilization, "--dram-utilization")
        share = share or DEFAULT_MEMORY_FRACTION
        if not (size_gb or ratio):
            ranks = capacity.launch.ranks_a_node * launch.replicas
            size_gb = max(int(node_bytes * share) // ranks // GB, 1)
    if not (size_gb or ratio or launch[HICACHE]):
        return None, None
    if launch.role == "decode" or "host" in launch.plugin.disabled:
        raise ConfigError("this server would have no host tier of ours. Plan one for prefill.")
    if size_gb and (cause := why_stock_path(launch.value)):
        raise ConfigError(
            f"with {cause} the host tier is SGLang's own, which takes no size in GB. "
            "Give --hicache-ratio in its place."
        )
    return HostRequest(size_gb=size_gb, ratio=ratio, memory_fraction=share), node_bytes
