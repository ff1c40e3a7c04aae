"""`dsv4-pools pair`: does a real PD pair answer as stock SGLang does?"""

import argparse
import importlib.metadata
import json
import math
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.cli.output import Commands, add_command, progress, table
from sgl_dsv4_pools.cli.workspace import MODEL_HELP, load_paged_model, workspace
from sgl_dsv4_pools.config.features import BACKENDS
from sgl_dsv4_pools.config.sglang_settings import SETTINGS
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.testing.dynamo import DynamoPair
from sgl_dsv4_pools.testing.pair import Answer, Pair, cold_answer, prompts
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.real.config import with_dspark
from sgl_dsv4_pools.testing.real.reference import (
    Drafted,
    accept_length,
    drafted_answers,
    real_prompts,
    repeatable_answers,
    stock_words,
)
from sgl_dsv4_pools.testing.real.setup import Real, asks_for_dspark, flags_for
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless, write_model

EXAMPLES = """examples:
  dsv4-pools pair
  dsv4-pools pair --backend mooncake --model pro --layers 8
  dsv4-pools pair --prefill-args "--dsv4-pools-staging-mb 4" --decode-args "NAME=value"
  dsv4-pools pair --real
  dsv4-pools pair --real --model v41-flash --layers 22 \\
    --prefill-args "--speculative-algorithm DSPARK" --decode-args "--speculative-algorithm DSPARK"
  dsv4-pools pair --weights /models/DeepSeek-V4-Flash \\
    --prefill-args "--tp-size 4" --decode-args "--tp-size 4 --base-gpu-id 4"
"""
WORD_OPTIONS = ("--prefill-args", "--decode-args")

Words = tuple[list[str], list[str]]  # prefill's and decode's
_PATHS = ("direct", "gathered", "mapped")


class Expected(NamedTuple):
    answers: list[tuple[list[int], Answer]]  # by prompt
    drafted: Sequence[Drafted] = ()  # under the real model with DSpark


