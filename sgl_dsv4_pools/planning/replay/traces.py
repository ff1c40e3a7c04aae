"""Recorded conversations, reduced to which pages each prompt shares with earlier ones."""

import heapq
import lzma
import math
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import decode_text, parse_json, read_bytes, whole_number
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS

FILE_LIMIT_MIB = 64
TOTAL_LIMIT_MIB = 1024
MAX_TOKENS = 1 << 20
_BLOCK_TOKENS, _MOONCAKE_BLOCK_TOKENS = 64, 512
_FORMATS = (
    'a conversation is {"requests": [{"in": N, "out": N, "hash_ids": [...]}]}, and a Mooncake '
    'trace has one {"input_length": N, "output_length": N, "hash_ids": [...]} a line'
)


@dataclass(eq=False)
class Branch:
    """A run of pages that follows the first `start` pages of `parent`."""

    parent: "Branch | None"
    start: int
    keys: bytes = field(default=b"", repr=False)
    forks: dict[tuple[int, bytes], "Branch"] = field(default_factory=dict, repr=False)


class Turn(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    time_s: float = 0
    branch: Branch | None = None  # where the prompt ends; None if it has no block ids
    pages: int = 0  # the prompt's whole pages

    def path(self) -> list[tuple[Branch, int]]:
        """From the root: each branch, and the page at which the prompt leaves it."""
        steps, branch, stop = [], self.branch, self.pages
        while branch is not None and branch.parent is not None:
            steps.append((branch, stop))
            branch, stop = branch.parent, branch.start
        return steps[::-1]


def read_conversations(path: Path, lengths_only: bool = False) -> list[list[Turn]]:
    """`path` is a trace file, or a folder or tar archive of them.

    With `lengths_only`, a conversation's times and block ids are not read, and its order stands.
    """
    conversations, total, shared_root = {}, 0, Branch(None, 0)
    for name, data in _files(path):
        total += len(data)
        if total > TOTAL_LIMIT_MIB << 20:
            raise _too_large(path)
        try:
            turns = list(_turns(name, decode_text(data, name), shared_root, lengths_only))
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ConfigError(f"{name} is not a trace: {_FORMATS}") from None
        conversations[name] = sorted(turns, key=lambda turn: turn.time_s)
    if not any(conversations.values()):
        raise ConfigError(
            f"{path} holds no request. Give .json or .jsonl traces, or a folder or tar of them."
        )
    return [conversations[name] for name in sorted(conversations) if conversations[name]]


def interleave(conversations: list[list[Turn]], concurrency: int) -> list[Turn]:
    """In arrival order, with the next conversation starting whenever one of `concurrency` ends."""
    if any(turn.branch is None for turns in conversations for turn in turns):
        raise ConfigError("a request has no hash_ids, so its reuse is unknown. Record block ids.")
    free_at, timed = [0.0] * min(concurrency, len(conversations)), []
    for turns in conversations:
        shift = heapq.heappop(free_at) - turns[0].time_s
        timed += [(turn.time_s + shift, turn) for turn in turns]
        heapq.heappush(free_at, timed[-1][0])
    return [turn for _, turn in sorted(timed, key=lambda item: item[0])]


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        for file in list(filter(_is_trace, files)) or filter(_is_archive, files):
            yield from _files(file)
    elif path.is_file() and (_is_archive(path) or _is_unnamed_archive(path)):
        try:
            yield from _archived(path)
        except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"cannot read {path} as a tar archive: {cause}") from None
    else:
        yield str(path), read_bytes(path, FILE_LIMIT_MIB)


def _archived(path: Path) -> Iterator[tuple[str, bytes]]:
    total = 0
    with tarfile.open(path) as archive:
        for member in archive:
            total += member.size + tarfile.BLOCKSIZE
            if member.size > FILE_LIMIT_MIB << 20 or total > TOTAL_LIMIT_MIB << 20:
                raise _too_large(path)
            wanted = member.isfile() and _is_trace(Path(member.name))
            if wanted and (file := archive.extractfile(member)):
                yield member.name, file.read()


def _is_archive(path: Path) -> bool:
    return bool({".tar", ".tgz", ".txz"} & set(map(str.lower, path.suffixes)))


def _is_unnamed_archive(path: Path) -> bool:
    try:
        return not _is_trace(path) and tarfile.is_tarfile(path)
    except (OSError, EOFError):
        return False  # reading it as a trace says why


