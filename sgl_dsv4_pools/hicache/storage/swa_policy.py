"""Which SWA pages are worth their bytes in a store.

A hit ends at an SWA page, which is as large as 8 KV pages on V4-Flash. SGLang stores one or two
wherever a prefill chunk ends, but those serve only a later prompt that forks just after them.
"""

from enum import Enum, auto
from typing import NamedTuple

from sgl_dsv4_pools.geometry.pages import WINDOW_TOKENS

SPACING_TOKENS = 32 << 10  # a fork computes fewer than these more than on stock SGLang
TAIL_TOKENS = 4 << 10  # of a prompt, where a question follows its document and forks are common
LEAST_GROWTH = 1 / 128  # of a prompt, so that a skipped end costs under a point of its hit
MAX_FORK_LOSS = 0.005  # of prompt tokens; recorded agentic conversations lose far less
# A skipped page stays missing, so nothing is skipped until the traffic has shown where it forks.
# This is about a hundred long agentic prompts.
TRIAL_TOKENS = 10_000_000
_MAX_CREDIT_TOKENS = 8 * SPACING_TOKENS  # so that a quiet week does not pay for a bad hour


class Ending(Enum):
    CHUNK = auto()
    FORK = auto()
    PROMPT = auto()


class Checkpoint(NamedTuple):
    """A stretch of a request that has gone into the radix tree. All are counts of tokens."""

    ending: Ending
    length: int
    end: int
    remaining: int  # of the prompt
    unstored: int  # from the last SWA page that is stored, to `end`


def pages_to_store(checkpoint: Checkpoint) -> int:
    """How many of its last two, counted from the end. A hit there reads only the last."""
    if checkpoint.ending is Ending.PROMPT:
        # Both, because a repeated prompt of whole pages computes its last page again.
        return 2 if checkpoint.unstored > LEAST_GROWTH * checkpoint.end else 0
    if checkpoint.ending is Ending.CHUNK and checkpoint.remaining < WINDOW_TOKENS:
        return 2  # V4.1's decoder replay computes a repeated prompt's last window again
    is_due = checkpoint.unstored >= SPACING_TOKENS
    serves_tail = checkpoint.remaining < checkpoint.length + TAIL_TOKENS
    return 1 if checkpoint.ending is Ending.FORK or is_due or serves_tail else 0


class SkipBudget:
    """Allows skipping while forks lose, or would lose, at most `MAX_FORK_LOSS` of the traffic."""

    def __init__(self) -> None:
        self._credit_tokens = -MAX_FORK_LOSS * TRIAL_TOKENS

    @property
    def allows_skipping(self) -> bool:
        return self._credit_tokens >= 0

    def count_prompt(self, prompt_tokens: int) -> None:
        self._add(MAX_FORK_LOSS * prompt_tokens)

    def count_loss(self, tokens: int) -> None:
        self._add(-tokens)

    def count_gap(self, gap_tokens: int, chunk_tokens: int) -> None:
        """The store had the gap's KV, but no SWA page. Stock would have one after each chunk."""
        lost = gap_tokens - gap_tokens % chunk_tokens
        if lost <= SPACING_TOKENS:  # no skipping leaves a longer gap
            self.count_loss(lost)

    def _add(self, tokens: float) -> None:
        credit = self._credit_tokens + tokens
        self._credit_tokens = max(-_MAX_CREDIT_TOKENS, min(credit, _MAX_CREDIT_TOKENS))
