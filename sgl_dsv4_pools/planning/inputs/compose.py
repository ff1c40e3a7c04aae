"""Compose files, with their `.env`, their override file and the files that they name."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.planning.findings import Finding
from sgl_dsv4_pools.planning.inputs.command import Command, Reading, Word
from sgl_dsv4_pools.planning.inputs.documents import Node, merged, read_document, read_text
from sgl_dsv4_pools.planning.inputs.mounts import Mounts, read_variables
from sgl_dsv4_pools.planning.inputs.shell.programs import unseen_variables
from sgl_dsv4_pools.planning.inputs.shell.scripts import read_container
from sgl_dsv4_pools.planning.inputs.shell.state import split_words
from sgl_dsv4_pools.planning.inputs.unknown import shown, unknown

MAX_DEPTH = 8  # of `extends` and `include`
_DEFAULT_NAME = re.compile(r"(docker-)?compose\.ya?ml")
_BRACED = r"\{(\w+)(?:(:?[-+?])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\}"
_REFERENCE = re.compile(rf"\$(?:\$|([A-Za-z_]\w*)|{_BRACED})")


def is_compose(document: Node) -> bool:
    services = document.get("services").value
    return isinstance(services, dict) or isinstance(document.get("include").value, list)


class Project:
    def __init__(self, document: Node, path: Path, reading: Reading) -> None:
        self._reading, self._folder, self._values = reading, path.parent, dict(reading.supplied)
        self._host = replace(Mounts.of_host(reading), folder=os.path.abspath(path.parent))
        if dotenv := self._host.read(".env"):
            for name, word in read_variables(dotenv).items():
                self._values.setdefault(name, self._interpolated(word.text))
        self._document = self._with_included(document, path, 0)
        if _DEFAULT_NAME.fullmatch(path.name):
            for suffix in (".yaml", ".yml"):
                if override := self._host.read(f"{path.stem}.override{suffix}"):
                    self._document = merged(self._document, _normal(read_document(override)))

    def commands(self) -> Iterator[Command]:
        for name in self._document.get("services").items():
            service = self._service(self._document, name, 0)
            remarks: list[Finding] = []
            variables, mounts = self._variables(service, remarks), self._mounts(service)
            words = [w for key in ("entrypoint", "command") for w in self._words(service.get(key))]
            for command in read_container(words, variables, mounts):
                remarked = (*command.remarks, *remarks)
                profiles = frozenset(node.text for node in service.get("profiles").listed())
                command = replace(command, remarks=remarked, profiles=profiles)
                yield replace(command, group=self._document.place, name=name)

    def _with_included(self, document: Node, path: Path, depth: int) -> Node:
        document = _normal(document)
        for entry in document.get("include").listed():
            names = entry.get("path") if isinstance(entry.value, dict) else entry
            for name in names.one_or_more():
                inner = path.parent / self._word(name).text
                included = self._with_included(self._other(inner, name, depth), inner, depth + 1)
                document = merged(document, Node({"services": included.get("services")}, ""))
        return document

    def _other(self, path: Path, named_by: Node, depth: int) -> Node:
        if depth >= MAX_DEPTH:
            raise ConfigError(f"{named_by.place}: files name each other over {MAX_DEPTH} deep")
        self._reading.used.add(path.resolve())
        return _normal(read_document(read_text(path)))

    def _service(self, document: Node, name: str, depth: int) -> Node:
        service = document.get("services", name)
        base = service.get("extends")
        if base.value is None:
            return service
        if isinstance(base.value, dict):
            if (file := base.get("file")).value:
                document = self._other(self._folder / self._word(file).text, file, depth)
            base = base.get("service")
        if depth >= MAX_DEPTH or base.text not in document.get("services").items():
            raise ConfigError(f"{base.place}: {name} extends a missing service, or itself")
        return _extended(self._service(document, base.text, depth + 1), service)

    def _variables(self, service: Node, remarks: list[Finding]) -> dict[str, Word]:
        variables: dict[str, Word] = {}
        for entry in service.get("env_file").one_or_more():
            is_long = isinstance(entry.value, dict)
            name = self._word(entry.get("path") if is_long else entry)
            if file := self._host.read(name.text):
                read = read_variables(file).items()
                variables |= {key: Word(self._interpolated(text), at) for key, (text, at) in read}
            elif not (is_long and entry.get("required").data is False):
                remarks.append(unseen_variables(name.place, f"the file {shown(name.text)}"))
                variables |= self._reading.supplied_words()
        for key, node in service.get("environment").items().items():
            passed_on = Word(self._values.get(key, unknown(f"${key}")), node.place)
            variables[key] = passed_on if node.value is None else self._word(node)
        return variables

    def _mounts(self, service: Node) -> Mounts:
        mounts = Mounts(self._reading, self._word(service.get("working_dir")).text or "/")
        for volume in service.get("volumes").listed():
            if isinstance(volume.value, dict):
                source, target = (self._word(volume.get(key)).text for key in ("source", "target"))
            else:
                source, target, *_ = *self._word(volume).text.split(":"), ""
            if source and target and (path := self._host.on_host(source)):
                mounts.bound[mounts.absolute(target)] = path
        for entry in service.get("configs").listed():
            is_long = isinstance(entry.value, dict)
            name = (entry.get("source") if is_long else entry).text
            target = mounts.absolute((is_long and entry.get("target").text) or f"/{name}")
            config = self._document.get("configs", name)
            if config.get("content").value:
                mounts.texts[target] = self._word(config.get("content"))
            elif path := self._host.on_host(self._word(config.get("file")).text):
                mounts.bound[target] = path
        return mounts

    def _words(self, node: Node) -> list[Word]:
        if isinstance(node.value, str):
            return split_words(self._word(node))
        return list(map(self._word, node.listed()))

    def _word(self, node: Node) -> Word:
        return Word(self._interpolated(node.text), node.place)

    def _interpolated(self, text: str) -> str:
        def value(reference: re.Match[str]) -> str:
            bare, braced, operator, operand = reference.groups("")
            if not (name := bare or braced):
                return "$"
            given = self._values.get(name)
            is_set = bool(given) if operator.startswith(":") else given is not None
            if operator.endswith("+"):
                return self._interpolated(operand) if is_set else ""
            if operator.endswith("-") and not is_set:
                return self._interpolated(operand)
            return unknown(f"${name}") if given is None else given

        return _REFERENCE.sub(value, text)


def _extended(base: Node, service: Node) -> Node:
    joined = {
        key: Node(base.get(key).one_or_more() + service.get(key).one_or_more(), service.place)
        for key in ("volumes", "env_file", "configs")
    }
    return Node(merged(base, service).items() | joined, service.place)


def _normal(document: Node) -> Node:
    """With each list of `NAME=value` as a mapping, so that two can be merged."""

    def normal(service: Node) -> Node:
        listed = service.get("environment")
        if not isinstance(listed.value, list):
            return service
        split = ((*entry.text.partition("="), entry.place) for entry in listed.value)
        mapping = {name: Node(text if equals else None, at) for name, equals, text, at in split}
        return Node(service.items() | {"environment": Node(mapping, listed.place)}, service.place)

    services = {name: normal(node) for name, node in document.get("services").items().items()}
    return Node(document.items() | {"services": Node(services, document.place)}, document.place)
