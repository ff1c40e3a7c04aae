"""What a YAML launch file says around a server's command: its section, and its neighbours."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.documents import Node, read_documents, read_text
from sgl_dsv4_pools.launchfiles.recipes import is_recipe

_ABSENT = Node(None, "")
_ZIP_VARIANT = re.compile(r"(.*)\[(\d+)\]")


class Position(NamedTuple):
    keys: tuple[str, ...]  # a list's item is "[0]"
    nodes: tuple[Node, ...]  # from the document down, so one more than the keys

    @property
    def path(self) -> str:
        return ".".join(self.keys).replace(".[", "[")

    @property
    def node(self) -> Node:
        return self.nodes[-1]

    def ancestors(self) -> Iterator["Position"]:
        """From itself up to the document."""
        for depth in reversed(range(len(self.nodes))):
            yield Position(self.keys[:depth], self.nodes[: depth + 1])


def child(node: Node, *keys: str) -> Node:
    """Null where a key is missing, or where there is no mapping."""
    for key in keys:
        node = node.value.get(key, _ABSENT) if isinstance(node.value, dict) else _ABSENT
    return node


def line_of(place: str) -> tuple[str, int]:
    file, _, line = place.rpartition(":")
    return (file, int(line)) if line.isdecimal() else (place, 0)


class Outline:
    """A script has no positions, and neither has a pipe, which cannot be read a second time."""

    def __init__(self) -> None:
        self._by_line: dict[str, dict[int, list[Position]]] = {}  # for each file

    def at(self, place: str) -> list[Position]:
        """All that start on that line, or else on the nearest line above it. Outer ones first."""
        file, line = line_of(place)
        if file not in self._by_line:
            by_line = self._by_line[file] = {}
            for position in (p for root in _documents(file) for p in _walk((), (root,))):
                by_line.setdefault(line_of(position.node.place)[1], []).append(position)
        by_line = self._by_line[file]
        return next((by_line[at] for at in range(line, 0, -1) if at in by_line), [])

    def of(self, command: Command) -> Position | None:
        return max(self.at(command.place), key=lambda p: len(p.keys), default=None)

    def recipe(self, command: Command) -> Node | None:
        position = self.of(command)
        is_mapping = position is not None and isinstance(position.nodes[0].value, dict)
        return (
            position.nodes[0] if position and is_mapping and is_recipe(position.nodes[0]) else None
        )

    def recipe_value(self, command: Command, *keys: str) -> Node:
        """In the command's variant. Null in any other kind of file."""
        if (recipe := self.recipe(command)) is None:
            return _ABSENT
        zipped = _ZIP_VARIANT.fullmatch(command.variant)
        own = child(recipe, zipped[1] if zipped else command.variant, *keys)
        if zipped and isinstance(own.value, list):
            return own.value[int(zipped[2]) % len(own.value)]
        base = child(recipe, "base") if child(recipe, "base").value else recipe
        return child(base, *keys) if own.value is None else own


def _documents(file: str) -> list[Node]:
    path = Path(file)
    if not path.is_file():
        return []
    try:
        documents = read_documents(read_text(path))
    except ConfigError:  # a script; a YAML file with a fault was refused when it was first read
        return []
    is_yaml = path.suffix.lower() not in (".sh", ".bash", ".slurm", ".sbatch")
    return [document for document in documents if is_yaml and isinstance(document.value, dict)]


def _walk(keys: tuple[str, ...], nodes: tuple[Node, ...]) -> Iterator[Position]:
    yield Position(keys, nodes)
    value = nodes[-1].value
    if isinstance(value, dict):
        for key, node in value.items():
            yield from _walk((*keys, key), (*nodes, node))
    elif isinstance(value, list):
        for at, node in enumerate(value):
            yield from _walk((*keys, f"[{at}]"), (*nodes, node))
