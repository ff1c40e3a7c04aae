"""A shell's variables, and the choices made where a script asks what we cannot know."""

import shlex
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.unknown import MARK

if TYPE_CHECKING:
    from tree_sitter import Node

Items = dict[str, Word]  # an array by index or key; a plain variable is its item "0"


@dataclass
class Run:
    """One way through a script."""

    assumed: frozenset[str] = frozenset()  # the unknown conditions that hold; no other does
    taken_as_set: frozenset[str] = frozenset()  # unknown variables that the script insists on
    asked: dict[str, str] = field(default_factory=dict)  # each with its place, in order
    bound: dict[str, str] = field(default_factory=dict)  # marks whose value follows from those
    remarks: list[Finding] = field(default_factory=list)
    steps: int = 0
    # Variables that are empty only because one is unknown, as after `A=${B:-}`, with that one.
    blanks: dict[str, str] = field(default_factory=dict)
    blanks_read: list[str] = field(default_factory=list)  # the unknown ones, at each use
    required: dict[str, str] = field(default_factory=dict)  # those that it exits for, with where
    stop: Finding | None = None  # where it gives up for another cause

    def holds(self, condition: str, place: str) -> bool:
        self.asked.setdefault(condition, place)
        return condition in self.assumed

    def equals(self, text: str, value: str, place: str) -> bool:
        is_so = self.holds(f"{text} is {value or 'empty'}", place)
        if is_so and MARK.fullmatch(text) and text not in value:
            self.bound[text] = value
        return is_so

    def choose(self, mark: str, values: tuple[str, str], place: str) -> None:
        """One of the two, and not one that the script has already ruled out."""
        first, second = values
        is_first = f"{mark} is {second}" in self.asked or self.equals(mark, first, place)
        self.bound[mark] = first if is_first else second

    def resolved(self, word: Word) -> Word:
        if not self.bound:
            return word
        return Word(MARK.sub(lambda mark: self.bound.get(mark[0], mark[0]), word.text), word.place)


@dataclass
class Stream:
    """A command's input. Those that share it see what `read` has left."""

    rest: Word

    def take(self, end: str) -> tuple[Word, bool]:
        """The text up to `end`, and whether that was found."""
        taken, found, left = self.rest.text.partition(end)
        place = self.rest.place
        self.rest = Word(left, self.rest.place_of_line((taken + found).count("\n")))
        return Word(taken, place), bool(found)


@dataclass
class Scope:
    mounts: Mounts
    values: dict[str, Items] = field(default_factory=dict)  # no items: known to be unset
    exported: set[str] = field(default_factory=set)
    keyed: set[str] = field(default_factory=set)  # associative arrays
    arguments: list[Word] | None = None  # None if not known
    functions: dict[str, tuple["Node", Word]] = field(default_factory=dict)
    exports_all: bool = False
    references: dict[str, str] = field(default_factory=dict)  # namerefs; replaced when changed

    @classmethod
    def of(cls, mounts: Mounts, environment: dict[str, Word]) -> "Scope":
        values = {name: {"0": word} for name, word in environment.items()}
        return cls(mounts, values, set(values))

    @classmethod
    def of_host(cls, mounts: Mounts) -> "Scope":
        scope = cls.of(mounts, mounts.reading.supplied_words())
        if (arguments := mounts.reading.supplied.get("@")) is not None:
            scope.arguments = split_words(Word(arguments, "--env"))
        return scope

    def copy(self) -> "Scope":
        """For a subshell. An array is replaced when it changes, so both can hold it."""
        names = {"exported": set(self.exported), "keyed": set(self.keyed)}
        return replace(self, values=dict(self.values), functions=dict(self.functions), **names)  # type: ignore[arg-type]

    def target(self, name: str) -> str:
        return self.references.get(name, name)

    def items(self, name: str) -> Items | None:
        if (name := self.target(name)) in self.values:
            return self.values[name]
        supplied = self.mounts.reading.supplied.get(name)
        return None if supplied is None else {"0": Word(supplied, "--env")}

    def set(self, name: str, word: Word, key: str = "0") -> None:
        name = self.target(name)
        items = self.values.get(name, {}) | {key: word}
        if name not in self.keyed and all(map(str.isdecimal, items)):
            items = dict(sorted(items.items(), key=lambda item: (len(item[0]), item[0])))
        self.values[name] = items
        if self.exports_all:
            self.exported.add(name)

    def environment(self) -> dict[str, Word]:
        named = ((name, self.items(name) or {}) for name in self.exported)
        return {name: items["0"] for name, items in named if "0" in items}


def split_words(line: Word) -> list[Word]:
    """At blanks outside quotes, as programs do that start a command without a shell."""
    try:
        return [Word(text, line.place) for text in shlex.split(line.text.replace("\\\n", " "))]
    except ValueError as error:
        raise ConfigError(f"{line.place}: {str(error).lower()}. Check its quotes.") from None
