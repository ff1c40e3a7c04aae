"""Exit codes: 0 for good, 1 for a finding or a failed run, 2 for bad input."""

import argparse
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from sgl_dsv4_pools import __version__
from sgl_dsv4_pools.cli import bench, check, pair, plan, verify
from sgl_dsv4_pools.cli.output import one_line, printable, progress
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.testing.process import RunFailed

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """All that goes to stdout is written here at the end, so that one place sees it fail."""
    with redirect_stdout(io.StringIO()) as said:
        try:
            status = _run(sys.argv[1:] if argv is None else argv)
        except SystemExit as stop:
            status = int(stop.code or 0)
    try:
        print(printable(said.getvalue()), end="", flush=True)
    except OSError as error:  # Python's own last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as under `| head`
            return 128 + signal.SIGPIPE
        progress(f"dsv4-pools: cannot write to stdout: {error.strerror}")
        return 2
    return status


def _run(argv: Sequence[str]) -> int:
    parser: argparse.ArgumentParser = _Parser(
        prog="dsv4-pools", description="Tools for serving DeepSeek-V4 with sgl-dsv4-pools."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (plan, check, pair, verify, bench):
        command.add_parser(commands)
    args = parser.parse_args(_attach_values(argv))
    handlers = {number: signal.signal(number, _stop) for number in _STOP_SIGNALS}
    try:
        return args.run(args)
    except (ConfigError, RunFailed) as error:
        is_input = isinstance(error, ConfigError)
        progress(f"dsv4-pools: {one_line(str(error)) if is_input else error}")
        return 2 if is_input else 1
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _attach_values(words: Sequence[str]) -> list[str]:
    """Join `--prefill --flag` and `--size -1GB`, which argparse would read as two options."""
    joined: list[str] = []
    for word in words:
        takes_words = joined and joined[-1] in (*pair.WORD_OPTIONS, *check.WORD_OPTIONS)
        if takes_words or (joined and joined[-1][:2] == "--" and re.match(r"-\.?\d", word)):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _stop(number: int, _: object) -> None:
    for other in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(other, signal.SIG_IGN)
    progress("dsv4-pools: interrupted; stopping what was started")
    raise SystemExit(128 + number)
