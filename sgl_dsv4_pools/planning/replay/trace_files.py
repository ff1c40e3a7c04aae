"""The JSON records in a trace's files, folders and archives, streamed within a size limit."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import parse_json

RECORD_LIMIT_MIB = 64  # of one line, or of a file that is a single JSON value
TOTAL_LIMIT_MIB = 1024
_LEAST_GZIP_BYTES, _MOST_DEFLATE_RATIO = 18, 1032
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}

Records = Iterator[tuple[str, Any]]  # each with its place


def trace_files(path: Path, skipped: list[str]) -> Iterator[tuple[str, Records]]:
    """A file's records must be read before the next file is asked for.

    `skipped` gets the names of the other files, except hidden ones.
    """
    files = [path]
    if path.is_dir():
        files = []
        for file in sorted(file for file in path.rglob("*") if not file.is_dir()):
            if _is_trace(file.name) or _is_archive(file.name):
                files.append(file)
            elif not _is_hidden(str(file.relative_to(path))):
                skipped.append(str(file))
    announced, budget = _Budget(path), _Budget(path)
    for file in files:
        announced.spend(_announced_bytes(file))
    for file in files:
        if _is_archive(file.name) or _is_unnamed_archive(file):
            yield from _members(file, budget, skipped)
            continue
        try:
            with file.open("rb") as stream:
                yield str(file), _records(str(file), stream, budget)
        except OSError as error:
            raise _unreadable(file, error) from None


class _Budget:
    def __init__(self, path: Path) -> None:
        self._path, self._left = path, TOTAL_LIMIT_MIB << 20

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ConfigError(
                f"{self._path} is over the limit of {TOTAL_LIMIT_MIB} MiB in all, unpacked. "
                "Replay a part of it."
            )


def _announced_bytes(file: Path) -> int:
    """A gzip file ends with its unpacked size, modulo 4 GiB."""
    try:
        size = file.stat().st_size
        if size < _LEAST_GZIP_BYTES or not file.is_file():
            return size
        with file.open("rb") as stream:
            if stream.read(2) != b"\x1f\x8b":
                return size
            stream.seek(-4, os.SEEK_END)
            unpacked = int.from_bytes(stream.read(4), "little")
        # A figure that deflate cannot reach is the end of a file cut short.
        return max(size, unpacked) if unpacked <= size * _MOST_DEFLATE_RATIO else size
    except OSError as error:
        raise _unreadable(file, error) from None


def _members(path: Path, budget: _Budget, skipped: list[str]) -> Iterator[tuple[str, Records]]:
    announced = _Budget(path)
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                announced.spend(member.size + tarfile.BLOCKSIZE)
                is_wanted = (member.isfile() or member.islnk()) and _is_trace(member.name)
                name = f"{path}:{member.name}"
                if is_wanted and (stream := archive.extractfile(member)):
                    yield name, _records(name, stream, budget)
                elif not (member.isdir() or _is_hidden(member.name)):
                    skipped.append(name)
    except (tarfile.TarError, KeyError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"cannot read {path} as a tar archive: {cause}") from None


def _records(name: str, stream: Any, budget: _Budget) -> Records:
    try:
        for magic, unpacked in _UNPACKERS.items():
            if stream.peek(len(magic)).startswith(magic):
                stream = unpacked(stream)
        encoding = json.detect_encoding(stream.peek(4)[:4])
        yield from _parsed(name, io.TextIOWrapper(stream, encoding, "replace"), budget)
    except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise ConfigError(f"cannot read {name}: {error}. Is the file whole?") from None


def _parsed(name: str, text: IO[str], budget: _Budget) -> Records:
    limit, is_first = RECORD_LIMIT_MIB << 20, True

    def counted(part: str) -> str:
        budget.spend(len(part))
        if len(part) > limit:
            raise ConfigError(
                f"{name} has a JSON value over the limit of {RECORD_LIMIT_MIB} MiB. "
                "Write one request or conversation a line."
            )
        return part

    for number, line in enumerate(iter(lambda: counted(text.readline(limit + 1)), ""), 1):
        if not line.strip():
            continue
        place = f"{name}:{number}"
        try:
            value = parse_json(line, place)
        except ConfigError:
            if not is_first:
                raise
            place, value = name, parse_json(line + counted(text.read(limit + 1)), name)
        is_first = False
        yield from ((place, record) for record in (value if isinstance(value, list) else [value]))


def _is_trace(name: str) -> bool:
    name = os.path.basename(name).lower()
    return re.sub(r"\.(gz|xz|bz2)$", "", name).endswith(_SUFFIXES) and not name.startswith(".")


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") and part != ".." for part in Path(name).parts)


def _is_archive(name: str) -> bool:
    suffixes = set(Path(name.lower()).suffixes)
    return bool({".tar", ".tgz", ".txz"} & suffixes) and not (name[0] == "." or _is_trace(name))


def _is_unnamed_archive(path: Path) -> bool:
    try:
        return path.is_file() and not _is_trace(path.name) and tarfile.is_tarfile(path)
    except (OSError, EOFError, lzma.LZMAError, zlib.error):
        return False  # reading it as a trace says why


def _unreadable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot read {path}: {error.strerror}. Check the path.")
