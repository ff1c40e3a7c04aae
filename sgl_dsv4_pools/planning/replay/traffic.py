"""The requests that a plan replays, in arrival order."""

import random
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.planning.replay import made_up
from sgl_dsv4_pools.planning.replay.traces import Branch, Recording, Turn, interleave

DEFAULT_CONCURRENCY = 32
MAX_REPEATED_REQUESTS = 500_000
TRACE, AGENTIC, UNRELATED = "trace", "agentic", "unrelated"
_MADE_UP_CLIENTS = 64  # more are modelled by these, on as large a share of the caches


class Traffic(NamedTuple):
    kind: str
    turns: list[Turn]
    concurrency: int
    share: float = 1  # of all the traffic that `turns` are
    copies: int = 1  # of a trace

    @property
    def prompt_tokens(self) -> int:
        return sum(turn.prompt_tokens for turn in self.turns)


def recorded(conversations: list[list[Turn]], concurrency: int | None, notes: list[str]) -> Traffic:
    """A concurrency that is asked for is reached by repeating the conversations."""
    count, copies = len(conversations), 1
    if any(isinstance(turns, Recording) for turns in conversations):
        if concurrency:
            notes.append("A Mooncake file keeps its recorded order, whatever the --concurrency.")
    elif concurrency and concurrency > count:
        copies = ceil_div(concurrency, count)
        conversations = _repeated(conversations, copies, concurrency)
        notes.append(
            f"The trace has {count:,} conversations, so it is replayed {copies:,} times over, "
            f"with distinct content, to reach {concurrency:,} at a time."
        )
    elif not concurrency and count < DEFAULT_CONCURRENCY:
        notes.append(
            f"All {count:,} of the trace's conversations run at once. "
            "A higher --concurrency repeats them."
        )
    concurrency = min(concurrency or DEFAULT_CONCURRENCY, len(conversations))
    traffic = Traffic(TRACE, interleave(conversations, concurrency), concurrency, copies=copies)
    if not traffic.prompt_tokens:
        raise ConfigError("the trace's prompts are all empty")
    return traffic


def agentic(concurrency: int, longest_tokens: int) -> Traffic:
    clients = min(concurrency, _MADE_UP_CLIENTS)
    turns = made_up.agentic(clients, longest_tokens)
    return Traffic(AGENTIC, turns, concurrency, clients / concurrency)


def unrelated(concurrency: int, prompt_tokens: int) -> Traffic:
    return Traffic(UNRELATED, made_up.unrelated(_MADE_UP_CLIENTS, prompt_tokens), concurrency)


def _repeated(conversations: list[list[Turn]], copies: int, concurrency: int) -> list[list[Turn]]:
    requests = copies * sum(map(len, conversations))
    if requests > MAX_REPEATED_REQUESTS:
        raise ConfigError(
            f"repeated for a concurrency of {concurrency:,}, the trace has {requests:,} requests, "
            f"over the limit of {MAX_REPEATED_REQUESTS:,}. Lower --concurrency."
        )
    repeated, rng = list(conversations), random.Random(0)
    for _ in range(copies - 1):
        # In the same order, all copies of a conversation could be dealt to one rank.
        repeated += rng.sample(_distinct_copy(conversations), len(conversations))
    return repeated


def _distinct_copy(conversations: list[list[Turn]]) -> list[list[Turn]]:
    copies: dict[Branch | None, Branch | None] = {None: None}

    def copy_of(branch: Branch | None) -> Branch | None:
        missing, at = [], branch
        while at is not None and at not in copies:
            missing.append(at)
            at = at.parent
        for each in reversed(missing):
            copies[each] = Branch(copies[each.parent], each.start)
        return copies[branch]

    return [[t._replace(branch=copy_of(t.branch)) for t in turns] for turns in conversations]
