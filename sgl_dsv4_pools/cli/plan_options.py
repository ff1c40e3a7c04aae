"""The options of `dsv4-pools plan`."""

import argparse
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.cli.plan_output import require_plottable
from sgl_dsv4_pools.config.sglang_settings import SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.planning.gpus import GPUS
from sgl_dsv4_pools.planning.plan_settings import launch_of

EXAMPLES = """sizes: 160 (GB), 160GB, 1.83TiB
tokens: 131072, 128k, 1M (powers of two; under --max-total-tokens, SGLang's powers of ten)
shares: 0.8, 80%

examples:
  dsv4-pools plan deployment.yaml --gpu h200 --node-dram 2TB
  dsv4-pools plan --model pro --tp 8 --gpu-kv-gb 20 --node-dram 1.83TiB --dram-utilization 80%
  dsv4-pools plan --model ./config.json --tp 8 --attn-dp-size 8 --tokens 2M --host-gb 160
  dsv4-pools plan --model flash --tp 4 --tokens 1M --trace traces/ --concurrency 32 --plot hits.png

exit status: 0 if it fits, 1 if it does not, 2 for bad input
"""
PASSED_ON = (
    *("--tp-size", "--pp-size", "--dp-size", "--attn-dp-size", "--attn-cp-size", "--nnodes"),
    *("--ep-size", "--enable-prefill-cp", "--cp-strategy", "--disable-radix-cache"),
    *("--enable-dp-attention", "--disaggregation-mode", "--disaggregation-decode-extra-slots"),
    *("--max-running-requests", "--chunked-prefill-size", "--swa-full-tokens-ratio"),
    *("--speculative-algorithm", "--speculative-num-steps", "--speculative-eagle-topk"),
    *("--speculative-num-draft-tokens", "--enable-deepseek-v4-fp4-indexer", "--dsv4-attn-backend"),
    *("--hicache-ratio", "--hicache-write-policy", "--hicache-io-backend", "--hicache-mem-layout"),
    *("--hicache-storage-backend", "--dsv4-pools-host-window-fraction", "--dsv4-pools-disable"),
    *("--dsv4-pools-staging-mb", "--dsv4-pools-indexer", "--dsv4-pools-indexer-scratch-mb"),
    *("--speculative-dspark-block-size", "--swa-prefix-tails", "--mem-fraction-static"),
    *("--hicache-storage-key-scheme", "--hicache-host-memory-mode", "--enable-memory-saver"),
)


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
    add(
        "--model",
        "--model-path",
        help="a config.json, its folder, a Hugging Face name, flash or pro",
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
    add("--node-dram", metavar="SIZE", help="a node's memory; alone, the largest tier that fits")
    add("--dram-utilization", metavar="SHARE", help="of --node-dram (default: 80%%)")
    add("--gpu-headroom", metavar="SIZE", default="1GB", help="for staging (default: %(default)s)")
    add(
        "--prompt-tokens",
        metavar="TOKENS",
        help="that must fit, and is sent to decode (default: 128k)",
    )
    add("--trace", type=Path, metavar="PATH", help="conversations to replay: a file, folder or tar")
    add("--concurrency", metavar="N", help="conversations at a time (default: 32)")
    add("--plot", type=Path, metavar="FILE", help="draw the hit rates, as .png, .svg or .pdf")
    server = parser.add_argument_group("server settings", "as for sglang.launch_server")
    for flag in PASSED_ON:
        known = SETTINGS[flag]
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
        ("--concurrency", "--trace"),
        ("--dram-utilization", "--node-dram"),
        ("--server", "FILE"),
    ):
        if _is_given(args, option) and not _is_given(args, needed):
            raise ConfigError(f"{option} needs {needed}")
    if args.plot:
        require_plottable(args.plot)
