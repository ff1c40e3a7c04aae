"""The servers of Compose files, each alone or laid over the one that it amends."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sgl_dsv4_pools.launchfiles.command import Command, Reading, Software, Word
from sgl_dsv4_pools.launchfiles.compose_files import Project, laid_over
from sgl_dsv4_pools.launchfiles.documents import Node, read_document
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.shell.programs import unseen_variables
from sgl_dsv4_pools.launchfiles.shell.scripts import read_container
from sgl_dsv4_pools.launchfiles.shell.state import split_words
from sgl_dsv4_pools.launchfiles.unknown import shown

_DEFAULT_NAME = re.compile(r"(docker-)?compose\.ya?ml")
_IMAGE, _START = ("image", "build"), ("entrypoint", "command")


@dataclass(frozen=True, eq=False)
class File:
    path: Path
    is_named: bool  # as against found in a folder
    document: Node
    project: Project
    loaded: Node

    @classmethod
    def of(cls, document: Node, path: Path, is_named: bool, reading: Reading) -> "File":
        project = Project(Mounts.of_host(reading), reading.supplied).within(path.parent)
        return cls(path, is_named, document, project, project.load(document))

    def amends(self, other: "File") -> bool:
        """Whether it has services of the other's, and needs that one to start them."""
        if self.path.parent != other.path.parent and not (self.is_named and other.is_named):
            return False
        ours, theirs = (file.loaded.get("services").items() for file in (self, other))
        shared = ours.keys() & theirs.keys()
        lacks_image = any(_has(theirs[n], _IMAGE) and not _has(ours[n], _IMAGE) for n in shared)
        return lacks_image or (bool(shared) and not any(_has(s, _START) for s in ours.values()))


def is_compose(document: Node) -> bool:
    services = document.get("services").value
    return isinstance(services, dict) or isinstance(document.get("include").value, list)


def stacks(files: Sequence[File]) -> Iterator[list[File]]:
    """As for `-f`. Named files add up; a folder's may be alternatives, so each goes on alone."""
    tops: dict[File, list[File]] = {}
    for file in sorted(files, key=lambda f: 0 if f.is_named else len(f.path.name)):
        if bases := [base for base in tops if file.amends(base)]:
            nearest = max(
                reversed(bases), key=lambda b: len(posixpath.commonprefix([b.path, file.path]))
            )
            tops[nearest].append(file)
        else:  # a glob may give it after those that amend it
            earlier = [other for other in tops if other.amends(file)]
            tops[file] = [top for other in earlier for top in (other, *tops.pop(other))]
    for base, others in tops.items():
        yield [base, *(top for top in others if top.is_named)]
        yield from ([base, top] for top in others if not top.is_named)


def commands(stack: Sequence[File]) -> Iterator[Command]:
    base, *tops = stack
    document, layers, notes = base.loaded, [top.document for top in tops], []
    if tops:
        options = " ".join(f"-f {file.path}" for file in stack)
        message = f"this amends {base.path}, so it was read as with {options}."
        notes.append(Finding("note", tops[0].document.place, message))
    elif _DEFAULT_NAME.fullmatch(base.path.name):
        names = (f"{base.path.stem}.override{suffix}" for suffix in (".yaml", ".yml"))
        layers += map(read_document, filter(None, map(base.project.host.read, names)))
    for layer in layers:
        document = laid_over(document, base.project.load(layer))
    for name, service in document.get("services").items().items():
        remarks, host = list(notes), base.project.host
        variables = _variables(service, host.reading, remarks)
        words = [word for key in _START for word in _words(service.get(key))]
        for command in read_container(words, variables, _mounts(service, document, host)):
            yield replace(
                command,
                remarks=(*command.remarks, *remarks),
                group=stack[-1].document.place,
                name=name,
                profiles=frozenset(node.text for node in service.get("profiles").listed()),
            )


def _has(service: Node, keys: Sequence[str]) -> bool:
    return any(service.get(key).value for key in keys)


def _variables(service: Node, reading: Reading, remarks: list[Finding]) -> dict[str, Word]:
    variables: dict[str, Word] = {}
    for source in (*service.get("env_file").listed(), service.get("environment")):
        if isinstance(source.value, str):
            remarks.append(unseen_variables(source.place, f"the file {shown(source.text)}"))
            variables |= reading.supplied_words()
        else:
            variables |= {key: n.word for key, n in source.items().items() if n.value is not None}
    return variables


def _mounts(service: Node, document: Node, host: Mounts) -> Mounts:
    folder, image = service.get("working_dir").text or "/", service.get("image")
    mounts = Mounts(host.reading, folder, software=Software(image.word if image.text else None))
    for volume in service.get("volumes").listed():
        source, target = (volume.get(key).text for key in ("source", "target"))
        if source and target and (path := host.on_host(source)):
            mounts.bound[mounts.absolute(target)] = path
    for entry in service.get("configs").listed():
        is_long = isinstance(entry.value, dict)
        name = (entry.get("source") if is_long else entry).text
        target = mounts.absolute((is_long and entry.get("target").text) or f"/{name}")
        config = document.get("configs", name)
        if config.get("content").value:
            mounts.texts[target] = config.get("content").word
        elif path := host.on_host(config.get("file").text):
            mounts.bound[target] = path
    return mounts


def _words(node: Node) -> list[Word]:
    return (
        split_words(node.word) if isinstance(node.value, str) else [n.word for n in node.listed()]
    )
