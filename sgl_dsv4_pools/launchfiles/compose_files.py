"""One Compose file, with its variables, its paths and the files that it names resolved."""

import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.documents import OVERRIDE, RESET, Node, read_document, read_text
from sgl_dsv4_pools.launchfiles.mounts import Mounts, read_variables
from sgl_dsv4_pools.launchfiles.unknown import unknown

MAX_DEPTH = 8  # of `extends` and `include`
_APPENDED = ("env_file", "volumes", "configs", "profiles")
_BRACED = r"\{(\w+)(?:(:?[-+?])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\}"
_REFERENCE = re.compile(rf"\$(?:\$|([A-Za-z_]\w*)|{_BRACED})")


def laid_over(base: Node, top: Node, key: str = "") -> Node:
    """By Compose's rules, for an override file and for `extends`."""
    if top.tag in (RESET, OVERRIDE):
        return top
    if top.value is None:
        return top if key in ("command", "entrypoint") else base
    if isinstance(base.value, dict) and isinstance(top.value, dict):
        changed = {name: laid_over(base.get(name), node, name) for name, node in top.value.items()}
        return top._replace(value=base.value | changed)
    if key in _APPENDED and isinstance(base.value, list):
        return top._replace(value=base.value + top.listed())
    return top


@dataclass(frozen=True)
class Project:
    """The folder that a file's paths start from, and the variables that it sees."""

    host: Mounts
    values: Mapping[str, str]
    depth: int = 0

    def within(self, folder: Path | str, env_files: Iterable[str] = ()) -> "Project":
        """The variables so far win over the folder's own."""
        host, own = replace(self.host, folder=os.path.abspath(folder)), dict[str, str]()
        inner = Project(host, ChainMap(dict(self.values), own), self.depth + 1)
        for file in filter(None, map(host.read, list(env_files) or [".env"])):
            for name, word in read_variables(file).items():
                own[name] = inner._interpolated(word.text)
        return inner

    def load(self, document: Node) -> Node:
        """Its `services` and `configs`, which then need no project and can be merged."""
        document = self._filled(document)
        services = {
            name: self._service(document, name) for name in document.get("services").items()
        }
        configs = {
            name: _with(config, file=self._path(config.get("file")))
            for name, config in document.get("configs").items().items()
        }
        own = _with(
            Node({}, document.place),
            services=document.get("services")._replace(value=services),
            configs=Node(configs, document.place),
        )
        return reduce(laid_over, [*map(self._included, document.get("include").listed()), own])

    def _included(self, entry: Node) -> Node:
        entry = entry if isinstance(entry.value, dict) else Node({"path": entry}, entry.place)
        documents = list(map(self._other, names := entry.get("path").one_or_more()))
        if not documents:
            raise ConfigError(f"{entry.place}: this include has no path. Add one.")
        folder = self._path(entry.get("project_directory")).text
        env_files = (self._path(name).text for name in entry.get("env_file").one_or_more())
        inner = self.within(folder or os.path.dirname(self._path(names[0]).text), env_files)
        return reduce(laid_over, map(inner.load, documents))

    def _other(self, name: Node) -> Node:
        if self.depth > MAX_DEPTH:
            raise ConfigError(f"{name.place}: files name each other over {MAX_DEPTH} deep")
        path = self.host.absolute(name.text)
        return read_document(self.host.read(path) or read_text(Path(path)))

    def _service(self, document: Node, name: str) -> Node:
        service = self._normal(document.get("services", name))
        base, inner = service.get("extends"), replace(self, depth=self.depth + 1)
        if base.value is None:
            return service
        if isinstance(base.value, dict):
            if (file := base.get("file")).value:
                document, folder = self._filled(self._other(file)), self._path(file).text
                inner = replace(inner, host=replace(self.host, folder=os.path.dirname(folder)))
            base = base.get("service")
        if self.depth > MAX_DEPTH or base.text not in document.get("services").items():
            raise ConfigError(f"{base.place}: {name} extends a missing service, or itself")
        return laid_over(inner._service(document, base.text), service)

    def _normal(self, service: Node) -> Node:
        """With one form for each key that has several."""
        stated, files, volumes = map(service.get, ("environment", "env_file", "volumes"))
        if isinstance(stated.value, list):
            split = ((*entry.text.partition("="), entry.place) for entry in stated.value)
            mapping = {name: Node(text if equals else None, at) for name, equals, text, at in split}
            stated = stated._replace(value=mapping)
        passed_on = {
            name: Node(self.values.get(name, unknown(f"${name}")), node.place)
            for name, node in stated.items().items()
            if node.value is None and node.tag != RESET
        }
        return _with(
            service,
            environment=_with(stated, **passed_on),
            env_file=files._replace(value=list(map(self._env_file, files.one_or_more()))),
            volumes=volumes._replace(value=list(map(self._volume, volumes.listed()))),
        )

    def _env_file(self, entry: Node) -> Node:
        """Its variables, or else the name of a required file that is missing."""
        is_long = isinstance(entry.value, dict)
        name = entry.get("path") if is_long else entry
        if file := self.host.read(name.text):
            read = read_variables(file).items()
            return Node({key: Node(self._interpolated(text), at) for key, (text, at) in read}, "")
        return Node({}, "") if is_long and entry.get("required").data is False else name

    def _volume(self, volume: Node) -> Node:
        if not isinstance(volume.value, dict):
            paths = (Node(text, volume.place) for text in volume.text.split(":"))
            volume = Node(dict(zip(("source", "target"), paths, strict=False)), volume.place)
        return _with(volume, source=self._path(volume.get("source")))

    def _path(self, name: Node) -> Node:
        return name._replace(value=self.host.absolute(name.text)) if name.value else name

    def _filled(self, node: Node) -> Node:
        if isinstance(node.value, dict):
            return node._replace(value={key: self._filled(n) for key, n in node.value.items()})
        if isinstance(node.value, list):
            return node._replace(value=list(map(self._filled, node.value)))
        return node._replace(value=node.value and self._interpolated(node.value))

    def _interpolated(self, text: str) -> str:
        def value(reference: re.Match[str]) -> str:
            bare, braced, operator, operand = reference.groups("")
            if not (name := bare or braced):
                return "$"
            given = self.values.get(name)
            is_set = bool(given) if operator.startswith(":") else given is not None
            if operator.endswith("+"):
                return self._interpolated(operand) if is_set else ""
            if operator.endswith("-") and not is_set:
                return self._interpolated(operand)
            return unknown(f"${name}") if given is None else given

        return _REFERENCE.sub(value, text)


def _with(node: Node, /, **changed: Node) -> Node:
    return node._replace(value=node.items() | changed)
