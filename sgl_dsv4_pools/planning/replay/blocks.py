"""A trace's block ids, as one key for each whole page of a prompt."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div

KEY_BYTES = 8
MAX_BLOCK_TOKENS = 1 << 16
# With this many ids, tokens over ids is close to the block's size, and sizes near it are tried.
_ENOUGH_IDS, _NEAR = 16, 64


def block_tokens(counts: Sequence[tuple[int, int]], usual: int) -> int:
    """The size that explains the most of these (tokens, ids), with or without a last part block."""
    tokens, ids = max(counts, key=lambda count: count[1], default=(0, 0))
    middle = tokens // max(ids, 1)
    near = range(max(middle - _NEAR, 1), middle + _NEAR + 1) if ids >= _ENOUGH_IDS else ()
    sizes = {usual, *near, *(1 << n for n in range(MAX_BLOCK_TOKENS.bit_length()))}

    def merit(size: int) -> tuple[int, bool, int]:
        fits = sum(tokens // size <= ids <= ceil_div(tokens, size) for tokens, ids in counts)
        return fits, size == usual, size & -size

    best = max(sizes, key=merit)
    # Where ids go on into the output, no size fits well, and the usual one is left to be checked.
    return best if 2 * merit(best)[0] >= len(counts) else usual


def page_keys(ids: list[Any], prompt: int, output: int, block: int, place: str) -> bytes:
    """A part-filled block's id changes as it fills, so only whole blocks count."""
    if not prompt // block - 1 <= len(ids) <= (prompt + output) // block + 1:
        raise ConfigError(
            f"{place}: {len(ids):,} hash_ids for {prompt:,} tokens. Give one for each {block}, "
            'or state "block_size" beside them.'
        )
    whole = ids[: prompt // block]
    try:
        packed = array("Q", whole).tobytes()
    except (TypeError, OverflowError):
        packed = array("Q", (_block_id(value, place) for value in whole)).tobytes()
    pages = len(whole) * block // LOGICAL_PAGE_TOKENS
    spans = _spans(block, 1 << pages.bit_length())[:pages]
    return array("q", map(hash, map(packed.__getitem__, spans))).tobytes()


@lru_cache(maxsize=64)
def _spans(block: int, pages: int) -> list[slice]:
    """For each page, the bytes of the ids whose blocks it overlaps."""
    starts = range(0, pages * LOGICAL_PAGE_TOKENS, LOGICAL_PAGE_TOKENS)
    return [
        slice(at // block * KEY_BYTES, ceil_div(at + LOGICAL_PAGE_TOKENS, block) * KEY_BYTES)
        for at in starts
    ]


def _block_id(value: Any, place: str) -> int:
    if not isinstance(value, int | float | str):
        raise ConfigError(f"{place}: hash_ids must be numbers or text, got {repr(value)[:40]}")
    try:
        return int(value) % (1 << 64)
    except (ValueError, OverflowError):
        return hash(value) % (1 << 64)
