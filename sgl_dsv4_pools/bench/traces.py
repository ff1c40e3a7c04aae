"""Prompt and output lengths from recorded conversations."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import parse_json, read_json, whole_number

FILE_LIMIT_MIB = 64
TOTAL_LIMIT_MIB = 1024
MAX_TOKENS = 1 << 20


class Turn(NamedTuple):
    prompt_tokens: int
    output_tokens: int


def read_conversations(path: Path) -> list[list[Turn]]:
    """`path` is one conversation's JSON file, or a folder or tar archive of them."""
    conversations = {}
    for name, document in _documents(path):
        try:
            conversations[name] = list(_turns(document, name))
        except (KeyError, TypeError, RecursionError):
            raise ConfigError(
                f'{name} is not a trace. The format is {{"requests": [{{"in": N, "out": N}}]}}'
            ) from None
    if not any(conversations.values()):
        raise ConfigError(
            f"{path} holds no request. Give .json traces, or a folder or tar of them."
        )
    return [conversations[name] for name in sorted(conversations)]


def _documents(path: Path) -> Iterator[tuple[str, Any]]:
    if path.is_dir():
        yield from ((str(f), read_json(f, FILE_LIMIT_MIB)) for f in path.rglob("[!.]*.json"))
    elif path.is_file() and path.suffix != ".json":
        try:
            yield from _archived(path)
        except (tarfile.TarError, EOFError, OSError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"cannot read {path} as a tar archive: {cause}") from None
    else:
        yield str(path), read_json(path, FILE_LIMIT_MIB)


def _archived(path: Path) -> Iterator[tuple[str, Any]]:
    total = 0
    with tarfile.open(path) as archive:
        for member in archive:
            total += member.size
            if member.size > FILE_LIMIT_MIB << 20 or total > TOTAL_LIMIT_MIB << 20:
                raise ConfigError(
                    f"{path} is over the limit of {FILE_LIMIT_MIB} MiB a file "
                    f"or {TOTAL_LIMIT_MIB} MiB in all"
                )
            wanted = member.isfile() and Path(member.name).match("[!.]*.json")
            if wanted and (file := archive.extractfile(member)):
                yield member.name, parse_json(file.read(), member.name)


def _turns(conversation: Any, name: str) -> Iterator[Turn]:
    for request in conversation["requests"]:
        if "requests" in request:  # a sub-agent's conversation
            yield from _turns(request, name)
        else:
            yield Turn(
                *(whole_number(request[k], f"{name}: {k}", 0, MAX_TOKENS) for k in ("in", "out"))
            )
