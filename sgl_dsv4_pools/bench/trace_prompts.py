"""A trace's turns as prompts of real tokens, which share just the pages that the trace's do."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.model import FIRST_TOKEN, VOCAB_SIZE
from sgl_dsv4_pools.testing.rigs.host_spec import prompts_of

_LEAST_ANSWER_TOKENS = 2  # for one gap between tokens


class Request(NamedTuple):
    number: int
    page_ids: list[int]  # equal ids have equal tokens
    prompt_tokens: int
    answer_tokens: int
    follows: int | None  # the last request that had its deepest shared page

    def prompt(self) -> list[int]:
        def tokens(count: int, key: str) -> list[int]:
            return random.Random(key).choices(range(FIRST_TOKEN, VOCAB_SIZE), k=count)

        pages = [t for page in self.page_ids for t in tokens(LOGICAL_PAGE_TOKENS, f"page {page}")]
        return pages + tokens(self.prompt_tokens - len(pages), f"end {self.number}")


def shrink_factor(turns: Sequence[Turn], most_tokens: int) -> int:
    return ceil_div(max(turn.prompt_tokens for turn in turns), most_tokens)


def requests_of(turns: Sequence[Turn], shrink: int, most_answer_tokens: int) -> list[Request]:
    """Every `shrink` pages of a prompt become one."""
    turns = [turn for turn in turns if turn.prompt_tokens]
    requests: list[Request] = []
    last_user: dict[int, int] = {}  # by page id
    for number, (turn, (runs, _)) in enumerate(zip(turns, prompts_of(turns), strict=True)):
        whole = [first + at for first, length in runs for at in range(length)]
        page_ids = whole[shrink - 1 :: shrink]
        follows = next((last_user[page] for page in reversed(page_ids) if page in last_user), None)
        last_user |= dict.fromkeys(page_ids, number)
        answer_tokens = max(min(turn.output_tokens, most_answer_tokens), _LEAST_ANSWER_TOKENS)
        prompt_tokens = max(turn.prompt_tokens // shrink, 1)
        requests.append(Request(number, page_ids, prompt_tokens, answer_tokens, follows))
    return requests
