"""`dsv4-pools check`: would these servers start, and pair?"""

import argparse
import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sgl_dsv4_pools.cli.output import Commands, add_command, one_line, progress
from sgl_dsv4_pools.cli.release_option import add_release_option
from sgl_dsv4_pools.config.releases import DYNAMO_RELEASES, FULL_RELEASE, number
from sgl_dsv4_pools.config.sglang_settings import SETTINGS, TEXT
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Reading, supplied_by
from sgl_dsv4_pools.launchfiles.files import read_files
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import ROLES, setting_for
from sgl_dsv4_pools.launchfiles.runtime import Runtime
from sgl_dsv4_pools.launchfiles.shell.scripts import read_pasted
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, shown
from sgl_dsv4_pools.planning.check import Checker, CheckReport
from sgl_dsv4_pools.planning.live import check_live
from sgl_dsv4_pools.planning.models import find_model
from sgl_dsv4_pools.planning.rules.unresolved import unknown_settings

WORD_OPTIONS = ("--prefill", "--decode", "--server")
EXAMPLES = """examples:
  dsv4-pools check manifests/ compose.yaml launch.sh recipe.yaml
  helm template ./chart | dsv4-pools check --strict -
  dsv4-pools check launch.sh --env TP=8
  dsv4-pools check --prefill "SGLANG_OPT_USE_ONLINE_COMPRESS=1 sglang serve --tp 8" \\
                   --decode "sglang serve --tp 8"
  dsv4-pools check --live http://prefill:30000 http://decode:30001

exit status: 1 for an error, 2 for input that cannot be read, else 0. A flag or variable that
the release refuses is a warning, and with --strict an error.
"""
_SEVERITIES = ("note", "warning", "error")  # the worst last, where a long list ends


def add_parser(commands: Commands) -> None:
    summary = "find what a deployment's servers would refuse, before they start"
    parser = add_command(commands, "check", summary, EXAMPLES)
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="Kubernetes manifests, Compose files, shell scripts, srt-slurm recipes, SGLang "
        "--config files, folders of them, or - for stdin",
    )
    for role in ROLES:
        add(f"--{role}", metavar="COMMAND", help=f"{role}'s command line")
    add("--server", metavar="COMMAND", help="the command line of a server with no peer")
    add("--live", nargs="+", metavar="URL", help="running servers, or their router")
    add("--api-key", help="for --live (default: $SGLANG_API_KEY)")
    add("--model", help="in place of the model that the input names; as for plan")
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable that the input uses and does not set; @ for a script's arguments",
    )
    add("--strict", action="store_true", help="fail on all that the release refuses")
    add_release_option(add)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    report = _report(args)
    for message in report.unread:
        progress(one_line(f"dsv4-pools: {message}"))
    findings = [f._replace(message=shown(f.message)) for f in dict.fromkeys(report.findings)]
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    tally = Counter[str](finding.severity for finding in findings)
    status = 2 if report.unread else int(tally["error"] > 0)
    if args.json:
        releases = [runtime.release for runtime in report.runtimes]
        fields = {
            "ok": not status,
            "sglang": min(releases, key=number, default=args.sglang or FULL_RELEASE),
            "runtimes": [runtime._asdict() for runtime in dict.fromkeys(report.runtimes)],
            "deployments": report.deployments,
            "unread": list(map(shown, report.unread)),
            "findings": [finding._asdict() for finding in findings],
        }
        print(json.dumps(fields, indent=2))
    elif report.deployments:
        for line in dict.fromkeys(_runtime_line(r) for r in report.runtimes if not args.sglang):
            progress(line)  # stdout has only findings and their count, for programs to read
        print(*map(_line, findings), _summary(report.deployments, tally), sep="\n")
    return status


def _report(args: argparse.Namespace) -> CheckReport:
    pasted = {role: text for role in ROLES if (text := getattr(args, role)) is not None}
    if sum(map(bool, (args.files, pasted, args.server is not None, args.live))) != 1:
        raise ConfigError(
            "give files, or --prefill and --decode, or --server, or --live. See --help."
        )
    model = find_model(args.model).shape if args.model else None
    if args.live:
        key = args.api_key or os.environ.get("SGLANG_API_KEY")
        return check_live(args.live, model, key)
    reading = Reading(args.sglang, supplied_by(args.env))
    checker = Checker(args.sglang, model, args.strict)
    if args.files:
        commands, unread = read_files(args.files, reading)
        report = checker.check(commands, reading.frontends)
        report.unread[:0] = unread
    else:
        commands = [
            replace(command, group="pasted")
            for role, text in (pasted or {"server": args.server}).items()
            for command in read_pasted(text, f"--{role}", role if pasted else None, reading)
        ]
        if not args.strict:
            _require_values(commands)
        report = checker.check(commands, reading.frontends)
        if report.unread:
            raise ConfigError(report.unread[0])
    report.findings += reading.remarks
    return report


def _require_values(pasted: list[Command]) -> None:
    """Whoever pastes a command can as well type a cache setting's value."""
    for item in (item for command in pasted for item in unknown_settings(command)):
        if SETTINGS[setting_for(item.name) or ""].kind != TEXT:
            raise ConfigError(
                f"{item.place}: {item.name} is {item.text}, which is not set here and so is not "
                f"expanded. {how_to_supply(item.text or '')}"
            )


def _line(finding: Finding) -> str:
    variants = f" [{', '.join(finding.variants)}]" if finding.variants else ""
    return one_line(f"{finding.place}: {finding.severity}: {finding.message}{variants}")


def _runtime_line(runtime: Runtime) -> str:
    line = f"{runtime}."
    if runtime.launcher == DYNAMO and runtime.source == "default":
        shipped = " and ".join(f"{own} ships {sglang}" for own, sglang in DYNAMO_RELEASES.items())
        line += f" Dynamo {shipped}, and they start on {FULL_RELEASE} only with the plugin on."
    if runtime.is_assumed:
        line += " --sglang names another."
    return one_line(line)


def _summary(deployments: int, tally: Counter[str]) -> str:
    counts = [(deployments, "deployment"), *((tally[k], k) for k in reversed(_SEVERITIES))]
    checked, *found = (f"1 {word}" if n == 1 else f"{n} {word}s" for n, word in counts)
    return f"Checked {checked}: {', '.join(found)}."
