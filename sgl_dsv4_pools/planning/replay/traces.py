"""Recorded conversations, reduced to which pages each prompt shares with earlier ones."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import whole_number
from sgl_dsv4_pools.planning.replay.blocks import (
    KEY_BYTES,
    MAX_BLOCK_TOKENS,
    block_tokens,
    page_keys,
)
from sgl_dsv4_pools.planning.replay.sessions import SESSION, Session, holds_new_tokens_only
from sgl_dsv4_pools.planning.replay.trace_files import Records, trace_files

MAX_TOKENS = 1 << 20
_BLOCK_TOKENS, _MOONCAKE_BLOCK_TOKENS = 64, 512
_START_SLACK_S = 0.5  # for rounding
_LEAST_DELAY_S = 0.001  # so that sessions without delays take turns
_SAMPLE = 1000  # the requests from which a block size is worked out
_SESSION_SAMPLE = 20_000  # enough to hold later turns, where many sessions start together
_NAMES_SHOWN = 10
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


class Recording(list[Turn]):
    """Many clients' requests in their recorded order, as against one conversation."""


def read_conversations(
    path: Path, lengths_only: bool = False, notes: list[str] | None = None
) -> list[list[Turn]]:
    """`path` is a trace file, or a folder or tar archive of them.

    With `lengths_only`, a conversation's times and block ids are not read, and its order stands.
    `notes` gets what was left out or assumed.
    """
    conversations: list[tuple[str, list[Turn]]] = []
    shared_root, skipped, mooncake_files = Branch(None, 0), list[str](), 0
    said: list[str] = []
    for name, records in trace_files(path, skipped):
        try:
            if (first := next(records, None)) is None:
                continue
            records = chain([first], records)
            if "input_length" in first[1]:
                mooncake_files += 1
                found = _request_lines(records, shared_root, said)
            else:
                found = _conversations(records, shared_root, lengths_only)
            for turns in filter(None, found):
                turns.sort(key=lambda turn: turn.time_s)
                conversations.append((name, turns))
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ConfigError(f"{name} is not a trace: {_FORMATS}") from None
    if skipped:
        said.append(_skipped_note(skipped))
    if not conversations:
        fix = "Give .json or .jsonl traces, or a folder or tar of them."
        raise ConfigError(" ".join([f"{path} holds no request.", *(said or [fix])]))
    if mooncake_files > 1:
        said.append(
            f"The {mooncake_files} Mooncake files share their hash_ids: the same id is the same "
            "block in each. Replay files that were numbered separately one at a time."
        )
    if notes is not None:
        notes += dict.fromkeys(said)
    return [turns for _, turns in sorted(conversations, key=lambda named: named[0])]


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


def _skipped_note(names: list[str]) -> str:
    likely = sorted(names, key=lambda name: "json" not in name.lower())[:_NAMES_SHOWN]
    more = f" and {len(names) - len(likely):,} more" if len(names) > len(likely) else ""
    return (
        f"Not read: {', '.join(likely)}{more}. A trace is a .json or .jsonl file, plain or "
        "packed as .gz, .xz or .bz2."
    )


def _conversations(
    records: Records, shared_root: Branch, lengths_only: bool
) -> Iterator[list[Turn]]:
    if lengths_only:
        for place, record in records:
            yield [Turn(*_lengths(place, r["in"], r["out"])) for r in _requests(record)]
    else:
        yield from (list(_turns(*each, shared_root)) for each in records)


class _Line(NamedTuple):
    place: str
    request: dict[str, Any]
    lengths: tuple[int, int]


def _request_lines(records: Records, root: Branch, notes: list[str]) -> Iterator[list[Turn]]:
    def checked(place: str, request: Any) -> _Line:
        is_request = isinstance(request, dict) and "input_length" in request
        if not (is_request and {"hash_ids", SESSION} & request.keys()):
            raise ConfigError(f"{place} is not a request: {_FORMATS}")
        lengths = _lengths(place, request["input_length"], request.get("output_length", 0))
        return _Line(place, request, lengths)

    lines = (checked(*record) for record in records)
    sample = list(islice(lines, _SAMPLE))
    with_ids = (line for line in sample if line.request.get("hash_ids") is not None)
    counts = [(line.lengths[0], len(line.request["hash_ids"])) for line in with_ids]
    usual = block_tokens(counts, _MOONCAKE_BLOCK_TOKENS)
    if any(SESSION in line.request for line in sample):
        sample += islice(lines, _SESSION_SAMPLE - _SAMPLE)
    if holds_new_tokens_only((line.request for line in sample), notes):
        yield from _sessions(chain(sample, lines), usual, root)
        return
    recording = Recording()
    for number, (place, request, lengths) in enumerate(chain(sample, lines)):
        time_s = _time(request.get("timestamp", number), place) / 1000
        block = _stated_block(request, place) or usual
        recording.append(_turn(place, lengths, time_s, request, block, root))
    yield recording