def _is_trace(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") and not path.name.startswith(".")


def _too_large(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is over the limit of {FILE_LIMIT_MIB} MiB a file or {TOTAL_LIMIT_MIB} MiB in all"
    )


def _turns(name: str, text: str, shared_root: Branch, lengths_only: bool) -> Iterator[Turn]:
    if '"input_length"' in text.lstrip().partition("\n")[0]:
        for number, line in enumerate(text.splitlines(), 1):
            if line.strip():
                request = parse_json(line, place := f"{name}:{number}")
                if not isinstance(request, dict) or not {"input_length", "hash_ids"} <= set(
                    request
                ):
                    raise ConfigError(f"{place} is not a request: {_FORMATS}")
                time_s = _time(request.get("timestamp", number), place) / 1000
                lengths = request["input_length"], request.get("output_length", 0)
                yield _turn(place, lengths, time_s, request, _MOONCAKE_BLOCK_TOKENS, shared_root)
        return
    document = parse_json(text, name)
    if lengths_only:
        yield from (Turn(*_lengths(name, (r["in"], r["out"]))) for r in _requests(document))
        return
    block = document.get("block_size", _BLOCK_TOKENS)
    block_tokens = whole_number(block, f"{name}: block_size", 1, 1 << 16)
    if block_tokens & (block_tokens - 1):
        raise ConfigError(f"{name}: block_size must be a power of two, got {block_tokens}")
    root = shared_root if document.get("hash_id_scope") == "global" else Branch(None, 0)

    def nested(conversation: Any, began_s: float) -> Iterator[Turn]:
        for number, request in enumerate(conversation["requests"]):
            time_s = began_s + _time(request.get("t", number), name)
            if "requests" in request:  # a sub-agent's conversation, timed from its own start
                yield from nested(request, time_s)
            else:
                lengths = request["in"], request["out"]
                yield _turn(name, lengths, time_s, request, block_tokens, root)

    yield from nested(document, 0)


def _requests(conversation: Any) -> Iterator[Any]:
    for request in conversation["requests"]:
        yield from _requests(request) if "requests" in request else [request]


def _lengths(place: str, values: tuple[Any, Any]) -> tuple[int, int]:
    prompt, output = (whole_number(value, f"{place}: a length", 0, MAX_TOKENS) for value in values)
    return prompt, output


def _turn(
    place: str, lengths: tuple[Any, Any], time_s: float, request: Any, block: int, root: Branch
) -> Turn:
    prompt, output = _lengths(place, lengths)
    if (ids := request.get("hash_ids")) is None:
        return Turn(prompt, output, time_s)
    if not isinstance(ids, list):
        raise TypeError
    if not prompt // block // 2 <= len(ids) <= 2 * (prompt // block + 1):
        raise ConfigError(
            f"{place}: {len(ids):,} hash_ids for {prompt:,} tokens. Give one for each {block}."
        )
    ids = ids[: prompt // block + 1]
    if block > LOGICAL_PAGE_TOKENS:
        ids = [value for value in ids for _ in range(block // LOGICAL_PAGE_TOKENS)]
    try:
        keys = array("Q", ids)
    except (TypeError, OverflowError):
        keys = array("Q", (_block_id(value, place) for value in ids))
    ids_a_page = max(LOGICAL_PAGE_TOKENS // block, 1)
    pages = min(prompt // LOGICAL_PAGE_TOKENS, len(keys) // ids_a_page)
    branch = _place(root, keys[: pages * ids_a_page].tobytes(), keys.itemsize * ids_a_page)
    return Turn(prompt, output, time_s, branch, pages)


def _block_id(value: Any, place: str) -> int:
    try:
        return int(value) % (1 << 64)
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(f"{place}: hash_ids must be numbers, got {repr(value)[:40]}") from None


def _time(value: Any, place: str) -> float:
    try:
        if math.isfinite(time := float(value)):
            return time
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{place}: a request's time must be a number, got {repr(value)[:40]}")


def _place(branch: Branch, keys: bytes, key_bytes: int) -> Branch:
    """The branch on which `keys` end, grown or made as needed."""
    while True:
        rest = keys[branch.start * key_bytes :]
        low, high = 0, min(len(rest), len(branch.keys)) // key_bytes
        while low < high:
            middle = (low + high + 1) // 2
            same = rest.startswith(branch.keys[: middle * key_bytes])
            low, high = (middle, high) if same else (low, middle - 1)
        new = rest[low * key_bytes :]
        if not new:
            return branch
        if branch.parent is not None and low * key_bytes == len(branch.keys):
            branch.keys = rest
            return branch
        page = branch.start + low
        branch = branch.forks.setdefault((page, new[:key_bytes]), Branch(branch, page, new))
