"""`test`, `[ ]` and `[[ ]]`."""

import fnmatch
import operator
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sgl_dsv4_pools.planning.inputs.shell.expansion import Expander
from sgl_dsv4_pools.planning.inputs.shell.syntax import text
from sgl_dsv4_pools.planning.inputs.unknown import MARK, is_known, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def test_words(node: "Node", expander: Expander) -> Iterator[str]:
    """Flat, as the tree gives `-a` and `-o` the wrong precedence."""
    for child in node.children:
        if child.type.endswith("_expression") and child.type != "brace_expression":
            yield from test_words(child, expander)
        elif child.type in ("regex", "extglob_pattern"):
            yield text(child)
        elif child.type not in ("[", "]", "[[", "]]", "comment"):
            yield expander.word(child).text


def holds(words: list[str], expander: Expander, place: str, may_ask: bool) -> bool | None:
    """None if it cannot be known, unless `may_ask` lets the run choose."""
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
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
        case [left, sign, right] if sign in _NUMERIC:
            numbers = [expander.number(side, place) for side in (left, right)]
            if is_known("".join(numbers)):
                return _NUMERIC[sign](*map(int, numbers))
            if sign in ("-eq", "-ne"):
                return holds(
                    [left, "=" if sign == "-eq" else "!=", right], expander, place, may_ask
                )
    return expander.run.holds(" ".join(words), place) if may_ask else None
