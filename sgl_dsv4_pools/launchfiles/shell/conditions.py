"""`test`, `[ ]` and `[[ ]]`."""

import fnmatch
import operator
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.shell.expansion import Expander
from sgl_dsv4_pools.launchfiles.shell.syntax import text
from sgl_dsv4_pools.launchfiles.unknown import MARK, is_known, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_CLASSES = {
    "space": r"\s",
    "blank": r" \t",
    "digit": "0-9",
    "alpha": "A-Za-z",
    "alnum": "A-Za-z0-9",
}


def regex(pattern: str) -> re.Pattern[str] | None:
    """None for what Python would read otherwise, or might backtrack on without end."""
    pattern = re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern)
    is_odd = re.search(r"\[[:[]|\\[<>d]|\)[*+{]", pattern) or not is_known(pattern)
    try:
        return None if is_odd or len(re.findall(r"[*+{]", pattern)) > 3 else re.compile(pattern)
    except (re.error, OverflowError):
        return None


def test_words(node: "Node", expander: Expander) -> Iterator[str]:
    leaves = list(_leaves(node))
    for before, leaf in zip([None, *leaves], leaves, strict=False):
        if text(before) != "=~":
            is_pattern = leaf.type in ("regex", "extglob_pattern")
            yield text(leaf) if is_pattern else expander.word(leaf).text
        elif leaf.type in ("string", "raw_string"):
            yield re.escape(expander.word(leaf).text)
        elif leaf.type.endswith("expansion"):
            yield expander.word(leaf).text
        else:
            yield unknown(text(leaf)) if re.search(r"\$[\w{(]|['\"]", text(leaf)) else text(leaf)


def _leaves(node: "Node") -> Iterator["Node"]:
    """Flat, as the tree gives `-a` and `-o` the wrong precedence."""
    for child in node.children:
        if child.type.endswith("_expression") and child.type != "brace_expression":
            yield from _leaves(child)
        elif child.type not in ("[", "]", "[[", "]]", "comment"):
            yield child


def holds(words: list[str], expander: Expander, place: str, may_ask: bool) -> bool | None:
    """None if it cannot be known, unless `may_ask` lets the run choose."""
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for at, word in enumerate(words):
            if word == "(":
                depth += 1
            elif word == ")":
                depth -= 1
            if word in joints and not depth and 0 < at < len(words) - 1:
                left = holds(words[:at], expander, place, may_ask)
                if left is decisive:
                    return left
                right = holds(words[at + 1 :], expander, place, may_ask)
                return None if left is None and right is not decisive else right
    if words[:1] == ["!"] and words[1:]:
        inner = holds(words[1:], expander, place, may_ask)
        return None if inner is None else not inner
    if words[:1] == ["("] and words[-1] == ")":
        return holds(words[1:-1], expander, place, may_ask)
    return _comparison(words, expander, place, may_ask)


def matches(value: str, pattern: str, expander: Expander, place: str, may_ask: bool) -> bool | None:
    if pattern == "*" or value == pattern:
        return True
    if is_known(value + pattern):
        return fnmatch.fnmatchcase(value, pattern)
    if not pattern and MARK.sub("", value):
        return False
    if not may_ask:
        return None
    if is_known(value):
        value, pattern = pattern, value
    if re.search(r"[*?[]", pattern):
        return expander.run.holds(f"{value} matches {pattern}", place)
    return expander.run.equals(value, pattern, place)


def _comparison(words: list[str], expander: Expander, place: str, may_ask: bool) -> bool | None:
    match words:
        case []:
            return False
        case [value] | ["-n", value]:
            return holds(["!", value, "=", ""], expander, place, may_ask)
        case ["-z", value]:
            return matches(value, "", expander, place, may_ask)
        case ["-v", name] if (items := expander.scope.items(name)) is not None:
            return bool(items)
        case ["-v", name]:
            return holds([unknown(f"${name}")], expander, place, may_ask)
        case ["-f" | "-e" | "-r" | "-s" | "-d" | "-x", name] if expander.scope.mounts.on_host(name):
            return True
        case [left, "=" | "==" | "!=" as sign, right]:
            is_same = matches(left, right, expander, place, may_ask)
            return None if is_same is None else is_same == (sign != "!=")
        case [value, "=~", pattern] if is_known(value) and (compiled := regex(pattern)):
            found = compiled.search(value)
            groups = enumerate((found[0], *found.groups("")) if found else ())
            expander.scope.values["BASH_REMATCH"] = {str(n): Word(s, place) for n, s in groups}
            return bool(found)
        case [left, sign, right] if sign in _NUMERIC:
            numbers = [expander.number(side, place) for side in (left, right)]
            if is_known("".join(numbers)):
                return _NUMERIC[sign](*map(int, numbers))
            if sign in ("-eq", "-ne"):
                return holds(
                    [left, "=" if sign == "-eq" else "!=", right], expander, place, may_ask
                )
    return expander.run.holds(" ".join(words), place) if may_ask else None
