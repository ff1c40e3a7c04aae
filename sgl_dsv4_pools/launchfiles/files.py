"""The one way in: files and folders of any format, to the commands that they start."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles import compose, config_files, kubernetes, recipes
from sgl_dsv4_pools.launchfiles.command import Command, Reading, Word
from sgl_dsv4_pools.launchfiles.documents import (
    STDIN,
    Node,
    file_name,
    read_documents,
    read_text,
)
from sgl_dsv4_pools.launchfiles.launch import ROLES
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.shell.programs import LAUNCH, SCRIPT_SUFFIXES
from sgl_dsv4_pools.launchfiles.shell.scripts import read_script, without_prompts

MAX_FILES = 5000
_CAUSES_SHOWN = 3
_YAML_SUFFIXES = (".yaml", ".yml")


def read_files(paths: Sequence[Path], reading: Reading) -> tuple[list[Command], list[str]]:
    """Also why some could not be read, which does not stop the others."""
    reader = _FileReader(reading)
    for given in paths:
        for path in _files(given):
            is_used = path.resolve() in reading.used
            with reader.noting(path):
                reader.read(path, is_named=path == given)
            if not is_used:  # a script may start itself
                reading.used.discard(path.resolve())
    commands, unread = reader.finish()
    if not (commands or unread):
        remarks = sorted(dict.fromkeys(reading.remarks), key=lambda each: each.severity == "note")
        causes = "".join(f" {each.place}: {each.message}" for each in remarks[:_CAUSES_SHOWN])
        unread.append(
            f"no SGLang server is started in {', '.join(map(str, paths))}. Looked for "
            f"sglang serve, sglang.launch_server and dynamo.sglang.{causes}"
        )
    return commands, unread


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    suffixes = (*_YAML_SUFFIXES, *SCRIPT_SUFFIXES)
    files = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(folder, n) for n in names if n[0] != "." and n.lower().endswith(suffixes)]
        if len(files) > MAX_FILES:
            raise ConfigError(f"{path} is over the limit of {MAX_FILES:,} files. Name a subfolder.")
    if not files:
        raise ConfigError(f"{path} holds no .yaml or .sh file")
    return sorted(files)


class _FileReader:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._commands: list[Command] = []
        self._configs: list[Command] = []
        self._objects: list[tuple[Path, Node]] = []
        self._compose: list[compose.File] = []
        self._unread: list[tuple[Path, str]] = []

    @contextmanager
    def noting(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._reading.unread.append(str(error))
        self._unread += [(path, message) for message in self._reading.unread]
        self._reading.unread.clear()

    def read(self, path: Path, is_named: bool) -> None:
        file = read_text(path)
        if not _is_script(path, file):
            documents = read_documents(file)
            if not documents:
                raise ConfigError(f"{file_name(file)} holds 0 YAML documents. Is it empty?")
            for document in documents:
                self._read_document(document, path, is_named)
            return
        if str(path) == STDIN:
            file = file._replace(text=without_prompts(file.text))
        try:
            commands = read_script(file, Mounts.of_host(self._reading, path.parent))
        except ConfigError:
            if is_named or LAUNCH.search(file.text):
                raise
            return  # a folder's other scripts are not ours to check
        self._commands += [replace(c, group=file.place, file=str(path)) for c in commands]

    def finish(self) -> tuple[list[Command], list[str]]:
        used, cluster = self._reading.used, None
        for stack in compose.stacks([f for f in self._compose if f.path.resolve() not in used]):
            with self.noting(path := stack[-1].path):
                self._commands += [replace(c, file=str(path)) for c in compose.commands(stack)]
        for path, workload in self._objects:
            with self.noting(path):
                cluster = cluster or kubernetes.Cluster(
                    [o for _, o in self._objects], self._reading
                )
                self._commands += [replace(c, file=str(path)) for c in cluster.commands(workload)]
        # A file that another names has been read there, with what that one adds.
        commands, configs = (
            [command for command in some if Path(command.file).resolve() not in used]
            for some in (self._commands, self._configs)
        )
        unread = [message for path, message in self._unread if path.resolve() not in used]
        return commands + _in_roles(configs), list(dict.fromkeys(unread))

    def _read_document(self, document: Node, path: Path, is_named: bool) -> None:
        release, found = self._reading.release, []
        if kubernetes.is_manifest(document):
            self._objects += [(path, each) for each in kubernetes.objects([document])]
        elif compose.is_compose(document):
            self._compose.append(compose.File.of(document, path, is_named, self._reading))
        elif recipes.is_recipe(document):
            found = recipes.read_recipe(document, self._reading)
        elif config_files.has_sections(document):
            sections = config_files.read_sections(document, release)
            found = [self._with_supplied(replace(s, group=document.place)) for s in sections]
        elif config_files.is_config(document):
            config = self._with_supplied(config_files.read_config(document, release))
            self._configs.append(replace(config, file=str(path), name=path.stem))
        else:
            raise ConfigError(
                f"{document.place}: this is neither an srt-slurm recipe, a Kubernetes manifest, a "
                "Compose file nor an SGLang --config file"
            )
        self._commands += [replace(command, file=str(path)) for command in found]

    def _with_supplied(self, command: Command) -> Command:
        return replace(command, typed=(*self._reading.supplied_variables(), *command.typed))


def _is_script(path: Path, file: Word) -> bool:
    suffix = path.suffix.lower()
    if suffix in (*_YAML_SUFFIXES, ".json", *SCRIPT_SUFFIXES) or file.text.startswith("#!"):
        return suffix not in (*_YAML_SUFFIXES, ".json")
    try:  # stdin, or a name that does not say
        return not all(isinstance(document.value, dict) for document in read_documents(file))
    except ConfigError:
        is_manifest = any(line.startswith(("kind:", "services:")) for line in file.text.split("\n"))
        return bool(LAUNCH.search(file.text)) and not is_manifest


def _in_roles(configs: list[Command]) -> list[Command]:
    """Two files are a pair: in the roles that they state, or else prefill first."""
    if len(configs) == 2:
        configs = sorted(configs, key=lambda c: (c.role != "prefill", c.role == "decode"))
        pair = zip(configs, ROLES, strict=True)
        return [replace(config, stated_role=role, group="--config") for config, role in pair]
    if len(configs) > 2 and any(config.role not in ROLES for config in configs):
        raise ConfigError(
            f"got {len(configs)} --config files, and not all state a disaggregation-mode. "
            "Give one pair at a time."
        )
    return configs
