"""`dsv4-pools pair`: does a real PD pair answer as a cold single server does?"""

import argparse
import importlib.metadata
import json
import re
import shlex
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.cli.output import add_command, progress, table
from sgl_dsv4_pools.cli.workspace import MODEL_HELP, load_paged_model, workspace
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.plugin.features import BACKENDS
from sgl_dsv4_pools.weightless.pair import Pair, cold_answer, prompts
from sgl_dsv4_pools.weightless.process import RunFailed
from sgl_dsv4_pools.weightless.server import Server, wait_until_ready
from sgl_dsv4_pools.weightless.setup import write_model

EXAMPLES = """examples:
  dsv4-pools pair
  dsv4-pools pair --backend mooncake --model pro --layers 8
  dsv4-pools pair --prefill-args "--dsv4-pools-staging-mb 4" --decode-args "NAME=value"
"""
WORD_OPTIONS = ("--prefill-args", "--decode-args")


def add_parser(commands: Any) -> None:
    summary = "run real prefill and decode servers with no weights, and check their answers"
    parser = add_command(commands, "pair", summary, EXAMPLES)
    parser.add_argument("--backend", choices=BACKENDS, default="nixl", help="default: nixl")
    parser.add_argument("--model", default="flash", help=MODEL_HELP)
    parser.add_argument("--layers", type=int, metavar="N", help="use the first N layers only")
    for option in WORD_OPTIONS:
        parser.add_argument(
            option, default="", metavar="WORDS", help="more flags and NAME=value settings"
        )
    parser.add_argument("--stock", action="store_true", help="leave the plugin off")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    shape = load_paged_model(args.model, args.layers)
    layout = Layout(shape)
    flag = [] if args.stock else ["--enable-dsv4-pools"]
    prefill_words = flag + _words(args.prefill_args, "--prefill-args")
    decode_words = flag + _words(args.decode_args, "--decode-args")
    report: dict[str, Any] = {"ok": False, "backend": args.backend, "device": args.device}
    report |= {"plugin": not args.stock, "layers": len(shape.ratios)}
    report |= {"kv_entries": len(layout.kv_entries), "page_bytes": layout.page_bytes}
    try:
        with workspace([args.backend], args.device) as folder, ExitStack() as cleanup:
            report["sglang"] = importlib.metadata.version("sglang")
            write_model(folder / "model", shape)
            progress(f"Starting three SGLang {report['sglang']} servers; this takes a minute")
            pair = Pair(cleanup, folder, args.backend, prefill_words, decode_words, args.device)
            _check_answers(pair, _cold_answers(folder, args.device, pair), report)
        report["ok"] = True
    except RunFailed as error:
        report["error"] = str(error)
    print(json.dumps(report, indent=2) if args.json else _describe(report, layout))
    return 0 if report["ok"] else 1


def _words(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text.replace("\r\n", "\n").replace("\\\n", " "))
    except ValueError as error:
        raise ConfigError(f"{option} cannot be split into words: {error}") from None


def _cold_answers(folder: Path, device: str, pair: Pair) -> list[list[int]]:
    server = Server("single", folder, ["--disable-radix-cache"], device)
    try:
        wait_until_ready(server, pair.prefill, pair.decode)
        progress("Asking the cold single server")
        return [cold_answer(server, prompt) for prompt in prompts()]
    finally:
        server.stop()


def _check_answers(pair: Pair, expected: list[list[int]], report: dict[str, Any]) -> None:
    asked = prompts()
    report |= {"requests": len(asked), "matched": 0, "cached_tokens": 0}
    report["pages"] = sum(ceil_div(len(prompt), LOGICAL_PAGE_TOKENS) for prompt in asked)
    for number, (prompt, wanted) in enumerate(zip(asked, expected, strict=True), 1):
        answer = pair.ask(prompt)
        report["matched"] += answer.tokens == wanted
        report["cached_tokens"] += answer.cached_tokens
        verdict = "matches" if answer.tokens == wanted else "DIFFERS"
        progress(
            f"  {number:2}/{len(asked)}: {len(prompt):4} tokens, "
            f"{answer.cached_tokens:4} cached, {verdict}"
        )
    report["startup"] = {
        server.name: re.findall(r"\] (dsv4-pools (?:layout|\S+ on SGLang).*)", server.log)[:2]
        for server in (pair.prefill, pair.decode)
    }
    sent = "sglang:dsv4_pools_handoff_bytes_total"
    if writes := int(pair.prefill.metric("sglang:dsv4_pools_handoff_writes_total")):
        report["writes"] = writes
        for path in ("direct", "gathered"):
            report[f"{path}_bytes"] = int(pair.prefill.metric(sent, f'path="{path}"'))
    if wrong := len(asked) - report["matched"]:
        raise RunFailed(f"{wrong} of {len(asked)} answers differ from a cold single server's")


def _describe(report: dict[str, Any], layout: Layout) -> str:
    kinds = Counter((e.name, e.page_bytes) for e in (*layout.kv_entries, *layout.state_entries))
    rows = [(name, count, size) for (name, size), count in kinds.items()]
    lines = [
        f"\n{report['layers']} layers, {report['backend']} on {report['device']}, "
        f"plugin {'on' if report['plugin'] else 'off'}. With default cache options:\n",
        table(("buffer", "entries", "bytes a page"), rows),
        "",
        *(
            f"{role}: {line}"
            for role, logged in report.get("startup", {}).items()
            for line in logged
        ),
    ]
    if "startup" in report:
        moved = f"\nMoved {report['pages']} pages"
        if "writes" in report:
            total = report["direct_bytes"] + report["gathered_bytes"]
            moved += (
                f": {total / 1e6:,.1f} MB of KV in {report['writes']:,} writes, "
                f"{report['gathered_bytes'] / total:.0%} of it gathered"
            )
            if not report["gathered_bytes"] and "MiB staging" in str(report["startup"]):
                moved += " (zero-copy was cheaper here)"
        lines.append(f"{moved}. Prefill's cache served {report['cached_tokens']:,} tokens.")
    if report["ok"]:
        lines.append(f"OK: all {report['requests']} answers match a cold single server's.")
    else:
        lines.append(f"FAILED: {report['error']}")
    return "\n".join(lines)
