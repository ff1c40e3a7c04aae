"""Environment variables that a release refuses, no longer reads or does not know."""

import difflib
from collections.abc import Callable, Iterator
from functools import cache

from sgl_dsv4_pools.config.sglang_settings import CHANGES
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import boolean
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import NAMES, Typed
from sgl_dsv4_pools.launchfiles.parsers import sglang_variables
from sgl_dsv4_pools.launchfiles.unknown import is_known

_LIKENESS = 0.88
_OLD_PREFIX, _PREFIX = "SGL_", "SGLANG_"
_TYPES: dict[str, tuple[Callable[[str], object], str]] = {
    "text": (str, ""),
    "truth": (lambda text: boolean(text, ""), "1 or 0"),
    "int": (int, "a whole number, in digits alone"),
    "float": (float, "a number, in digits alone"),
}


def variable_findings(command: Command, release: str, is_strict: bool) -> Iterator[Finding]:
    variables = {t.name: t for t in command.typed if t.name and not t.name.startswith("--")}
    for name, item in variables.items():
        if refusal := _refusal(item, release):
            message = f"{name}: SGLang {release} {refusal}"
            yield Finding("error" if is_strict else "warning", item.place, message)
        elif name in NAMES:
            for change in CHANGES.get(name, ()):
                if item.text and change.holds_in(release):
                    message = f"{name}: SGLang {release} {change.effect}. {change.fix}"
                    yield Finding("warning", item.place, message)
        elif meant := _near_miss(name[:80].upper()):
            yield Finding("warning", item.place, f"SGLang has no {name}. Did you mean {meant}?")


def _refusal(item: Typed, release: str) -> str | None:
    kinds, removed = sglang_variables(release)
    name, text = item.name, item.text or ""
    successors = removed.get(name)
    if name.startswith(_OLD_PREFIX) and (renamed := name.replace(_OLD_PREFIX, _PREFIX, 1)) in kinds:
        successors = [renamed]
    if successors is not None:
        return f"has removed it, and will not start with it. {_replacement(successors)}"
    if name in kinds and text and is_known(text):
        convert, wanted = _TYPES[kinds[name]]
        try:
            convert(text)
        except (ValueError, ConfigError):
            return f"will not start with {text[:60]!r}. Give {wanted}."
    return None


def _replacement(successors: list[str]) -> str:
    match successors:
        case []:
            return "Remove it."
        case [flag] if flag.startswith("--"):
            return f"Use {flag} in its place."
        case [variable]:
            return f"Rename it to {variable}."
    return f"Remove it, and see {' and '.join(successors)}."


@cache
def _near_miss(name: str) -> str | None:
    if _PREFIX + name in NAMES:
        return _PREFIX + name
    return next(iter(difflib.get_close_matches(name, NAMES, 1, _LIKENESS)), None)
