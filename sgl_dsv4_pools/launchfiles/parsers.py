"""The flags and variables of each release, from tables that scripts/parser_table.py prints."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.config.releases import DYNAMO_RELEASES, nearest


class Flag(NamedTuple):
    names: tuple[str, ...]
    nargs: int | str  # as for argparse
    kind: str = "text"
    choices: list[str] | None = None
    state: str = ""  # or "deprecated", or "removed"


class Parser(NamedTuple):
    flags: dict[str, Flag]  # by each of its names
    config_switches: frozenset[str]  # the keys of a --config file that take no value
    config_refuses: frozenset[str]
    graph_keys: frozenset[str]

    def matches(self, name: str) -> list[str]:
        """Several if `name` is an ambiguous abbreviation."""
        if name in self.flags:
            return [name]
        return sorted(known for known in self.flags if known.startswith(name))


class Variables(NamedTuple):
    """Empty for a release that starts whatever its variables are."""

    kinds: dict[str, str]
    removed: dict[str, list[str]]  # each with the flags and variables that replace it


@cache
def sglang_variables(release: str) -> Variables:
    table = _read(f"sglang-{release}")
    return Variables(dict(table.get("variables", ())), dict(table.get("removed_variables", ())))


@cache
def sglang_parser(release: str, has_plugin: bool = True) -> Parser:
    parser = _table(f"sglang-{release}")
    for option in OPTIONS.values() if has_plugin else ():
        is_switch = "action" in option.argparse_options
        nargs = 0 if is_switch else option.argparse_options.get("nargs", 1)
        parser.flags[option.flag] = Flag((option.flag,), nargs)
        if is_switch:
            parser = parser._replace(config_switches=parser.config_switches | {option.dest})
    return parser


@cache
def dynamo_parser(version: str | None = None) -> Parser:
    """The newest, if the version is not known."""
    known = tuple(DYNAMO_RELEASES)
    return _table(f"dynamo-{nearest(version, known) if version else known[-1]}")


@cache
def _read(name: str) -> Any:
    return json.loads((files(__package__) / "tables" / f"{name}.json").read_bytes())


def _table(name: str) -> Parser:
    table = _read(name)
    flags = [Flag(tuple(names), *rest) for names, *rest in table["flags"]]
    lists = (frozenset[str](table.get(key, ())) for key in Parser._fields[1:])
    return Parser({name: flag for flag in flags for name in flag.names}, *lists)
