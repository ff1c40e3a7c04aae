"""`dsv4-pools plan`: what a server would hold, and the flags that give it."""

import argparse
import json
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.cli.output import add_command, one_line, progress
from sgl_dsv4_pools.cli.plan_output import draw_curve, print_plan, require_plottable
from sgl_dsv4_pools.config.quantities import parse_bytes, parse_tokens, show_bytes
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sglang_settings import CHANGES, SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import fraction, whole_number
from sgl_dsv4_pools.geometry.host import DEFAULT_MEMORY_FRACTION, GB, HostRequest
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.planning.capacity import MAX_RANKS, Capacity
from sgl_dsv4_pools.planning.inputs.commands import typed_words
from sgl_dsv4_pools.planning.launch import Launch, Typed, setting_for
from sgl_dsv4_pools.planning.models import find_model
from sgl_dsv4_pools.planning.replay.curve import hit_curve
from sgl_dsv4_pools.planning.replay.traces import read_conversations
from sgl_dsv4_pools.planning.report import device_report, host_report, launch_report, staging_report
from sgl_dsv4_pools.planning.rules.server import require_windows, server_findings
from sgl_dsv4_pools.protocol.description import NO_SPECULATION

EXAMPLES = """sizes: 160 (GB), 160GB, 1.83TiB
tokens: 131072, 128k, 1M (powers of two)
shares: 0.8, 80%

examples:
  dsv4-pools plan --model pro --tp 8 --gpu-kv-gb 20 --node-dram 1.83TiB --dram-utilization 80%
  dsv4-pools plan --model ./config.json --tp 8 --attn-dp-size 8 --tokens 2M --host-gb 160
  dsv4-pools plan --model flash --tp 4 --tokens 1M --trace traces/ --concurrency 32 --plot hits.png

exit status: 0 if it fits, 1 if it does not, 2 for bad input
"""
_PASSED_ON = (
    *("--tp-size", "--pp-size", "--dp-size", "--attn-dp-size", "--attn-cp-size", "--nnodes"),
    *("--ep-size", "--enable-prefill-cp", "--cp-strategy", "--disable-radix-cache"),
    *("--enable-dp-attention", "--disaggregation-mode", "--disaggregation-decode-extra-slots"),
    *("--max-running-requests", "--chunked-prefill-size", "--swa-full-tokens-ratio"),
    *("--speculative-algorithm", "--speculative-num-steps", "--speculative-eagle-topk"),
    *("--speculative-num-draft-tokens", "--enable-deepseek-v4-fp4-indexer", "--dsv4-attn-backend"),
    *("--hicache-ratio", "--hicache-write-policy", "--hicache-io-backend", "--hicache-mem-layout"),
    *("--hicache-storage-backend", "--dsv4-pools-host-window-fraction", "--dsv4-pools-disable"),
    *("--dsv4-pools-staging-mb", "--dsv4-pools-indexer", "--dsv4-pools-indexer-scratch-mb"),
)
_GPUS_A_NODE = 8


def add_parser(commands: Any) -> None:
    summary = "work out a server's GPU and host capacity, and its launch flags"
    parser = add_command(commands, "plan", summary, EXAMPLES)
    parser.usage = "%(prog)s --model MODEL (--gpu-kv-gb SIZE | --tokens TOKENS) [options]"
    add = parser.add_argument
    add(
        "--model",
        "--model-path",
        required=True,
        help="a config.json, its folder, a Hugging Face name, flash or pro",
    )
    add("--gpu-kv-gb", metavar="SIZE", help="what each GPU has left for the cache")
    add("--tokens", "--max-total-tokens", help="or the tokens that it is to hold")
    add("--host-gb", "--hicache-size", metavar="SIZE", help="host tier for each rank")
    add("--node-dram", metavar="SIZE", help="a node's memory; alone, the largest tier that fits")
    add("--dram-utilization", metavar="SHARE", help="of --node-dram (default: 80%%)")
    add("--gpu-headroom", metavar="SIZE", default="1GB", help="for staging (default: %(default)s)")
    add("--prompt-tokens", metavar="TOKENS", default="128k", help="of the handoff (default: 128k)")
    add("--trace", type=Path, metavar="PATH", help="conversations to replay: a file, folder or tar")
    add("--concurrency", metavar="N", help="conversations at a time (default: 32)")
    add("--plot", type=Path, metavar="FILE", help="draw the hit rates, as .png, .svg or .pdf")
    server = parser.add_argument_group("server settings", "as for sglang.launch_server")
    for flag in _PASSED_ON:
        known = SETTINGS[flag]
        form: Any = (
            {"action": "store_const", "const": "1"} if known.kind == SWITCH else {"metavar": "X"}
        )
        server.add_argument(flag, *known.aliases, dest=flag, **form)
    server.add_argument(
        "--env", action="append", default=[], metavar="NAME=VALUE", help="a variable; repeatable"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.gpu_kv_gb is None and args.tokens is None:
        raise ConfigError("say what a GPU holds: --gpu-kv-gb SIZE or --tokens TOKENS")
    for option, needed in (
        ("plot", "trace"),
        ("concurrency", "trace"),
        ("dram_utilization", "node_dram"),
    ):
        if getattr(args, option) is not None and getattr(args, needed) is None:
            raise ConfigError(f"--{option} needs --{needed}".replace("_", "-"))
    if args.plot:
        require_plottable(args.plot)
    headroom = parse_bytes(args.gpu_headroom, "--gpu-headroom", least=0)
    prompt = parse_tokens(args.prompt_tokens, "--prompt-tokens")
    model, settings = find_model(args.model), _settings(args)
    launch = _launch(settings)
    for finding in server_findings(launch, model.shape, FULL_RELEASE):
        if finding.severity == "error":
            raise ConfigError(finding.message)
    capacity = Capacity(
        launch,
        model.shape,
        None if args.tokens is None else parse_tokens(args.tokens, "--tokens"),
        None if args.gpu_kv_gb is None else parse_bytes(args.gpu_kv_gb, "--gpu-kv-gb"),
    )
    require_windows(launch, capacity.device.windows, FULL_RELEASE)
    report, problems = device_report(capacity, prompt), []
    request, node_bytes = _host_request(args, capacity)
    try:
        report |= host_report(capacity, request, node_bytes)
    except ConfigError as error:
        message = str(error).replace("--hicache-size", "--host-gb")
        problems.append(message.replace("--hicache-host-memory-fraction", "--dram-utilization"))
        report |= host_report(capacity, None, None)
    report |= staging_report(capacity, report["host_tokens"] > 0, headroom)
    is_budgeted = capacity.budget_bytes is not None and launch.role == "prefill"
    if (beyond := report["gpu_staging_bytes"] - capacity.gather_bytes * is_budgeted) > headroom:
        problems.append(
            f"{show_bytes(beyond)} of GPU staging is over the headroom of "
            f"{show_bytes(headroom)}. Leave more, or lower --dsv4-pools-staging-mb or the scratch."
        )
    report |= launch_report(model.path, settings, capacity, request)
    if args.trace:
        concurrency = whole_number(args.concurrency or 32, "--concurrency", 1, 1 << 20)
        progress(one_line(f"Replaying {args.trace}"))
        planned = int(report["host_gb_per_rank"])
        curve = hit_curve(capacity, read_conversations(args.trace), concurrency, planned)
        report["trace"] = curve._asdict() | {"curve": [row._asdict() for row in curve.curve]}
        if args.plot:
            draw_curve(curve, args.plot)
    report |= {"ok": not problems, "problems": problems}
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)
    return int(bool(problems))


