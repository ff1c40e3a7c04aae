"""Made-up traffic of kinds that want other things from a cache than agentic conversations do."""

import random
from collections.abc import Callable, Iterator
from functools import partial

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.planning.replay.made_up import take_turns
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn

Talk = Callable[[random.Random, Turn], Iterator[Turn]]
REQUESTS = 4000


def short_chats(rng: random.Random, start: Turn) -> Iterator[Turn]:
    turn = _after(start, start.pages, rng.randrange(500, 2500))
    for _ in range(rng.randrange(2, 7)):
        yield turn
        turn = _after(turn, turn.pages, rng.randrange(260, 700))


def documents(rng: random.Random, start: Turn) -> Iterator[Turn]:
    """Several questions on one document."""
    document = _after(start, start.pages, rng.randrange(8_000, 64_000))
    for _ in range(rng.randrange(2, 6)):
        yield _after(document, document.pages, rng.randrange(100, 1500))


def edited_turns(rng: random.Random, start: Turn) -> Iterator[Turn]:
    """Two turns in five go back on some of the last few."""
    turns = [_after(start, start.pages, rng.randrange(4_000, 24_000))]
    for _ in range(rng.randrange(6, 16)):
        yield turns[-1]
        if rng.random() < 0.4:
            del turns[max(len(turns) - rng.randrange(1, 5), 1) :]
        turns.append(_after(turns[-1], turns[-1].pages, rng.randrange(500, 6000)))


def forks(rng: random.Random, start: Turn) -> Iterator[Turn]:
    """Prompts that leave a long one anywhere, and never at the same place."""
    first = _after(start, start.pages, rng.randrange(16_000, 64_000))
    yield first
    for _ in range(rng.randrange(1, 5)):
        yield _after(first, rng.randrange(first.pages), rng.randrange(500, 6000))


def long_chats(rng: random.Random, start: Turn) -> Iterator[Turn]:
    """Each turn is followed by a short prompt that never comes again."""
    turn = _after(start, start.pages, rng.randrange(15_000, 40_000))
    for _ in range(rng.randrange(4, 14)):
        yield turn
        yield _after(start, start.pages, rng.randrange(300, 1500))
        turn = _after(turn, turn.pages, rng.randrange(200, 2000))


def one_offs(rng: random.Random, start: Turn) -> Iterator[Turn]:
    yield _after(start, start.pages, rng.randrange(300, 16_000))


# With the number of them that are open at a time.
_TALKS: dict[str, tuple[Talk, int]] = {
    "short-chats": (short_chats, 800),
    "documents": (documents, 160),
    "edited-turns": (edited_turns, 160),
    "forks": (forks, 160),
    "long-chats": (long_chats, 40),
    "one-offs": (one_offs, 1),
}
# Each traffic's phases, of equal length. Conversations go on where their kind comes back.
TRAFFICS: dict[str, tuple[str, ...]] = {
    "short-chats": ("short-chats",),
    "documents": ("documents",),
    "edited-turns": ("edited-turns",),
    "forks": ("forks",),
    "changing": ("long-chats", "short-chats", "documents", "one-offs", "long-chats"),
}


def made_up(name: str, requests: int = REQUESTS, seed: int = 0, crowding: float = 1) -> list[Turn]:
    """Each request comes from one of the open conversations, at random."""
    rng, start = random.Random(seed), Turn(0, 0, branch=Branch(None, 0))
    open_talks: dict[str, list[Iterator[Turn]]] = {}
    turns: list[Turn] = []
    for kind, part in zip(TRAFFICS[name], phases(name, requests), strict=True):
        talk, count = _TALKS[kind]
        count = max(round(count * crowding), 1)
        talks = open_talks.setdefault(kind, [talk(rng, start) for _ in range(count)])
        turns += take_turns(talks, partial(talk, rng, start), part.stop - len(turns), rng)
    return turns


def phases(name: str, requests: int) -> list[slice]:
    count = len(TRAFFICS[name])
    return [slice(requests * at // count, requests * (at + 1) // count) for at in range(count)]


def _after(earlier: Turn, pages: int, tokens: int) -> Turn:
    """The first `pages` of `earlier`, and then new tokens."""
    total = pages * LOGICAL_PAGE_TOKENS + tokens
    whole = total // LOGICAL_PAGE_TOKENS
    branch = Branch(earlier.branch, pages) if whole > pages else earlier.branch
    return Turn(total, 0, 0, branch, whole)
