"""What a release's command-line parser would refuse, flag by flag."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command
from sgl_dsv4_pools.launchfiles.config_files import CONFIG
from sgl_dsv4_pools.launchfiles.launch import Typed
from sgl_dsv4_pools.launchfiles.parsers import Flag, Parser, dynamo_parser, sglang_parser
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.launchfiles.unknown import is_known, shown

UNKNOWN, AMBIGUOUS, REMOVED, DEPRECATED, VALUE, FORM = range(6)
_MATCHES_SHOWN = 4
_OPTION = re.compile(r"-(?!\d+$|\d*\.\d+$)[^ ]+", re.S)  # to argparse
_SIZE = re.compile(r"\d+([KMGT]i)|\d+(\.\d+)?[kMGT]")
_DYNAMO_ADDS = (("--disable-piecewise-cuda-graph",), ("--load-format", "gms"))


class ParserRefusal(NamedTuple):
    item: Typed
    kind: int
    effect: str  # what the parser does, after its name
    advice: str = ""  # where no replacement is known


class Parsed(NamedTuple):
    name: str
    matches: list[str]
    flag: Flag | None
    values: tuple[str, ...]
    strays: tuple[str, ...]  # words that belong to no flag


def parser_of(command: Command, release: str) -> Parser:
    """Dynamo builds its own parser, to which no plugin can add."""
    return sglang_parser(release, has_plugin=command.launcher != DYNAMO)


def parse(item: Typed, command: Command, release: str) -> Parsed:
    name, equals, attached = item.words[0].partition("=")
    if not name.startswith("--"):
        return Parsed("", [], None, (), item.words)
    parser = parser_of(command, release)
    if command.launcher == DYNAMO and not item.is_from_config:
        dynamos = dynamo_parser(runtime_of(command).dynamo)
        parser = dynamos if dynamos.matches(name) else parser
    matches, rest = parser.matches(name), item.words[1:]
    flag = parser.flags[matches[0]] if len(matches) == 1 else None
    if equals:
        return Parsed(name, matches, flag, (attached,), rest)
    count = next((at for at, word in enumerate(rest) if _OPTION.fullmatch(word)), len(rest))
    nargs = flag.nargs if flag else "*"
    count = min(count, 1 if nargs == "?" else nargs if isinstance(nargs, int) else count)
    return Parsed(name, matches, flag, rest[:count], rest[count:])


def refusals(command: Command, release: str) -> Iterator[ParserRefusal]:
    flags = [item for item in command.typed if item.words]
    for item in flags:
        if command.launcher != DYNAMO or item.words not in _DYNAMO_ADDS:
            yield from _refusal(item, command, release)
    for at, item in enumerate(item for item in flags if item.words[0] == CONFIG and item.text):
        if at:
            yield ParserRefusal(item, FORM, "takes one config file", "Merge them.")
        elif is_known(name := item.text or "") and not name.lower().endswith((".yaml", ".yml")):
            yield ParserRefusal(item, FORM, "reads only .yaml and .yml files", "Rename the file.")
    if command.is_whole and not _may_name_model(flags, command, release):
        missing = Typed("--model-path", None, command.place)
        yield ParserRefusal(missing, FORM, "does not start without it", "Add it.")


def _refusal(item: Typed, command: Command, release: str) -> Iterator[ParserRefusal]:
    name, matches, flag, values, strays = parse(item, command, release)
    parser = parser_of(command, release)
    if not is_known(name):
        return
    if name and item.is_from_config and name[2:].replace("-", "_") in parser.config_refuses:
        if flag and flag.state:
            yield ParserRefusal(item, REMOVED, "no longer takes it from a config file")
        else:
            yield ParserRefusal(item, FORM, "takes it from no config file", "Pass it as a flag.")
    elif name and not matches:
        yield ParserRefusal(item, UNKNOWN, "has no such flag, and will not start with it")
    elif name and flag is None:
        named = ", ".join(matches[:_MATCHES_SHOWN]) + (
            ", ..." if len(matches) > _MATCHES_SHOWN else ""
        )
        effect = f"cannot tell which flag it is ({named}), and will not start with it"
        yield ParserRefusal(item, AMBIGUOUS, effect, "Write the whole name.")
    elif flag and flag.state == "removed":
        yield ParserRefusal(item, REMOVED, "has removed it, and will not start with it")
    elif flag and (fault := _value_fault(flag, values, parser)):
        yield ParserRefusal(item, VALUE, *fault)
    elif stray := [word for word in strays if is_known(word)]:
        effect = f"takes {stray[0][:60]!r} for no flag's value, and will not start with it"
        yield ParserRefusal(item, FORM, effect, "Remove it, or quote the value that it is part of.")
    elif flag and flag.state == "deprecated":
        yield ParserRefusal(item, DEPRECATED, "deprecates it")


def _value_fault(flag: Flag, values: Sequence[str], parser: Parser) -> tuple[str, str] | None:
    if values and flag.nargs == 0:
        return "takes no value for it, and will not start with one", "Write the flag alone."
    if not values and flag.nargs in (1, "+"):
        return "will not start without a value for it", "Add one."
    for value in filter(is_known, values):
        convert, wanted = _TYPES[flag.kind]
        try:
            converted = convert(value, parser)
        except (ValueError, RecursionError):
            return f"will not start with {shown(value)[:60]!r}", f"Give {wanted}."
        if flag.choices is not None and str(converted) not in flag.choices:
            return f"will not start with {value[:60]!r}", f"Choose from {', '.join(flag.choices)}."
    return None


def _may_name_model(flags: list[Typed], command: Command, release: str) -> bool:
    return any(
        (each.flag and "--model-path" in each.flag.names)
        or not is_known("".join((each.name, *each.strays)))
        for each in (parse(item, command, release) for item in flags)
    )


def _size(text: str, _: Parser) -> object:
    return text if _SIZE.fullmatch(text.strip()) else int(text)


def _auto_or_count(text: str, _: Parser) -> object:
    if text != "auto" and not (text.isdigit() and int(text)):
        raise ValueError
    return text


def _graphs(text: str, parser: Parser) -> object:
    phases = json.loads(text)
    if not isinstance(phases, dict) or not all(isinstance(p, dict) for p in phases.values()):
        raise ValueError
    known = {key.partition(".")[0] for key in parser.graph_keys}
    keys = {f"{phase}.{key}" for phase, settings in phases.items() for key in settings}
    if not (keys <= parser.graph_keys and phases.keys() <= known):
        raise ValueError
    return text


_TYPES: dict[str, tuple[Callable[[str, Parser], object], str]] = {
    "text": (lambda text, _: text, ""),
    "int": (lambda text, _: int(text), "a whole number, in digits alone"),
    "float": (lambda text, _: float(text), "a number, in digits alone"),
    "size": (_size, "a whole number, which k, M, Ki or Mi may follow"),
    "json": (lambda text, _: json.loads(text), "valid JSON, in quotes"),
    "graphs": (_graphs, 'JSON by phase, such as {"decode": {"max_bs": 256}}'),
    "truth": (lambda text, _: ("true", "false").index(text.lower()), "true or false"),
    "auto-or-count": (_auto_or_count, "auto or a whole number above 0"),
}
