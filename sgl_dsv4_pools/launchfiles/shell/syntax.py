"""Bash's syntax tree, from tree-sitter."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.unknown import unknown

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_PLACEHOLDER = re.compile(r"(?<![<\d])<[A-Za-z](?:[\w./: -]{0,60}\w)?>")
_QUOTED_COMMENT = re.compile(r"`#[^`\n]*`")  # between continued lines; the grammar reads on past it
# The grammar stumbles on some valid forms of these, which we read from their text.
_SELF_CONTAINED = {"expansion", "arithmetic_expansion", "heredoc_body", "test_command"}


def parse(script: Word) -> "Node":
    source = _PLACEHOLDER.sub(lambda match: unknown(match[0]), script.text)
    root = tree(_QUOTED_COMMENT.sub("", source))
    if fault := next(_faults(root), None):
        line = text(fault).strip().partition("\n")[0][:60]
        where = f" at {line!r}" if line else ""
        raise ConfigError(
            f"{script.place_of_line(fault.start_point[0])}: not valid shell"
            f"{where}. Check its quotes and brackets."
        )
    return root


@lru_cache(maxsize=1024)
def tree(script: str) -> "Node":
    return _parser().parse(script.encode(errors="replace") + b"\n").root_node


def text(node: "Node | None") -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def parts(node: "Node") -> list["Node"]:
    return [child for child in node.named_children if child.type != "comment"]


def descendants(node: "Node") -> Iterator["Node"]:
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        waiting += node.named_children


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def _faults(node: "Node") -> Iterator["Node"]:
    if node.is_error or node.is_missing:
        yield node
    elif node.has_error and node.type not in _SELF_CONTAINED:
        for child in node.children:
            yield from _faults(child)
