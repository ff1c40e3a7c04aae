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


def holds_new_tokens_only(lines: Iterable[Mapping[str, Any]], notes: list[str]) -> bool:
    """`notes` gets what was assumed, unless the block ids prove it."""
    first_blocks: dict[str, set[str]] = {}
    later_turns = continued = recorded = 0
    for line in lines:
        if line.get(SESSION) is None:
            continue
        name, first = str(line[SESSION]), {str(block) for block in (line.get("hash_ids") or [])[:1]}
        if name in first_blocks:
            later_turns += 1
            if first & first_blocks[name]:
                continued += 1
            elif first and line.get("timestamp") is not None and line.get("delay") is None:
                recorded += 1  # a turn that builds on an answer waits for it, and so has a delay
        first_blocks.setdefault(name, set()).update(first)
    if 2 * continued >= later_turns:
        return False
    if 2 * (continued + recorded) >= later_turns:
        notes.append(
            f"Each line with a {SESSION} is taken to hold its whole prompt, as it has a timestamp "
            "and hash_ids. If later turns hold only their new tokens, give them a delay."
        )
        return False
    notes.append(
        f"Each line with a {SESSION} is taken to hold only its turn's new tokens, which follow "
        "the session's earlier prompts and answers. If the lines hold whole prompts, remove "
        f"{SESSION} and give each its hash_ids."
    )
    return True
