"""Tables on stdout, progress on stderr."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

from sgl_dsv4_pools.launchfiles.unknown import shown

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands, name: str, summary: str, examples: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def one_line(text: str) -> str:
    """A user's text cannot break the line or steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in shown(text))


def printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))


def progress(message: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # nowhere is left to say so
            print(printable(message), file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left and the others right."""
    lines = [list(header), *([f"{c:,}" if type(c) is int else str(c) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )
