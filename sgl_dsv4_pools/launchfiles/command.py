"""What every reader gives: the commands that start servers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.config.sglang_settings import SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import Typed, setting_for

SGLANG, DYNAMO = "sglang", "dynamo"
CHAT_PROCESSOR = ("--dyn-chat-processor", "DYN_CHAT_PROCESSOR")  # of Dynamo's frontend
_BOOLEAN = re.compile(r"true|false|yes|no|on|off|y|n|0|1", re.I)


class Word(NamedTuple):
    """Or a longer text, of which `place` is the first line."""

    text: str
    place: str

    def place_of_line(self, row: int) -> str:
        name, _, line = self.place.rpartition(":")
        return f"{name}:{int(line) + row}" if name and line.isdecimal() else self.place


class Software(NamedTuple):
    """What the input says is installed where a command runs."""

    image: Word | None = None
    sglang: Word | None = None  # a version that is installed on top of the image
    dynamo: Word | None = None


UNKNOWN_SOFTWARE = Software()


@dataclass(frozen=True)
class Reading:
    """What the readers of one run share."""

    release: str | None = None  # by --sglang
    supplied: Mapping[str, str] = field(default_factory=dict)  # by --env
    used: set[Path] = field(default_factory=set)  # files that are part of some command
    remarks: list[Finding] = field(default_factory=list)  # on no command in particular
    unread: list[str] = field(default_factory=list)  # why a part of a file could not be read
    frontends: list["Command"] = field(default_factory=list)  # Dynamo's, which are no servers

    def supplied_words(self) -> dict[str, Word]:
        return {name: Word(text, "--env") for name, text in self.supplied.items() if name != "@"}

    def supplied_variables(self) -> list[Typed]:
        return typed_variables(self.supplied_words())


@dataclass(frozen=True)
class Command:
    typed: tuple[Typed, ...]  # variables, then flags in the order that the parser gets them
    place: str
    launcher: str = SGLANG
    software: Software = UNKNOWN_SOFTWARE
    stated_role: str | None = None  # by the input around it, as against by its flags
    remarks: tuple[Finding, ...] = ()
    is_whole: bool = True  # False where another program adds the model's path
    has_unseen_file: bool = False
    conditions: frozenset[str] = frozenset()  # taken to hold in the script that starts it
    # What its peer is found by.
    group: str = ""
    name: str = ""
    namespace: str = ""
    profiles: frozenset[str] = frozenset()  # Compose's; with none it always starts
    file: str = ""
    # What a recipe says beside the flags.
    variant: str = ""
    model: Word | None = None
    gpu: str = ""

    def last(self, key: str) -> str | None:
        named = (item.text for item in reversed(self.typed) if setting_for(item.name) == key)
        return next(named, None)

    @property
    def role(self) -> str:
        return self.stated_role or (self.last("--disaggregation-mode") or "null").strip().lower()


def supplied_by(options: Iterable[str]) -> dict[str, str]:
    supplied = {}
    for option in options:
        name, equals, text = option.partition("=")
        if not (equals and re.fullmatch(r"[A-Za-z_]\w*|@", name)):
            raise ConfigError(f"--env takes NAME=value, got {option[:60]!r}")
        supplied[name] = text
    return supplied


def typed_flags(words: Iterable[Word]) -> list[Typed]:
    """Each flag with the words up to the next. Words before the first have no name."""
    groups: list[list[Word]] = []
    for word in words:
        if word.text[:1] in ("\u2013", "\u2014"):
            raise ConfigError(
                f"{word.place}: {word.text[:60]} starts with a typographic dash. Type -- there."
            )
        is_flag = word.text.startswith("--") and " " not in word.text.partition("=")[0]
        if is_flag or not groups:
            groups.append([])
        groups[-1].append(word)
    return [_typed(tuple(word.text for word in group), group[0].place) for group in groups]


def typed_variables(variables: Mapping[str, Word]) -> list[Typed]:
    return [Typed(name, *word) for name, word in sorted(variables.items())]


def _typed(words: tuple[str, ...], place: str) -> Typed:
    name, equals, text = words[0].partition("=")
    key, values = setting_for(name), words[1:]
    if not name.startswith("--"):
        return Typed("", None, place, words)
    if equals or not values:
        return Typed(name, text if equals else None, place, words)
    if key and SETTINGS[key].kind == SWITCH:
        return Typed(name, values[0] if _BOOLEAN.fullmatch(values[0]) else None, place, words)
    is_list = key == "--dsv4-pools-disable"
    return Typed(name, ",".join(values) if is_list else values[0], place, words)
