"""Exit codes: 0 for good, 1 for a finding or a failed run, 2 for bad input."""

import argparse
import signal
import sys
from collections.abc import Sequence

from sgl_dsv4_pools import __version__
from sgl_dsv4_pools.cli import bench, pair
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.weightless.process import RunFailed

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dsv4-pools", description="Tools for serving DeepSeek-V4 with sgl-dsv4-pools."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    pair.add_parser(commands)
    bench.add_parser(commands)
    args = parser.parse_args(_attach_values(sys.argv[1:] if argv is None else argv))
    handlers = {number: signal.signal(number, _stop) for number in _STOP_SIGNALS}
    try:
        return args.run(args)
    except (ConfigError, RunFailed) as error:
        print(f"dsv4-pools: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _attach_values(words: Sequence[str]) -> list[str]:
    """Join `--prefill-args --flag`, which argparse would read as two options."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in pair.WORD_OPTIONS:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _stop(number: int, _: object) -> None:
    for other in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(other, signal.SIG_IGN)
    print("dsv4-pools: interrupted; stopping what was started", file=sys.stderr)
    raise SystemExit(128 + number)
