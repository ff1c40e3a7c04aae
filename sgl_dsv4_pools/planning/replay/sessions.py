"""Mooncake lines with a `session_id`, of which each holds only its turn's new tokens.

A client adds them to the session's earlier prompts and answers, as NVIDIA's AIPerf does.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.planning.replay.blocks import KEY_BYTES

SESSION = "session_id"


@dataclass
class Session:
    keys: bytes  # of its pages so far. Other sessions can share only those of its first turn.
    context_tokens: int = 0
    time_s: float = 0

    def grow(self, prompt_tokens: int) -> None:
        """New pages get keys that no other page has."""
        size = prompt_tokens // LOGICAL_PAGE_TOKENS * KEY_BYTES
        self.keys += os.urandom(max(size - len(self.keys), 0))


def holds_new_tokens_only(lines: Iterable[Mapping[str, Any]]) -> bool:
    """A line that holds its whole prompt starts with the same block as an earlier turn."""
    first_blocks: dict[str, set[str]] = {}
    later_turns = whole_prompts = 0
    for line in lines:
        if line.get(SESSION) is None:
            continue
        name, first = str(line[SESSION]), {str(block) for block in (line.get("hash_ids") or [])[:1]}
        if name in first_blocks:
            later_turns += 1
            whole_prompts += bool(first & first_blocks[name])
        first_blocks.setdefault(name, set()).update(first)
    return 2 * whole_prompts < later_turns
