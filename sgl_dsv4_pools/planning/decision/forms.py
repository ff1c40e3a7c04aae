"""An edit as a line of the file that it is for: a YAML key, a list's item or a shell's words."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.config.releases import gets_every_feature
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command
from sgl_dsv4_pools.launchfiles.config_files import is_config
from sgl_dsv4_pools.launchfiles.launch import Launch, Typed
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.decision.changes import Edit
from sgl_dsv4_pools.planning.decision.outline import Outline, Position, child

DYNAMO_IMAGE = "dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1"  # what deploy/Dockerfile builds
_PLAIN = re.compile(r"[\w./=,-]+")


class Change(NamedTuple):
    section: str  # where in the file
    action: str  # "add" or "remove"
    line: str
    place: str  # of the line that goes or is replaced; "" for a new one
    reason: str


class _Spot(NamedTuple):
    section: str
    write: Callable[[Typed], str]


def changes_of(command: Command, edits: Sequence[Edit], outline: Outline) -> list[Change]:
    """A line that replaces another follows it, in the same section and form."""
    removed = [edit.item for edit in edits if not edit.is_added]
    changes = []
    for is_added, item, reason in edits:
        olds = (
            old for old in removed if old.place == item.place and _is_flag(old) == _is_flag(item)
        )
        old = next(olds, None) if is_added else item
        spot = (old and _spot_of(old, outline)) or _usual_spot(command, _is_flag(item), outline)
        action, place = "add" if is_added else "remove", old.place if old else ""
        changes.append(Change(spot.section, action, shown(spot.write(item)), place, reason))
    order = {item.place: at for at, item in enumerate(removed)}
    return sorted(changes, key=lambda change: order.get(change.place, -1))


def image_changes(command: Command, release: str, outline: Outline) -> Iterator[Change]:
    """Dynamo's own images, and the wheel that a recipe installs, are for an older SGLang."""
    if command.launcher != DYNAMO or not gets_every_feature(release):
        return
    stated, image = runtime_of(command), command.software.image
    has_plugin = Launch(command.typed, command.place).plugin.enabled
    if image is None or (stated.release == release and (has_plugin or not stated.is_assumed)):
        return
    reason = "built from deploy/Dockerfile"
    for position in outline.at(image.place):
        if position.keys and position.node.value == image.text:
            section, key = _parent(position), position.keys[-1]
            yield Change(section, "remove", f"{key}: {_quoted(image.text)}", image.place, reason)
            yield Change(section, "add", f"{key}: {_quoted(DYNAMO_IMAGE)}", image.place, reason)
            break
    install = outline.recipe_value(command, "dynamo", "install")
    if outline.recipe(command) and install.data is not False:
        section, reason = _in_recipe(command, "dynamo", outline), "that image has Dynamo already"
        if install.value is not None:
            yield Change(section, "remove", f"install: {install.value}", install.place, reason)
        yield Change(section, "add", "install: false", install.place, reason)


def _spot_of(item: Typed, outline: Outline) -> _Spot | None:
    """None unless the file has it as a key."""
    for position in outline.at(item.place):
        if position.keys and position.keys[-1].lstrip("-") == item.name.lstrip("-"):
            return _Spot(_parent(position), _as_key)
    return None


def _usual_spot(command: Command, is_flag: bool, outline: Outline) -> _Spot:
    if outline.recipe(command):
        role = command.role.replace("null", "agg")
        if outline.recipe_value(command, "roles", role).value is not None:
            path = f"roles.{role}.{'args' if is_flag else 'env'}"
        else:
            role = command.role.replace("null", "aggregated")
            path = f"backend.sglang_config.{role}" if is_flag else f"backend.{role}_environment"
        return _Spot(_in_recipe(command, path, outline), _as_key)
    position = outline.of(command)
    for each in position.ancestors() if position else ():
        if any(child(each.node, key).value for key in ("args", "command", "entrypoint")):
            return _in_container(each, is_flag)
    if not is_flag:
        return _Spot(f"the environment of the server at {command.place}", _as_assignment)
    for each in outline.at(command.place):
        if is_config(each.node):
            return _Spot(each.path or command.file, _as_key)
    return _Spot(f"the command at {command.place}", _as_words)


def _in_container(container: Position, is_flag: bool) -> _Spot:
    document, node = container.nodes[0], container.node
    kind, name = child(document, "kind").value, child(document, "metadata", "name").value
    owner = f" of the {kind} {name}" if kind and name else ""
    if is_flag:
        key = next(key for key in ("args", "command", "entrypoint") if child(node, key).value)
        items = child(node, key).value
        is_list = isinstance(items, list) and any(str(n.value).startswith("--") for n in items)
        return _Spot(f"{container.path}.{key}{owner}", _as_list_item if is_list else _as_words)
    if kind:
        return _Spot(f"{container.path}.env{owner}", _as_named_value)
    is_list = isinstance(child(node, "environment").value, list)
    return _Spot(f"{container.path}.environment", _as_list_item if is_list else _as_key)


def _in_recipe(command: Command, path: str, outline: Outline) -> str:
    recipe = outline.recipe(command)
    return f"base.{path}" if recipe and child(recipe, "base").value else path


def _parent(position: Position) -> str:
    file = position.node.place.rpartition(":")[0]
    return Position(position.keys[:-1], position.nodes[:-1]).path or file


def _is_flag(item: Typed) -> bool:
    return item.name.startswith("--")


def _as_key(item: Typed) -> str:
    if not _is_flag(item):
        return f"{item.name}: {_quoted(item.text or '')}"
    values = item.words[1:]
    if len(values) > 1:
        return f"{item.name[2:]}: [{', '.join(map(_scalar, values))}]"
    return f"{item.name[2:]}: {_scalar(item.text or 'true')}"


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
