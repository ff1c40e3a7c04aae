"""An edit as a line of the file that it is for: a YAML key, a list's item or a shell's words."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.config_files import is_config
from sgl_dsv4_pools.launchfiles.launch import Typed
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.decision.changes import Edit
from sgl_dsv4_pools.planning.decision.outline import (
    START_KEYS,
    Outline,
    Position,
    child,
    line_of,
    own_of,
    variant_key,
)

_PLAIN = re.compile(r"[\w./=,-]+")


class Change(NamedTuple):
    section: str  # where in the file
    action: str  # "add" or "remove"
    line: str
    place: str  # of the line that goes or is replaced; "" for a new one
    reason: str


class Target(NamedTuple):
    """The text that a change alters, which several servers may read."""

    where: str  # a section, or the place of a shell's words
    name: str = ""  # of the key or flag that goes; "" for an addition


Placed = tuple[Change, Target]


class _Spot(NamedTuple):
    section: str
    write: Callable[[Typed], str]


class Forms:
    """For one command of a file."""

    def __init__(self, command: Command, outline: Outline) -> None:
        self._command, self._outline = command, outline

    def changes(self, edits: Sequence[Edit]) -> list[Placed]:
        """A line that replaces another follows it, in the same section and form."""
        removed = [edit.item for edit in edits if not edit.is_added]
        added_keys = {edit.item.name.lstrip("-") for edit in edits if edit.is_added}
        placed: list[Placed] = []
        for is_added, item, reason in edits:
            olds = (o for o in removed if o.place == item.place and _is_flag(o) == _is_flag(item))
            old = next(olds, None) if is_added else item
            key = self._key_of(old) if old else None
            spot = _key_spot(self._holder(key)) if key else self._usual_spot(_is_flag(item))
            action, place = "add" if is_added else "remove", old.place if old else ""
            change = Change(spot.section, action, shown(spot.write(item)), place, reason)
            if is_added:
                placed.append((change, Target(spot.section)))
            elif key:
                placed += self._removal(key, change, is_replaced=key.keys[-1] in added_keys)
            else:
                placed.append((change, Target(item.place, item.name)))
        order = {item.place: at for at, item in enumerate(removed)}
        return sorted(placed, key=lambda each: order.get(each[0].place, -1))

    def replacement(self, key: Position, value: str, reason: str) -> Iterator[Placed]:
        """`key` gets `value`, whether the file has it or not."""
        section, name, old = self._holder(key), key.keys[-1], key.node
        if old.value is not None:
            text = _quoted(old.text) if old.tag == "str" else old.text
            change = Change(section, "remove", f"{name}: {text}", old.place, reason)
            yield from self._removal(key, change, is_replaced=True)
        yield Change(section, "add", f"{name}: {value}", old.place, reason), Target(section)

    def targets_read(self) -> Iterator[Target]:
        for is_flag in (True, False):
            yield Target(self._usual_spot(is_flag).section)
        keys = [self.image_key()]
        for item in self._command.typed:
            yield Target(item.place, item.name)
            keys.append(self._key_of(item))
        for key in filter(None, keys):
            section = self._holder(key)
            yield from (Target(section), Target(section, key.keys[-1]))

    def image_key(self) -> Position | None:
        """None unless the file has the image as a key's whole value."""
        if (image := self._command.software.image) is None:
            return None
        keys = (p for p in self._outline.at(image.place) if p.keys and p.node.value == image.text)
        return own_of(self._command, (p for p in keys if isinstance(p.parent.node.value, dict)))

    def in_recipe(self, *keys: str) -> Position | None:
        """Under its variant, so that the others stay as they are. None in any other file."""
        if (recipe := self._outline.recipe(self._command)) is None:
            return None
        root = Position((), (recipe,))
        if child(recipe, "base").value:
            root = root.below(variant_key(self._command) or "base")
        return root.below(*keys)

    def _key_of(self, item: Typed) -> Position | None:
        name, on_line = item.name.lstrip("-"), self._outline.at(item.place)
        named = (p for p in on_line if p.keys and p.keys[-1].lstrip("-") == name)
        return own_of(self._command, named)

    def _is_inherited(self, key: Position) -> bool:
        return bool(self._command.variant) and key.keys[0] == "base"

    def _holder(self, key: Position) -> str:
        """The section in which to change a key."""
        if self._is_inherited(key):
            return self._section(self.in_recipe(*key.keys[1:-1]) or key.parent)
        written = self._outline.written(key)
        is_merged = written.node.place == key.node.place  # as against an alias for the value alone
        return self._section((written if is_merged else key).parent)

    def _removal(self, key: Position, change: Change, is_replaced: bool) -> Iterator[Placed]:
        """Other variants need the lines of `base`, so a variant turns one off with a null."""
        if not self._is_inherited(key):
            yield change, Target(change.section, key.keys[-1])
        in_base = child(key.nodes[0], "base", *key.keys[1:])
        if self._command.variant and in_base.value is not None and not is_replaced:
            reason = f"turns off base's line {line_of(in_base.place)[1]} for this variant"
            null = change._replace(action="add", line=f"{key.keys[-1]}: null", reason=reason)
            yield null, Target(change.section)

    def _usual_spot(self, is_flag: bool) -> _Spot:
        command, outline = self._command, self._outline
        if in_recipe := self.in_recipe(*self._recipe_keys(is_flag)):
            return _key_spot(self._section(in_recipe))
        position = outline.of(command)
        for each in position.ancestors() if position else ():
            if any(child(each.node, key).value for key in START_KEYS):
                if is_flag:
                    return self._among_words(each)
                return self._in_environment(outline.container(command) or each)
        if not is_flag:
            return _Spot(f"the environment of the server at {command.place}", _as_assignment)
        for each in outline.at(command.place):
            if is_config(each.node):
                return _Spot(self._section(each), _as_key)
        return self._in_command

    def _recipe_keys(self, is_flag: bool) -> tuple[str, ...]:
        role = self._command.role.replace("null", "agg")
        if self._outline.recipe_value(self._command, "roles", role).value is not None:
            return "roles", role, "args" if is_flag else "env"
        role = self._command.role.replace("null", "aggregated")
        return ("backend", "sglang_config", role) if is_flag else ("backend", f"{role}_environment")

    def _among_words(self, container: Position) -> _Spot:
        """An item after a shell's command would go to the shell, so a flag joins the others."""
        flags = {item.name for item in self._command.typed if _is_flag(item)}
        for position in map(container.below, START_KEYS):
            value = position.node.value
            is_list = isinstance(value, list)
            words = [str(node.value) for node in value] if is_list else str(value).split()
            if any(word.partition("=")[0] in flags for word in words):
                return _Spot(self._section(position), _as_list_item if is_list else _as_words)
        return self._in_command

    @property
    def _in_command(self) -> _Spot:
        return _Spot(f"the command at {self._command.place}", _as_words)

    def _in_environment(self, container: Position) -> _Spot:
        if child(container.nodes[0], "kind").value:
            return _Spot(self._section(container.below("env")), _as_named_value)
        position = container.below("environment")
        is_list = isinstance(position.node.value, list)
        return _Spot(self._section(position), _as_list_item if is_list else _as_key)

    def _section(self, position: Position) -> str:
        document, path = position.nodes[0], self._outline.written(position).path
        kind, metadata = child(document, "kind").value, child(document, "metadata")
        name, namespace = (child(metadata, key).value for key in ("name", "namespace"))
        if kind and name:
            return f"{path} of the {kind} {name}" + (f" in {namespace}" if namespace else "")
        return path or line_of(document.place)[0]