def _sessions(lines: Iterator[_Line], usual_block: int, root: Branch) -> Iterator[list[Turn]]:
    sessions: dict[str, tuple[Session, list[Turn]]] = {}
    for number, (place, request, (new, output)) in enumerate(lines):
        name = f"line {number}" if request.get(SESSION) is None else f"id {request[SESSION]}"
        if name not in sessions:
            ids, block = request.get("hash_ids"), _stated_block(request, place) or usual_block
            keys = page_keys(ids, new, output, block, place) if ids else b""
            sessions[name] = Session(keys), []
        session, turns = sessions[name]
        prompt = whole_number(
            session.context_tokens + new, f"{place}: the session's length", 0, MAX_TOKENS
        )
        if request.get("timestamp") is not None:
            session.time_s = max(_time(request["timestamp"], place) / 1000, session.time_s)
        else:
            session.time_s += max(_time(request.get("delay") or 0, place) / 1000, _LEAST_DELAY_S)
        session.context_tokens = prompt + output
        session.grow(prompt)
        pages = len(session.keys) // KEY_BYTES
        turns.append(Turn(prompt, output, session.time_s, _place(root, session.keys), pages))
    return (turns for _, turns in sessions.values())


def _turns(place: str, conversation: Any, shared_root: Branch) -> Iterator[Turn]:
    root = shared_root if conversation.get("hash_id_scope") == "global" else Branch(None, 0)
    block = _stated_block(conversation, place) or block_tokens(
        [
            (_lengths(place, request["in"], 0)[0], len(request.get("hash_ids") or ()))
            for request in islice(_requests(conversation), _SAMPLE)
        ],
        _BLOCK_TOKENS,
    )

    def timed(holder: Any) -> list[tuple[float, Any]]:
        return [(_time(r.get("t", at), place), r) for at, r in enumerate(holder["requests"])]

    def sub_agents(holder: Any) -> Iterator[tuple[float, Any]]:
        for time_s, request in timed(holder):
            if "requests" in request:
                yield time_s, request
                yield from sub_agents(request)

    # Timed from its own start, a sub-agent's first request would seem to precede that start.
    is_relative = any(
        time_s < began_s - _START_SLACK_S
        for began_s, agent in sub_agents(conversation)
        for time_s, _ in timed(agent)
    )

    def nested(holder: Any, began_s: float) -> Iterator[Turn]:
        for time_s, request in timed(holder):
            if "requests" in request:
                yield from nested(request, began_s + time_s if is_relative else 0)
            else:
                lengths = _lengths(place, request["in"], request["out"])
                yield _turn(place, lengths, began_s + time_s, request, block, root)

    return nested(conversation, 0)


def _stated_block(record: Any, place: str) -> int | None:
    if (stated := record.get("block_size")) is None:
        return None
    return whole_number(stated, f"{place}: block_size", 1, MAX_BLOCK_TOKENS)


def _requests(conversation: Any) -> Iterator[Any]:
    for request in conversation["requests"]:
        yield from _requests(request) if "requests" in request else [request]


def _lengths(place: str, *values: Any) -> tuple[int, int]:
    prompt, output = (whole_number(value, f"{place}: a length", 0, MAX_TOKENS) for value in values)
    return prompt, output


def _turn(
    place: str, lengths: tuple[int, int], time_s: float, request: Any, block: int, root: Branch
) -> Turn:
    if (ids := request.get("hash_ids")) is None:
        return Turn(*lengths, time_s)
    if not isinstance(ids, list):
        raise TypeError
    keys = page_keys(ids, *lengths, block, place)
    return Turn(*lengths, time_s, _place(root, keys), len(keys) // KEY_BYTES)


def _time(value: Any, place: str) -> float:
    try:
        if math.isfinite(time := float(value)):
            return time
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{place}: a request's time must be a number, got {repr(value)[:40]}")


def _place(branch: Branch, keys: bytes) -> Branch:
    """The branch on which `keys` end, grown or made as needed."""
    while True:
        rest = keys[branch.start * KEY_BYTES :]
        low, high = 0, min(len(rest), len(branch.keys)) // KEY_BYTES
        while low < high:
            middle = (low + high + 1) // 2
            same = rest.startswith(branch.keys[: middle * KEY_BYTES])
            low, high = (middle, high) if same else (low, middle - 1)
        new = rest[low * KEY_BYTES :]
        if not new:
            return branch
        if branch.parent is not None and low * KEY_BYTES == len(branch.keys):
            branch.keys = rest
            return branch
        page = branch.start + low
        branch = branch.forks.setdefault((page, new[:KEY_BYTES]), Branch(branch, page, new))
