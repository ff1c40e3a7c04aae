"""Made-up traffic of kinds that want other things from a cache than agentic conversations do."""

import random
from collections.abc import Callable, Iterator

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn

Talk = Callable[[random.Random, Turn], Iterator[Turn]]
_REQUESTS = 4000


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


# With the number of them that are open at a time.
TALKS: dict[str, tuple[Talk, int]] = {
    "short-chats": (short_chats, 800),
    "documents": (documents, 160),
    "edited-turns": (edited_turns, 160),
}


def made_up(name: str, requests: int = _REQUESTS, seed: int = 0, crowding: float = 1) -> list[Turn]:
    """Each request comes from one of the open conversations, at random."""
    (talk, count), rng = TALKS[name], random.Random(seed)
    count = round(count * crowding)
    start = Turn(0, 0, branch=Branch(None, 0))
    talks, turns = [talk(rng, start) for _ in range(count)], list[Turn]()
    while len(turns) < requests:
        at = rng.randrange(count)
        if turn := next(talks[at], None):
            turns.append(turn)
        else:
            talks[at] = talk(rng, start)
    return turns


def _after(earlier: Turn, pages: int, tokens: int) -> Turn:
    """The first `pages` of `earlier`, and then new tokens."""
    total = pages * LOGICAL_PAGE_TOKENS + tokens
    whole = total // LOGICAL_PAGE_TOKENS
    branch = Branch(earlier.branch, pages) if whole > pages else earlier.branch
    return Turn(total, 0, 0, branch, whole)
