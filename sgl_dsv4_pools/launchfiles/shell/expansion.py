"""From a word of a script to the words that a program would get."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.shell.arithmetic import calculate
from sgl_dsv4_pools.launchfiles.shell.state import Run, Scope
from sgl_dsv4_pools.launchfiles.shell.syntax import parts, text, tree
from sgl_dsv4_pools.launchfiles.unknown import MARK, is_known, shown, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_ITEMS = 256  # of a range
LIMIT_KIB = 256  # of what one word expands to
_PARAMETER = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>\w+|[@*#?!$-])(?:\[(?P<key>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|\^\^|,,|:)?(?P<operand>.*)",
    re.S,
)
_SUBSTITUTIONS = {"simple_expansion", "expansion", "command_substitution", "arithmetic_expansion"}
_STEP = re.compile(r"\s*(?:(\+\+|--)(\w+)|(\w+)\s*(\+\+|--|[-+*/]?=(?!=))(.*))\s*", re.S)


class _Piece(NamedTuple):
    text: str
    place: str
    is_split: bool = False  # at blanks, as an expansion outside quotes is
    starts_word: bool = False


@dataclass
class Expander:
    scope: Scope
    run: Run
    script: Word
    output_of: Callable[["Node"], str | None]  # of `$(...)`, where that can be known
    fixed_place: str = ""  # while reading a part of a word that was parsed on its own

    def place(self, node: "Node") -> str:
        return self.fixed_place or self.script.place_of_line(node.start_point[0])

    def words(self, nodes: Iterable["Node"]) -> list[Word]:
        return [word for node in nodes for word in _split(self._bounded(node))]

    def word(self, node: "Node") -> Word:
        """Unsplit, as on the right of an assignment."""
        pieces = self._bounded(node)
        joined = "".join(f" {piece.text}" if piece.starts_word else piece.text for piece in pieces)
        return Word(joined, self.place(node))

    def number(self, expression: str, place: str) -> str:
        """The value of an arithmetic expression, or the marks that it depends on."""
        if step := _STEP.fullmatch(expression):
            name, sign, rest = step[2] or step[3], step[1] or step[4], step[5] or "1"
            value = self.number(rest if sign == "=" else f"{name} {sign[0]} ({rest})", place)
            self.scope.set(name, Word(value, place))
            return value
        filled = re.sub(
            rf"{MARK.pattern}|\b[A-Za-z_]\w*",
            lambda name: name[0] if name[1] else self._joined(name[0], place) or "0",
            self._operand(f'"{expression}"', place) if "$" in expression else expression,
        )
        if not is_known(filled):
            return "".join(dict.fromkeys(mark[0] for mark in MARK.finditer(filled)))
        result = calculate(filled)
        return unknown(f"$(({expression}))") if result is None else str(result)

    def key(self, name: str, subscript: str, place: str) -> str:
        is_keyed = self.scope.target(name) in self.scope.keyed
        return self._operand(subscript, place) if is_keyed else self.number(subscript, place)

    def warn(self, construct: str, place: str) -> None:
        message = f"`{shown(construct)[:80]}` is not followed, so what it changes is not checked."
        self.run.remarks.append(Finding("warning", place, f"{message} Name each variable in full."))

    def _bounded(self, node: "Node") -> list[_Piece]:
        pieces = list(self._pieces(node, is_quoted=False))
        if sum(len(piece.text) + 1 for piece in pieces) > LIMIT_KIB << 10:
            raise ConfigError(f"{self.place(node)}: a word grows over the limit of {LIMIT_KIB} KiB")
        return pieces

    def _pieces(self, node: "Node", is_quoted: bool) -> Iterator[_Piece]:
        source, place = text(node), self.place(node)
        if node.type in _SUBSTITUTIONS:
            yield from self._substituted(node, source.strip(), place, is_quoted)
        elif node.type in ("string", "heredoc_body"):
            yield from self._quoted(node, place)
        elif node.type == "raw_string":
            yield _Piece(source[1:-1], place)
        elif node.type == "ansi_c_string":
            escapes = {"n": "\n", "t": "\t"}
            yield _Piece(re.sub(r"\\(.)", lambda m: escapes.get(m[1], m[1]), source[2:-1]), place)
        elif node.type == "brace_expression":
            first, last = map(int, re.findall(r"\d{1,18}", source)[:2])
            numbers = range(first, last + 1)[:MAX_ITEMS]
            yield _Piece(" ".join(map(str, numbers)), place, is_split=True)
        elif node.type in ("concatenation", "command_name", "variable_assignment"):
            for child in node.children:
                yield from self._pieces(child, is_quoted)
        elif node.type == "process_substitution":
            yield _Piece(unknown(source), place)
        else:
            yield _Piece(re.sub(r"(?s)\\\n|\\(.)", r"\1", source), place)

    def _quoted(self, node: "Node", place: str) -> Iterator[_Piece]:
        """By offsets, as the tree leaves out or misplaces the blanks between its parts."""
        source, is_string = node.text or b"", node.type == "string"
        escaped = r'\\\n|\\([$`"\\])' if is_string else r"\\\n|\\([$`\\])"
        at = source.index(b'"') + 1 if is_string else 0

        def literal(stop: int) -> Iterator[_Piece]:
            if plain := source[at:stop].decode(errors="replace"):
                yield _Piece(re.sub(escaped, r"\1", plain), place)

        inner = [child for child in node.children if child.type in _SUBSTITUTIONS]
        for child in inner:
            yield from literal(child.end_byte - node.start_byte - len((child.text or b"").lstrip()))
            yield from self._pieces(child, is_quoted=True)
            at = child.end_byte - node.start_byte
        yield from literal(len(source) - 1 if is_string else len(source))
        if not inner:
            yield _Piece("", place)

    def _substituted(
        self, node: "Node", source: str, place: str, is_quoted: bool
    ) -> Iterator[_Piece]:
        if node.type == "arithmetic_expansion" or source.startswith("$(("):
            inner = source[3:-2] if source.startswith("$((") else source[2:-1]
            yield _Piece(self.number(inner, place), place)
        elif node.type == "command_substitution":
            output = self.output_of(node)
            value = unknown(source) if output is None else output.rstrip("\n")
            yield _Piece(value, place, not is_quoted)
        elif form := _PARAMETER.fullmatch(source[2:-1] if source[1:2] == "{" else source[1:]):
            yield from self._parameter(form, source, place, is_quoted)
        else:
            yield _Piece(unknown(source), place)

    def _parameter(
        self, form: re.Match[str], source: str, place: str, is_quoted: bool
    ) -> Iterator[_Piece]:
        prefix, name, key, operator, operand = form.groups("")
        words: list[Word] | None
        if prefix == "!" and not operator and operand in ("@", "*"):
            names = sorted(n for n, items in self.scope.values.items() if items)
            words, key, operand = [Word(n, place) for n in names if n.startswith(name)], operand, ""
        else:
            name = self._joined(name, place) if prefix == "!" and not key else name
            words = self._lookup(name, key, place, lists_keys=prefix == "!")
        if words is None and name in self.run.taken_as_set:
            words = [self.run.resolved(Word(unknown(f"${name}"), place))]
        is_list = "@" in (name, key)
        joined = " ".join(word.text for word in words or ())
        is_set = bool(joined if operator.startswith(":") else words)
        if words is None and operator.endswith(("-", "=")) and operand in ("", '""', "''"):
            self.run.blanks[name] = name
        if not joined and name in self.run.blanks:
            self.run.blanks_read.append(self.run.blanks[name])
        if operator.endswith("+") and (words is None or MARK.fullmatch(joined)):
            is_set = not self.run.equals(joined or unknown(f"${name}"), "", place)
        if operator.endswith(("-", "=", "+")) and is_set == operator.endswith("+"):
            words, is_list = self.operand_words(operand, place), "[@]" in operand
            if operator.endswith("="):
                self.scope.set(name, Word(" ".join(word.text for word in words), place))
            if not is_quoted:
                yield from (_Piece(*word, starts_word=at > 0) for at, word in enumerate(words))
                return
        elif operator.endswith("+"):
            words = []
        elif words is None:
            words = [self.run.resolved(Word(unknown(f"${name}"), place))]
        elif prefix == "#":
            length = len(words) if key in ("@", "*") else len(joined)
            words = [Word(str(length) if is_known(joined) else unknown(source), place)]
        elif operator == ":":
            words = self._sliced(words, is_list, name, operand, place)
        elif not operator.endswith(("-", "=", "?")) and (operator or operand):
            words = [self._edited(word, operator, operand, source) for word in words]
        if not (is_list and words):
            if not is_list:
                first = words[0].place if words else place
                yield _Piece(" ".join(word.text for word in words), first, not is_quoted)
            return
        for at, word in enumerate(words):
            yield _Piece(*word, is_split=not is_quoted, starts_word=at > 0)

    def _lookup(
        self, name: str, key: str, place: str, lists_keys: bool = False
    ) -> list[Word] | None:
        arguments = self.scope.arguments
        if name in ("0", "BASH_SOURCE"):
            return [Word(self.script.place.rpartition(":")[0] or "sh", place)]
        if name in ("@", "*", "#") or name.isdecimal():
            if arguments is None:
                return None
            if name == "#":
                return [Word(str(len(arguments)), place)]
            found = arguments[int(name) - 1 : int(name)] if name.isdecimal() else arguments
        elif (items := self.scope.items(name)) is None:
            return [Word(self.scope.mounts.folder, place)] if name == "PWD" else None
        elif key in ("@", "*"):
            found = [Word(k, place) for k in items] if lists_keys else list(items.values())
        else:
            key = self.key(name, key, place) if key else "0"
            if not is_known(key):
                return [Word(key, place)]
            if key in items:
                found = [items[key]]
            else:
                found = list(items.values())[-1:] if key == "-1" else []
        return list(map(self.run.resolved, found))

    def _joined(self, name: str, place: str) -> str:
        words = self._lookup(name, "", place)
        if words is None:
            words = [self.run.resolved(Word(unknown(f"${name}"), place))]
        return " ".join(word.text for word in words)

    def _sliced(
        self, words: list[Word], is_list: bool, name: str, operand: str, place: str
    ) -> list[Word]:
        bounds = [self.number(part, place) for part in operand.split(":")[:2]]
        whole = " ".join(word.text for word in words)
        if not is_known("".join(bounds) + ("" if is_list else whole)):
            return [
                Word("".join(mark[0] for mark in MARK.finditer("".join(bounds) + whole)), place)
            ]
        start = max(int(bounds[0]) - 1, 0) if name == "@" else int(bounds[0])
        count = int(bounds[1]) if bounds[1:] else None
        return words[start:][:count] if is_list else [Word(whole[start:][:count], place)]

    def _edited(self, word: Word, operator: str, operand: str, source: str) -> Word:
        value, place = word
        if not is_known(value):
            return Word(unknown(source), place)
        if operator in ("^^", ",,"):
            return Word(value.upper() if operator == "^^" else value.lower(), place)
        pattern, *new = re.split(r"(?<!\\)/", operand, maxsplit=1) if "/" in operator else [operand]
        pattern = self._operand(pattern, place)
        if operator[:1] == "/" and not re.search(r"[*?[]|^[#%]|^$", pattern):
            count = -1 if operator == "//" else 1
            return Word(value.replace(pattern, self._operand("".join(new), place), count), place)
        if operator[:1] not in ("#", "%") or not is_known(pattern) or len(value) > 4096:
            return Word(unknown(source), place)
        lengths = range(len(value) + 1)
        for length in reversed(lengths) if len(operator) == 2 else lengths:
            at = length if operator[0] == "#" else len(value) - length
            cut, kept = (value[:at], value[at:])[:: 1 if operator[0] == "#" else -1]
            if fnmatch.fnmatchcase(cut, pattern):
                return Word(kept, place)
        return word

    def _operand(self, source: str, place: str) -> str:
        return " ".join(word.text for word in self.operand_words(source, place)) or (
            source if source.isspace() else ""
        )

    def operand_words(self, source: str, place: str) -> list[Word]:
        root = tree(f": {source}")
        if root.has_error or [child.type for child in root.children] != ["command"]:
            return [Word(unknown(source) if "$" in source else source, place)]
        inner = Expander(self.scope, self.run, self.script, self.output_of, place)
        return inner.words(parts(root.children[0])[1:])


def _split(pieces: list[_Piece]) -> list[Word]:
    words: list[Word] = []
    is_open = False
    for piece in pieces:
        is_open &= not piece.starts_word
        for at, part in enumerate(re.split(r"\s+", piece.text) if piece.is_split else [piece.text]):
            is_open &= not at
            if is_open:
                words[-1] = Word(words[-1].text + part, words[-1].place)
            elif part or not piece.is_split:
                words.append(Word(part, piece.place))
                is_open = True
    return words
