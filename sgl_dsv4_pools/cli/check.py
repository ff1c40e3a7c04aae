"""`dsv4-pools check`: would these servers start, and pair?"""

import argparse
import json
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.cli.output import add_command, one_line, progress
from sgl_dsv4_pools.config.releases import TESTED_RELEASES
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.planning.check import check
from sgl_dsv4_pools.planning.findings import Finding
from sgl_dsv4_pools.planning.inputs.commands import read_command, typed_flags
from sgl_dsv4_pools.planning.inputs.documents import Node, read_yaml
from sgl_dsv4_pools.planning.inputs.recipes import Deployment, is_recipe, read_recipe
from sgl_dsv4_pools.planning.launch import ROLES, Launch, setting_for
from sgl_dsv4_pools.planning.live import check_live
from sgl_dsv4_pools.planning.models import find_model

WORD_OPTIONS = ("--prefill", "--decode")
EXAMPLES = """examples:
  dsv4-pools check recipe.yaml more-recipes/
  dsv4-pools check prefill.yaml decode.yaml
  dsv4-pools check --prefill "SGLANG_OPT_USE_ONLINE_COMPRESS=1 sglang serve --tp 8" \\
                   --decode "sglang serve --tp 8"
  dsv4-pools check --live http://prefill:30000 http://decode:30001

exit status: 1 for an error, 2 for input that cannot be read, else 0. A setting that the
release has dropped is a warning, although it may keep the server from starting.
"""
_SEVERITIES = ("note", "warning", "error")  # the worst last, where a long list ends


def add_parser(commands: Any) -> None:
    summary = "find what a deployment's servers would refuse, before they start"
    parser = add_command(commands, "check", summary, EXAMPLES)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="srt-slurm recipes or folders of them; or one or two SGLang --config files",
    )
    for role in ROLES:
        parser.add_argument(f"--{role}", metavar="COMMAND", help=f"{role}'s command line")
    parser.add_argument(
        "--live", nargs=2, metavar=("PREFILL_URL", "DECODE_URL"), help="two running servers"
    )
    parser.add_argument("--api-key", help="for --live (default: $SGLANG_API_KEY)")
    parser.add_argument("--model", help="in place of the model that the input names; as for plan")
    parser.add_argument(
        "--sglang",
        choices=TESTED_RELEASES,
        type=lambda text: text.removeprefix("v"),
        default=TESTED_RELEASES[-1],
        help="the release that will run it (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    pasted = {role: text for role in ROLES if (text := getattr(args, role)) is not None}
    if sum(map(bool, (args.files, pasted, args.live))) != 1:
        raise ConfigError("give files, or --prefill and --decode, or --live. See --help.")
    model = find_model(args.model).shape if args.model else None
    unread: list[str] = []
    if args.live:
        key = args.api_key or os.environ.get("SGLANG_API_KEY")
        findings, count = check_live(args.live, model, key), 1
    elif pasted:
        servers = [read_command(text, f"--{role}", role) for role, text in pasted.items()]
        findings, count = check([Deployment(servers)], args.sglang, model), 1
    else:
        judge = partial(check, release=args.sglang, model=model)
        findings, count = _check_files(args.files, judge, unread)
    for message in unread:
        progress(one_line(f"dsv4-pools: {message}"))
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    tally = Counter[str](finding.severity for finding in findings)
    status = 2 if unread else int(tally["error"] > 0)
    if args.json:
        report = {"ok": not status, "sglang": args.sglang, "deployments": count, "unread": unread}
        print(json.dumps(report | {"findings": [f._asdict() for f in findings]}, indent=2))
    elif count:
        for finding in findings:
            variants = f" [{', '.join(finding.variants)}]" * bool(finding.variants)
            print(one_line(f"{finding.place}: {finding.severity}: {finding.message}{variants}"))
        counts = [(count, "deployment"), *((tally[k], k) for k in reversed(_SEVERITIES))]
        checked, *found = (f"{n} {word}{'s' * (n != 1)}" for n, word in counts)
        print(f"Checked {checked}: {', '.join(found)}.")
    return status


def _check_files(
    paths: list[Path], judge: Callable[[list[Deployment]], list[Finding]], unread: list[str]
) -> tuple[list[Finding], int]:
    """One file that cannot be read does not stop the others."""
    findings: list[Finding] = []
    configs: list[Node] = []
    count = 0
    for path in (file for given in paths for file in _files(given)):
        try:
            document = read_yaml(path)
            if is_recipe(document):
                deployments = read_recipe(document)
                findings += judge(deployments)
                count += len(deployments)
            elif any(setting_for(item.name) for item in typed_flags(document)):
                configs.append(document)
            else:
                raise ConfigError(
                    f"{path} is neither an srt-slurm recipe nor an SGLang --config file"
                )
        except ConfigError as error:
            unread.append(str(error))
    if configs and not unread:
        findings += judge([Deployment(_servers(configs))])
        count += 1
    return findings, count


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    files = sorted(f for f in path.rglob("[!.]*") if f.suffix.lower() in (".yaml", ".yml"))
    if not files:
        raise ConfigError(f"{path} holds no .yaml file")
    return files


def _servers(configs: list[Node]) -> list[Launch]:
    """Two files are a pair: in the roles that they state, or else prefill first."""
    if len(configs) > 2:
        raise ConfigError(f"got {len(configs)} --config files. Give one pair at a time.")
    servers = [Launch(typed_flags(config), config.place) for config in configs]
    if len(servers) == 1:
        return servers
    servers.sort(key=lambda server: ("prefill", "null", "decode").index(server.role))
    return [Launch(s.typed, s.place, role) for s, role in zip(servers, ROLES, strict=True)]
