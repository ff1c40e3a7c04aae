"""What stock SGLang answers under the real model, given the same chunks, batches and hits."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from sgl_dsv4_pools.config.features import DECODE_RADIX, KV_CHECKSUM
from sgl_dsv4_pools.testing.pair import Answer, Pair, generate_body, prompts, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed

_HOST_TIER = ("--enable-hierarchical-cache", "--enable-hicache", "--hicache-")
_POOL_SIZES = ("--max-total-tokens", "--swa-full-tokens-ratio")
_OURS: tuple[str, ...] = (
    "--enable-dsv4-pools",
    "--dsv4-pools-",
    "SGLANG_ENABLE_DSV4_POOLS",
    "SGLANG_DSV4_POOLS_",
)
_OURS += (DECODE_RADIX, KV_CHECKSUM, "SGLANG_TEST_RETRACT")  # stock refuses, or computes again
DRAFTED_TOKENS = 64
# These end just past a page, so their answers read a hit's SWA page. V4.1's decoder replay computes
# that page again, and for these in the same chunk as before. Otherwise its bits would depend on
# whether the earlier copy is still on the GPU, with stock's HiCache too.
_DRAFTED_LENGTHS = (257, 262, 530, 1300)


class Drafted(NamedTuple):
    """Wrong bytes in a draft's cache change no token, only how many are accepted at once."""

    answer: Answer
    verify_steps: int  # 0 without a draft

    @classmethod
    def of(cls, prefill: dict[str, Any], decode: dict[str, Any]) -> "Drafted":
        return cls(Answer.of(prefill, decode), decode["meta_info"].get("spec_verify_ct", 0))


def real_prompts() -> list[list[int]]:
    """The usual ones, and a conversation past 2,048 tokens, where the indexer has to choose."""
    longest = random_tokens(3700, random.Random(1))
    return [*prompts(), longest[:2300], longest[:3070], longest]


def stock_words(words: Sequence[str]) -> list[str]:
    """`words` for the stock server. What ours keeps in a host tier, it keeps on the GPU."""
    has_tier = any(word.startswith(_HOST_TIER) for word in words)
    dropped = (*_OURS, *_HOST_TIER, *_POOL_SIZES) if has_tier else _OURS
    kept, keeping = [], True
    for word in words:
        if word.startswith("--") or (word[:1].isupper() and "=" in word):
            keeping = not word.startswith(dropped)
        kept += [word] * keeping
    return kept


def repeatable_answers(stock: Pair, asked: Sequence[Sequence[int]]) -> list[Answer]:
    """Stock is held against itself first: a difference from it means nothing otherwise."""
    first = [stock.ask(prompt, logprobs=True) for prompt in asked]
    logprobs = [logprob for answer in first for logprob in answer.logprobs or [math.nan]]
    if not all(isinstance(logprob, float) and math.isfinite(logprob) for logprob in logprobs):
        raise RunFailed("stock SGLang's logprobs are not finite. Check the weights.")
    stock.flush()
    if changed := sum(stock.ask(p, logprobs=True) != a for p, a in zip(asked, first, strict=True)):
        raise RunFailed(
            f"stock SGLang does not repeat {changed} of its own {len(asked)} answers with these "
            "flags, so nothing can be held against it. Drop those that choose other kernels."
        )
    return first


def drafted_answers(pair: Pair) -> list[Drafted]:
    """Long answers to some of `real_prompts`, after all of those have been asked."""
    asked = [prompt for prompt in real_prompts() if len(prompt) in _DRAFTED_LENGTHS]
    return [Drafted.of(*pair.replies(generate_body(p, True, DRAFTED_TOKENS))) for p in asked]


def accept_length(drafted: Sequence[Drafted]) -> float:
    """Tokens a verify step. An answer's first token is prefill's."""
    return sum(len(d.answer.tokens) - 1 for d in drafted) / sum(d.verify_steps for d in drafted)
