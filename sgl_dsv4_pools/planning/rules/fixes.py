"""What to write in place of a flag that a release's parser refuses."""

import difflib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.config.releases import TESTED_RELEASES, number
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Word, typed_flags
from sgl_dsv4_pools.launchfiles.findings import Finding, Severity
from sgl_dsv4_pools.launchfiles.launch import NAMES, Typed, setting_for
from sgl_dsv4_pools.launchfiles.parsers import sglang_parser
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.rules.parser import (
    AMBIGUOUS,
    DEPRECATED,
    REMOVED,
    UNKNOWN,
    VALUE,
    ParserRefusal,
    parse,
    refusals,
)

_LIKENESS = 0.85
_VARIABLES = {option.flag: option.variable for option in OPTIONS.values()}
_PREFILL_CP = "--enable-prefill-cp --cp-strategy interleave"
# The flag's own values follow the replacement. An empty one drops them too.
_FLAGS = {
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--disable-cuda-graph": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    "--disable-piecewise-cuda-graph": "--disable-prefill-cuda-graph",
    "--enable-nsa-prefill-context-parallel": _PREFILL_CP,
    "--enable-dsa-prefill-context-parallel": _PREFILL_CP,
    "--enable-prefill-context-parallel": _PREFILL_CP,
    "--nsa-prefill-backend": "--dsa-prefill-backend",
    "--nsa-decode-backend": "--dsa-decode-backend",
    "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
    "--disable-fast-image-processor": "--image-processor-backend pil",
    "--enable-hicache": "--enable-hierarchical-cache",
    "--prefill-round-robin-balance": "",
    **dict.fromkeys(("--nsa-prefill-cp-mode", "--dsa-prefill-cp-mode", "--prefill-cp-mode"), ""),
    **dict.fromkeys(("--disable-outlines-disk-cache", "--show-time-cost"), ""),
    **dict.fromkeys(("--triton-attention-reduce-in-fp32", "--cuda-graph-tc-compiler"), ""),
}
_VALUES = {
    "compressed": "dsv4",
    "nsa": "dsa",
    "tokenspeed_mla": "cutedsl_mla",
    "flashinfer": "flashinfer_nvlink_one_sided",
    "qwen25": "qwen",
    "glm45": "glm",
    "tc_piecewise": "breakable",
}


class Fix(NamedTuple):
    old: tuple[Typed, ...]
    new: tuple[str, ...]

    def __str__(self) -> str:
        old = shlex.join(shown(word) for item in self.old for word in item.words)
        new = shlex.join(map(shown, self.new))
        return f"Write {new} in place of {old}." if new else f"Drop {old}."


def parser_findings(command: Command, release: str, is_strict: bool) -> Iterator[Finding]:
    for refusal in refusals(command, release):
        item, kind, effect, _ = refusal
        severity: Severity = "error" if is_strict and kind != DEPRECATED else "warning"
        name = item.name or item.words[0]
        fix = fix_for(refusal, command, release) or _advice(refusal, command, release)
        is_dynamos = command.launcher == DYNAMO and name.replace("_", "-") in _VARIABLES
        parser = "Dynamo" if is_dynamos else f"SGLang {release}"
        yield Finding(severity, item.place, f"{name[:80]}: {parser} {effect}. {fix}")


def fixed(command: Command, release: str) -> Command:
    """With each known fix applied."""
    typed = list(command.typed)
    for refusal in refusals(command, release):
        if (fix := fix_for(refusal, command, release)) and refusal.item in typed:
            at = typed.index(refusal.item)
            typed[at : at + 1] = typed_flags(Word(text, refusal.item.place) for text in fix.new)
            typed = [item for item in typed if item not in fix.old]
    return replace(command, typed=tuple(typed))


def fix_for(refusal: ParserRefusal, command: Command, release: str) -> Fix | None:
    """Only one that this release's parser takes."""
    for fix in _candidates(refusal, command, release) if refusal.item.words else ():
        typed = tuple(typed_flags(Word(text, "") for text in fix.new))
        if not any(refusals(replace(command, typed=typed, is_whole=False), release)):
            return fix
    return None


def _candidates(refusal: ParserRefusal, command: Command, release: str) -> Iterator[Fix]:
    item = refusal.item
    typed_name, _, _, values, _ = parse(item, command, release)
    name = typed_name.replace("_", "-")
    if refusal.kind == VALUE:
        yield Fix((item,), (name, *(_VALUES.get(value, value.lower()) for value in values)))
    if refusal.kind not in (UNKNOWN, AMBIGUOUS, REMOVED, DEPRECATED):
        return
    if name == "--enable-dp-attention":
        sizes = [each for each in command.typed if setting_for(each.name) == "--dp-size"]
        size = sizes[-1].text if sizes else None
        is_replaced = size and not command.last("--attn-dp-size")
        yield Fix((*sizes, item), ("--attn-dp-size", size) if size and is_replaced else ())
    elif setting_for(name) == "--attn-dp-size":
        yield Fix((item,), (name, *values))
        yield Fix((item,), ("--dp-size", *values, "--enable-dp-attention"))
    elif name in _FLAGS:
        yield Fix((item,), (*_FLAGS[name].split(), *values) if _FLAGS[name] else ())
    elif name != typed_name:
        yield Fix((item,), (name, *values))


def _advice(refusal: ParserRefusal, command: Command, release: str) -> str:
    name = refusal.item.name.replace("_", "-")
    if refusal.advice:
        return refusal.advice
    if command.launcher == DYNAMO and name in _VARIABLES:
        return f"Under Dynamo, set {_VARIABLES[name]}={refusal.item.text or 1} in its place."
    if refusal.item.name[2:] in NAMES:
        return "It is a variable. Set it in the environment."
    later = (each for each in TESTED_RELEASES if number(each) > number(release))
    first = next((each for each in later if name in sglang_parser(each).flags), None)
    if refusal.kind == UNKNOWN and first:
        return f"It came with SGLang {first}. Upgrade, or remove it."
    if refusal.kind == UNKNOWN and (meant := _nearest(name[:80].lower(), release)):
        return f"Did you mean {meant}?"
    return "Remove it, or look for its successor in the release's --help."


@cache
def _nearest(name: str, release: str) -> str | None:
    names = (known for known, flag in sglang_parser(release).flags.items() if not flag.state)
    return next(iter(difflib.get_close_matches(name, names, 1, _LIKENESS)), None)
