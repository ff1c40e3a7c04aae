"""The files that a command would see, on this machine or in its container."""

import io
import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import UNKNOWN_SOFTWARE, Reading, Software, Word
from sgl_dsv4_pools.launchfiles.documents import read_text
from sgl_dsv4_pools.launchfiles.unknown import MARK

_SHEBANG = re.compile(rb"#!.*[/ ](ba|da|z)?sh\b")
_SYSTEM = ("/usr/", "/bin/", "/sbin/")


@dataclass(frozen=True)
class Mounts:
    reading: Reading
    folder: str = "/"  # the working one
    bound: dict[str, Path] = field(default_factory=dict)  # this machine's files, by mount point
    texts: dict[str, Word] = field(default_factory=dict)  # from ConfigMaps and here-documents
    beside: Path | None = None  # a script's own folder, from which it may be meant to run
    software: Software = UNKNOWN_SOFTWARE

    @classmethod
    def of_host(cls, reading: Reading, beside: Path | None = None) -> "Mounts":
        return cls(reading, os.getcwd(), {"/": Path("/")}, beside=beside)

    def absolute(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, os.path.expanduser(name)))

    def on_host(self, name: str) -> Path | None:
        path = Path(self.absolute(name))
        points = sorted(filter(path.is_relative_to, self.bound), key=len, reverse=True)
        found = [self.bound[point] / path.relative_to(point) for point in points[:1]]
        if self.beside:  # an unknown start of a path is most often that folder
            found.append(self.beside / MARK.sub(".", name, count=1))
        return next(filter(os.path.exists, found), None)

    def is_shell_script(self, name: str) -> bool:
        """By its first line. The machine's own programs are not followed."""
        if text := self.texts.get(self.absolute(name)):
            return bool(_SHEBANG.match(text.text.encode()))
        path = self.on_host(name) if "/" in name and not name.startswith(_SYSTEM) else None
        if path is None or not path.is_file() or not os.access(path, os.R_OK):
            return False
        with path.open("rb") as file:
            return bool(_SHEBANG.match(file.read(64)))

    def read(self, name: str) -> Word | None:
        if text := self.texts.get(self.absolute(name)):
            return text
        path = self.on_host(name)
        if path is None or not path.is_file():
            return None
        self.reading.used.add(path.resolve())
        return read_text(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_variables(file: Word) -> dict[str, Word]:
    """A file of `NAME=value` lines."""
    from dotenv.parser import parse_stream

    variables = {}
    for line in parse_stream(io.StringIO(file.text)):
        text = line.original.string
        blank_rows = text[: len(text) - len(text.lstrip())].count("\n")
        place = file.place_of_line(line.original.line - 1 + blank_rows)
        if line.error:
            raise ConfigError(f"{place}: expected NAME=value here")
        if line.key and line.value is not None:
            variables[line.key] = Word(line.value, place)
    return variables