def _key_spot(section: str) -> _Spot:
    return _Spot(section, _as_zipped_key if section.startswith("zip_override_") else _as_key)


def _is_flag(item: Typed) -> bool:
    return item.name.startswith("--")


def _as_key(item: Typed) -> str:
    if not _is_flag(item):
        return f"{item.name}: {_quoted(item.text or '')}"
    values = item.words[1:]
    if len(values) > 1:
        return f"{item.name[2:]}: [{', '.join(map(_scalar, values))}]"
    return f"{item.name[2:]}: {_scalar(item.text or 'true')}"


def _as_zipped_key(item: Typed) -> str:
    """There a list has one value for each variant, so a flag's own list goes inside another."""
    name, _, value = _as_key(item).partition(": ")
    return f"{name}: [{value}]" if value.startswith("[") else f"{name}: {value}"


def _as_list_item(item: Typed) -> str:
    words = item.words or (item.name, item.text or "")
    if len(words) > 2:
        return ", ".join(f"- {_scalar(word)}" for word in words)
    return f"- {_scalar('='.join(words))}"


def _as_named_value(item: Typed) -> str:
    return f"- {{name: {item.name}, value: {_quoted(item.text or '')}}}"


def _as_assignment(item: Typed) -> str:
    return f"{item.name}={shlex.quote(item.text or '')}"


def _as_words(item: Typed) -> str:
    return shlex.join(item.words)


def _scalar(text: str) -> str:
    return text if _PLAIN.fullmatch(text) and "," not in text else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(shown(text))  # YAML reads a JSON string as the same text