def add_parser(commands: Commands) -> None:
    summary = "run real prefill and decode servers, and check their answers against stock SGLang's"
    parser = add_command(commands, "pair", summary, EXAMPLES)
    parser.add_argument("--backend", choices=BACKENDS, default="nixl", help="default: nixl")
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--layers", type=int, metavar="N", help="use the first N layers only")
    for option in WORD_OPTIONS:
        parser.add_argument(
            option, default="", metavar="WORDS", help="more flags and NAME=value settings"
        )
    parser.add_argument(
        "--launcher", choices=("sglang", "dynamo"), default="sglang", help="default: sglang"
    )
    parser.add_argument("--stock", action="store_true", help="leave the plugin off")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cpu, or cuda if --real")
    parser.add_argument(
        "--real", action="store_true", help="run SGLang's own V4 class on seeded weights (GPU)"
    )
    parser.add_argument(
        "--weights", type=Path, metavar="PATH", help="as --real, on this checkpoint folder"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    args.real |= args.weights is not None
    args.device = args.device or ("cuda" if args.real else "cpu")
    shape = _shape(args)
    layout, flag = Layout(shape), [] if args.stock else ["--enable-dsv4-pools"]
    words = (
        flag + _words(args.prefill_args, "--prefill-args"),
        flag + _words(args.decode_args, "--decode-args"),
    )
    report: dict[str, Any] = {"ok": False, "backend": args.backend, "device": args.device}
    report |= {
        "plugin": not args.stock,
        "real": args.real,
        "launcher": args.launcher,
        "layers": len(shape.ratios),
    }
    report |= {"kv_entries": len(layout.kv_entries), "page_bytes": layout.page_bytes}
    try:
        with (
            workspace([args.backend, args.launcher], args.device) as folder,
            ExitStack() as cleanup,
        ):
            report["sglang"] = importlib.metadata.version("sglang")
            start = _start_real if args.real else _start_weightless
            pair, expected = start(cleanup, folder, args, shape, words)
            _check_answers(pair, expected.answers, report)
            if expected.drafted and isinstance(pair, Pair):
                _check_draft(pair, expected.drafted, report)
        report["ok"] = True
    except RunFailed as error:
        report["error"] = str(error)
    print(json.dumps(report, indent=2) if args.json else _describe(report, layout))
    return 0 if report["ok"] else 1


def _shape(args: argparse.Namespace) -> ModelShape:
    if args.real and args.device == "cpu":
        raise ConfigError("SGLang's own V4 class needs a GPU. Drop --device cpu.")
    if args.real and args.launcher == "dynamo":
        raise ConfigError(
            "--launcher dynamo serves the weightless model. Drop --real and --weights."
        )
    if args.weights is not None:
        if args.model or args.layers is not None:
            raise ConfigError("--weights serves a whole checkpoint. Drop --model and --layers.")
        args.weights = args.weights.expanduser().absolute()
        if not args.weights.is_dir():
            raise ConfigError(f"{args.weights} is not a folder. Give --weights a checkpoint's.")
        return load_paged_model(str(args.weights))
    return load_paged_model(args.model or "flash", args.layers)


def _words(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text.replace("\r\n", "\n").replace("\\\n", " "))
    except ValueError as error:
        raise ConfigError(f"{option} cannot be split into words: {error}") from None


def _with_a_core_a_rank(words: list[str]) -> list[str]:
    """On a CPU, SGLang would otherwise want a NUMA node for each."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--tp-size", "--pp-size", "--dp-size"):
        parser.add_argument(flag, *SETTINGS[flag].aliases, type=int, default=1)
    ranks = math.prod(vars(parser.parse_known_args(words)[0]).values())
    if ranks <= 1:
        return words
    cores = islice(cycle(sorted(os.sched_getaffinity(0))), ranks)
    return [f"SGLANG_CPU_OMP_THREADS_BIND={'|'.join(map(str, cores))}", *words]


def _start_weightless(
    cleanup: ExitStack, folder: Path, args: argparse.Namespace, shape: ModelShape, words: Words
) -> tuple[Pair | DynamoPair, Expected]:
    write_model(folder / "model", shape)
    progress("Starting three SGLang servers; this takes a minute")
    test_model = Weightless(args.device)
    kind = DynamoPair if args.launcher == "dynamo" else Pair
    prefill, decode = map(_with_a_core_a_rank, words) if args.device == "cpu" else words
    pair = kind(cleanup, folder, args.backend, prefill, decode, test_model)
    with Server("single", folder, ["--disable-radix-cache"], test_model) as single:
        wait_until_ready(single, pair.prefill, pair.decode)
        progress("Asking the cold single server")
        cold = [(prompt, Answer(cold_answer(single, prompt), 0, [])) for prompt in prompts()]
    return pair, Expected(cold)


def _start_real(
    cleanup: ExitStack, folder: Path, args: argparse.Namespace, shape: ModelShape, words: Words
) -> tuple[Pair, Expected]:
    test_model = Real(args.weights or folder / "model", shares_gpu=args.weights is None)
    has_dspark = any(map(asks_for_dspark, words))
    words = [*flags_for(shape), *words[0]], [*flags_for(shape), *words[1]]
    if args.weights is None:
        from sgl_dsv4_pools.testing.real.checkpoint import write_checkpoint

        progress(f"Writing {len(shape.ratios)} layers of seeded weights")
        cleanup.callback(
            shutil.rmtree, test_model.weights, True
        )  # a failed run keeps only its logs
        write_checkpoint(test_model.weights, with_dspark(shape) if has_dspark else shape)
    progress("Starting stock SGLang's pair; a first start builds kernels for some minutes")
    asked = real_prompts()
    # A real checkpoint leaves no room for two pairs at once.
    pair = (
        Pair(cleanup, folder, args.backend, *words, test_model) if test_model.shares_gpu else None
    )
    with ExitStack() as stop_stock:
        prefill, decode = map(stock_words, words)
        stock = Pair(stop_stock, folder, args.backend, prefill, decode, test_model, "stock-")
        wait_until_ready(stock.prefill, stock.decode)
        progress("Asking it everything twice")
        answers = list(zip(asked, repeatable_answers(stock, asked), strict=True))
        expected = Expected(answers, drafted_answers(stock) if asks_for_dspark(decode) else ())
    pair = pair or Pair(cleanup, folder, args.backend, *words, test_model)
    wait_until_ready(pair.prefill, pair.decode)
    return pair, expected


def _check_answers(
    pair: Pair | DynamoPair, expected: list[tuple[list[int], Answer]], report: dict[str, Any]
) -> None:
    report |= {"requests": len(expected), "matched": 0, "cached_tokens": 0}
    report["pages"] = sum(ceil_div(len(prompt), LOGICAL_PAGE_TOKENS) for prompt, _ in expected)
    for number, (prompt, wanted) in enumerate(expected, 1):
        answer = pair.ask(prompt, logprobs=report["real"])
        matches = (answer.tokens, answer.logprobs) == (wanted.tokens, wanted.logprobs)
        report["matched"] += matches
        report["cached_tokens"] += answer.cached_tokens
        verdict = "matches" if matches else "DIFFERS"
        if report["real"] and answer.cached_tokens != wanted.cached_tokens:
            verdict += f" (stock had {wanted.cached_tokens} cached, which moves the chunks' edges)"
        progress(
            f"  {number:2}/{len(expected)}: {len(prompt):4} tokens, "
            f"{answer.cached_tokens:4} cached, {verdict}"
        )
    report["startup"] = {
        server.name: _startup_lines(server.log) for server in (pair.prefill, pair.decode)
    }
    hits = pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"')
    report["host_cached_tokens"] = int(hits)
    sent = "sglang:dsv4_pools_handoff_bytes_total"
    if writes := int(pair.prefill.metric("sglang:dsv4_pools_handoff_writes_total")):
        report["writes"] = writes
        for path in _PATHS:
            report[f"{path}_bytes"] = int(pair.prefill.metric(sent, f'path="{path}"'))
    if wrong := len(expected) - report["matched"]:
        raise RunFailed(f"{wrong} of {len(expected)} answers differ from {_reference(report)}")


def _check_draft(pair: Pair, wanted: Sequence[Drafted], report: dict[str, Any]) -> None:
    drafted = drafted_answers(pair)
    report["accept_length"] = round(accept_length(drafted), 3)
    for ours, stock in zip(drafted, wanted, strict=True):
        progress(
            f"  {ours.answer.cached_tokens:4} cached (stock {stock.answer.cached_tokens}), "
            f"{ours.verify_steps} verify steps (stock {stock.verify_steps}), "
            f"{'matches' if ours == stock else 'DIFFERS'}"
        )
    if wrong := sum(ours != stock for ours, stock in zip(drafted, wanted, strict=True)):
        raise RunFailed(
            f"{wrong} of {len(wanted)} long answers or their verify steps differ from stock's"
        )


def _startup_lines(log: str) -> list[str]:
    """The layout and the features, once each, as every rank logs its own."""
    found = (re.search(f"[]:] (dsv4-pools {kind}.*)", log) for kind in ("layout", r"\S+ on SGLang"))
    return [line[1] for line in found if line]


def _reference(report: dict[str, Any]) -> str:
    return "a stock pair's, bit for bit" if report["real"] else "a cold single server's"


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
            total = sum(report[f"{path}_bytes"] for path in _PATHS)
            moved += (
                f": {total / 1e6:,.1f} MB of KV in {report['writes']:,} writes, "
                f"{report['gathered_bytes'] / total:.0%} of it gathered"
            )
            if report["mapped_bytes"]:
                moved += f" and {report['mapped_bytes'] / total:.0%} mapped"
            elif not report["gathered_bytes"] and "MiB staging" in str(report["startup"]):
                moved += " (zero-copy was cheaper here)"
        served = f"Prefill's cache served {report['cached_tokens']:,} tokens"
        if report["host_cached_tokens"]:
            served += f", {report['host_cached_tokens']:,} of them from the host tier"
        lines.append(f"{moved}. {served}.")
    if "accept_length" in report:
        lines.append(f"A verify step of DSpark yielded {report['accept_length']:.2f} tokens.")
    if report["ok"]:
        lines.append(f"OK: all {report['requests']} answers match {_reference(report)}.")
    else:
        lines.append(f"FAILED: {report['error']}")
    return "\n".join(lines)
