"""Made-up traffic, for a plan that is given no trace."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.planning.replay.traces import Branch, Turn

# Rounded from recorded agentic coding conversations.
LONGEST_PROMPT_TOKENS = 160_000  # the agent then summarises, and goes on from a short prompt
_FIRST_PROMPT_TOKENS, _SUMMARY_TOKENS = (15_000, 140_000), 30_000
_MEDIAN_GROWTH_TOKENS, _GROWTH_SIGMA = 900, 1.0
_MEAN_TURNS = 64
_TURNS_A_CLIENT, _LEAST_REQUESTS = 48, 1024


def agentic(concurrency: int, longest_tokens: int = LONGEST_PROMPT_TOKENS) -> list[Turn]:
    """Each request comes from one of the open conversations, at random."""
    rng, scale = random.Random(0), min(longest_tokens / LONGEST_PROMPT_TOKENS, 1)
    talks = [_conversation(rng, scale) for _ in range(concurrency)]
    count = max(_TURNS_A_CLIENT * concurrency, _LEAST_REQUESTS)
    return take_turns(talks, partial(_conversation, rng, scale), count, rng)


def take_turns(
    talks: list[Iterator[Turn]], begin: Callable[[], Iterator[Turn]], count: int, rng: random.Random
) -> list[Turn]:
    """From `talks` at random. One that has ended is replaced in that list by a new one."""
    turns: list[Turn] = []
    while len(turns) < count:
        at = rng.randrange(len(talks))
        if turn := next(talks[at], None):
            turns.append(turn)
        else:
            talks[at] = begin()
    return turns


def unrelated(count: int, prompt_tokens: int) -> list[Turn]:
    return [_turn(prompt_tokens, _new_branch()) for _ in range(count)]


def _conversation(rng: random.Random, scale: float) -> Iterator[Turn]:
    branch, tokens = _new_branch(), rng.uniform(*_FIRST_PROMPT_TOKENS)
    for _ in range(math.ceil(rng.expovariate(1 / _MEAN_TURNS))):
        yield _turn(max(int(tokens * scale), 1), branch)
        tokens += rng.lognormvariate(math.log(_MEDIAN_GROWTH_TOKENS), _GROWTH_SIGMA)
        if tokens > LONGEST_PROMPT_TOKENS:
            branch, tokens = _new_branch(), _SUMMARY_TOKENS


def _new_branch() -> Branch:
    return Branch(Branch(None, 0), 0)


def _turn(tokens: int, branch: Branch) -> Turn:
    return Turn(tokens, 0, 0, branch, tokens // LOGICAL_PAGE_TOKENS)
