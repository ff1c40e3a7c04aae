"""The options of `dsv4-pools plan`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sgl_dsv4_pools.cli.plan_output import require_plottable
from sgl_dsv4_pools.cli.release_option import add_release_option
from sgl_dsv4_pools.config.quantities import parse_bytes, parse_tokens
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sglang_settings import SETTINGS, SWITCH, TEXT, Setting
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import fraction
from sgl_dsv4_pools.geometry.host_budget import GB
from sgl_dsv4_pools.launchfiles.command import supplied_by
from sgl_dsv4_pools.planning.gpus import GPUS
from sgl_dsv4_pools.planning.plan_options import PlanOptions
from sgl_dsv4_pools.planning.plan_settings import ENABLE, is_cache_variable, launch_of

EXAMPLES = """sizes: 160 (GB), 160GB, 1.83TiB
tokens: 131072, 128k, 1M (powers of two; under --max-total-tokens, SGLang's powers of ten)
shares: 0.8, 80%

examples:
  dsv4-pools plan deployment.yaml --gpu h200 --node-dram 2TB
  dsv4-pools plan recipe.yaml --sglang 1.0.1 --trace traces/ --concurrency 256
  dsv4-pools plan --model pro --tp 8 --gpu-kv-gb 20 --node-dram 1.83TiB --dram-utilization 80%
  dsv4-pools plan --model ./config.json --tp 8 --attn-dp-size 8 --tokens 2M --host-gb 160
  dsv4-pools plan --model flash --tp 4 --tokens 1M --trace traces/ --concurrency 32 --plot hits.png

exit status: 0 if it fits, 1 if it does not, 2 for bad input
"""
_Value = TypeVar("_Value")
_OWN = ("--model-path", "--max-total-tokens", "--hicache-size")  # options of plan's own
# These are no cache settings, but the estimate of the weights or a rule reads them.
_OTHER_FLAGS = (
    *("--engram-config", "--cpu-offload-gb", "--speculative-draft-model-path"),
    *("--cuda-graph-backend-prefill", "--load-balance-method"),
)
_PASSED_ON = {
    **{flag: known for flag, known in SETTINGS.items() if flag[0] == "-" and flag not in _OWN},
    **dict.fromkeys(_OTHER_FLAGS, Setting(TEXT)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (FILE | --model MODEL) (--gpu GPU | --gpu-kv-gb SIZE | --tokens TOKENS) [options]"
    )
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="any that check reads; options override it",
    )
    add("--server", metavar="N", help="which of the file's (default: the first that prefills)")
    add_release_option(add)
    add(
        "--model",
        "--model-path",
        help="a config.json, its folder, a Hugging Face name, flash, pro or v41-flash",
    )
    add(
        "--gpu",
        type=str.lower,
        choices=GPUS,
        help="sets the memory, the GPUs a node and the formats",
    )
    add("--gpu-kv-gb", metavar="SIZE", help="what each GPU has left for the cache")
    add("--tokens", help="or the tokens that it is to hold")
    add(
        "--max-total-tokens", dest="tokens", type=_sglang_tokens, help="the same, in SGLang's units"
    )
    add("--host-gb", metavar="SIZE", help="host tier for each rank")
    add(
        "--hicache-size",
        dest="host_gb",
        type=_sglang_size,
        metavar="GB",
        help="the same; 0 for no size",
    )
    add(
        "--node-dram",
        metavar="SIZE",
        help="a node's memory; alone, the largest tier that fits, or that --trace needs",
    )
    add("--dram-utilization", metavar="SHARE", help="of --node-dram (default: 80%%)")
    add("--gpu-headroom", metavar="SIZE", default="1GB", help="for staging (default: %(default)s)")
    add(
        "--prompt-tokens",
        metavar="TOKENS",
        help="that must fit, and is sent to decode (default: 128k)",
    )
    add("--trace", type=Path, metavar="PATH", help="conversations to replay: a file, folder or tar")
    add(
        "--concurrency",
        metavar="N",
        help="conversations at a time (default: 32, or without --trace a recipe's)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the hit rates, as .png, .svg or .pdf")
    server = parser.add_argument_group("server settings", "as for sglang.launch_server")
    for flag, known in _PASSED_ON.items():
        form: Any = (
            {"action": "store_const", "const": "1"} if known.kind == SWITCH else {"metavar": "X"}
        )
        server.add_argument(flag, *known.aliases, dest=flag, **form)
    server.add_argument(
        "--env", action="append", default=[], metavar="NAME=VALUE", help="a variable; repeatable"
    )


def _sglang_tokens(text: str) -> str:
    """A spelling that SGLang does not take is read as for --tokens."""
    try:
        return str(launch_of({"--max-total-tokens": text})["--max-total-tokens"])
    except ConfigError:
        return text


def _sglang_size(text: str) -> str:
    return "" if text.strip() == "0" else text


def _is_given(args: argparse.Namespace, name: str) -> bool:
    return getattr(args, name.strip("-").lower().replace("-", "_")) is not None


def require_companions(args: argparse.Namespace) -> None:
    if args.file is None and args.model is None:
        raise ConfigError("say which model: give a FILE, or --model. See --help.")
    for option, needed in (
        ("--plot", "--trace"),
        ("--dram-utilization", "--node-dram"),
        ("--server", "FILE"),
    ):
        if _is_given(args, option) and not _is_given(args, needed):
            raise ConfigError(f"{option} needs {needed}")
    if args.concurrency and not (args.trace or args.file):
        raise ConfigError("--concurrency needs --trace or a FILE")
    if args.plot:
        require_plottable(args.plot)


def read_options(args: argparse.Namespace) -> PlanOptions:
    def parsed(parse: Callable[[str, str], _Value], option: str) -> _Value | None:
        text = getattr(args, option[2:].replace("-", "_"))
        return None if text is None else parse(text, option)

    return PlanOptions(
        model=args.model,
        gpu=args.gpu,
        tokens=parsed(parse_tokens, "--tokens"),
        budget_bytes=parsed(parse_bytes, "--gpu-kv-gb"),
        headroom_bytes=parse_bytes(args.gpu_headroom, "--gpu-headroom", least=0),
        prompt_tokens=parsed(parse_tokens, "--prompt-tokens"),
        host_gb=parsed(_whole_gb, "--host-gb"),
        node_bytes=parsed(parse_bytes, "--node-dram"),
        dram_share=parsed(fraction, "--dram-utilization"),
        settings=_typed_settings(args),
    )


def _whole_gb(text: str, option: str) -> int:
    if not text:  # from --hicache-size 0
        return 0
    if (size_gb := parse_bytes(text, option) // GB) == 0:
        raise ConfigError(f"{option} must be 1 GB or more, got {text[:40]!r}")
    return size_gb


def _typed_settings(args: argparse.Namespace) -> dict[str, str]:
    release, supplied = args.sglang or FULL_RELEASE, supplied_by(args.env)
    variables = {name: text for name, text in supplied.items() if is_cache_variable(name, release)}
    if not args.file and (stray := [name for name in supplied if name not in variables]):
        raise ConfigError(
            f"--env takes NAME=value for a cache variable of SGLang {release}, "
            f"got {stray[0][:60]!r}"
        )
    flags = {flag: text for flag in _PASSED_ON if (text := getattr(args, flag)) is not None}
    flags.pop(ENABLE, None)  # every plan has it
    return flags | variables