def _settings(args: argparse.Namespace) -> dict[str, str]:
    """What was typed, completed and spelled as the newest SGLang takes it."""
    settings = {flag: text for flag in _PASSED_ON if (text := getattr(args, flag)) is not None}
    for word in args.env:
        typed = typed_words([word], "")
        name = typed[0].name if typed else "-"
        is_gone = any(change.holds_in(FULL_RELEASE) for change in CHANGES.get(name, ()))
        if name.startswith("-") or not setting_for(name) or is_gone:
            raise ConfigError(
                f"--env takes NAME=value for a cache variable of SGLang {FULL_RELEASE}, "
                f"got {word[:60]!r}"
            )
        settings[name] = typed[0].text or ""
    typed_in = _launch(settings)
    ranks = typed_in["--tp-size"] * typed_in["--pp-size"]
    if ranks > MAX_RANKS:
        raise ConfigError(f"{ranks:,} ranks are over the limit of {MAX_RANKS:,}")
    if settings.pop("--enable-dp-attention", None) and typed_in.replicas == 1:
        settings.pop("--dp-size", None)
        settings["--attn-dp-size"] = str(typed_in.attn_dp)
    if typed_in.replicas > 1 and ranks * typed_in.replicas > 2 * _GPUS_A_NODE:
        raise ConfigError(
            f"--dp-size {typed_in.replicas} is that many servers of {ranks} GPUs on one node. "
            f"For DP attention write --attn-dp-size {typed_in.replicas}."
        )
    if typed_in["--speculative-num-draft-tokens"] not in (None, typed_in.draft_tokens or None):
        raise ConfigError(
            "--speculative-num-draft-tokens needs --speculative-algorithm, and for EAGLE is one "
            "more than --speculative-num-steps"
        )
    if ranks > _GPUS_A_NODE:
        nodes = next(n for n in range(ceil_div(ranks, _GPUS_A_NODE), ranks + 1) if ranks % n == 0)
        settings.setdefault("--nnodes", str(nodes))
    if typed_in.speculation != NO_SPECULATION:
        settings["--speculative-algorithm"] = typed_in.speculation
        settings["--speculative-num-draft-tokens"] = str(typed_in.draft_tokens)
    elif any(flag.startswith("--speculative") for flag in settings):
        raise ConfigError("speculation needs --speculative-algorithm; for MTP, EAGLE")
    if typed_in.speculation == "EAGLE":
        settings.setdefault("--speculative-num-steps", str(typed_in.draft_tokens - 1))
        settings.setdefault("--speculative-eagle-topk", "1")
    return settings


def _launch(settings: dict[str, str]) -> Launch:
    typed = (Typed(name, text, "") for name, text in settings.items())
    return Launch([*typed, Typed("--enable-dsv4-pools", None, "")], "")


def _host_request(
    args: argparse.Namespace, capacity: Capacity
) -> tuple[HostRequest | None, int | None]:
    launch, size_gb, node_bytes, share = capacity.launch, 0, None, None
    ratio = launch["--hicache-ratio"]
    if args.host_gb is not None:
        size_gb = parse_bytes(args.host_gb, "--host-gb") // GB
        if not size_gb or ratio:
            raise ConfigError("give --host-gb of 1 GB or more, or --hicache-ratio, but not both")
    if args.node_dram is not None:
        node_bytes = parse_bytes(args.node_dram, "--node-dram")
        typed = DEFAULT_MEMORY_FRACTION if args.dram_utilization is None else args.dram_utilization
        share = fraction(typed, "--dram-utilization")
        if not (size_gb or ratio):
            ranks = capacity.ranks_a_node * launch.replicas
            size_gb = max(int(node_bytes * share) // ranks // GB, 1)
    if not (size_gb or ratio):
        return None, None
    if launch.role == "decode" or "host" in launch.plugin.disabled:
        raise ConfigError("this server would have no host tier of ours. Plan one for prefill.")
    return HostRequest(size_gb=size_gb, ratio=ratio, memory_fraction=share), node_bytes
