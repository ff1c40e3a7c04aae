"""What a YAML launch file says around a server's command: its section, and its neighbours."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.documents import Node, read_documents, read_text
from sgl_dsv4_pools.launchfiles.recipes import is_recipe

START_KEYS = ("args", "command", "entrypoint")  # a container's last words come first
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

    def below(self, *keys: str) -> "Position":
        """Its node is null where the file lacks it."""
        nodes = (child(self.node, *keys[: depth + 1]) for depth in range(len(keys)))
        return Position((*self.keys, *keys), (*self.nodes, *nodes))

    @property
    def parent(self) -> "Position":
        return Position(self.keys[:-1], self.nodes[:-1])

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


def variant_key(command: Command) -> str:
    """The key of its recipe's variant, which zipped variants share."""
    zipped = _ZIP_VARIANT.fullmatch(command.variant)
    return zipped[1] if zipped else command.variant


def own_of(command: Command, positions: Iterable[Position]) -> Position | None:
    """Through aliases, one line has a position in each service, role or variant that uses it."""
    role, variant = command.role.replace("null", "agg"), variant_key(command)

    def nearness(position: Position) -> tuple[bool, bool, bool, bool, int]:
        keys = position.keys
        return (
            _is_in_its_service(position, command),
            keys[:1] in ((variant,), ("base",)),
            any(key.startswith(role) for key in keys),
            keys[:1] == (variant,),
            len(keys),
        )

    return max(positions, key=nearness, default=None)


class _Index:
    def __init__(self, file: str) -> None:
        self.by_line: dict[int, list[Position]] = {}
        self.by_text: dict[tuple[int, type], Position] = {}
        self.containers: list[Position] = []
        for position in (p for root in _documents(file) for p in _walk((), (root,))):
            node = position.node
            self.by_line.setdefault(line_of(node.place)[1], []).append(position)
            self.by_text.setdefault((node.offset, type(node.value)), position)
            if any(child(node, key).value for key in (*START_KEYS, "image", "extends")):
                self.containers.append(position)


class Outline:
    """A script has no positions, and neither has a pipe, which cannot be read a second time."""

    def __init__(self) -> None:
        self._index = cache(_Index)

    def at(self, place: str) -> list[Position]:
        """All that start on that line, or else on the nearest line above it. Outer ones first."""
        file, line = line_of(place)
        by_line = self._index(file).by_line
        return next((by_line[at] for at in range(line, 0, -1) if at in by_line), [])

    def of(self, command: Command) -> Position | None:
        return own_of(command, self.at(command.place))

    def container(self, command: Command) -> Position | None:
        """The one that starts it, though the command may be in a script that it mounts."""
        own = (p for p in self._index(command.file).containers if _is_in_its_service(p, command))
        position, image = self.of(command), command.software.image

        def nearness(container: Position) -> tuple[bool, bool]:
            holds = position is not None and any(n is container.node for n in position.nodes)
            return holds, image is not None and child(container.node, "image").place == image.place

        return max(own, key=nearness, default=None)

    def written(self, position: Position) -> Position:
        """Where its text is, which for an alias is at the anchor."""
        node = position.node
        if node.value is None:
            return position
        return self._index(line_of(node.place)[0]).by_text[node.offset, type(node.value)]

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
        own = child(recipe, variant_key(command), *keys)
        if zipped and isinstance(own.value, list):
            return own.value[int(zipped[2]) % len(own.value)]
        base = child(recipe, "base") if child(recipe, "base").value else recipe
        return child(base, *keys) if own.value is None else own


def _is_in_its_service(position: Position, command: Command) -> bool:
    """Compose's, or a Kubernetes workload's component."""
    keys, nodes = position
    if child(nodes[0], "kind").value is None:
        return keys[:2] == ("services", command.name)
    if all(node.place != command.group for node in nodes):
        return False
    component = command.name.partition(" ")[2]
    return component in ("", *keys, *(child(node, "name").value for node in nodes))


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
