"""Servers under the real test model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from sgl_dsv4_pools.testing.real.reference import real_prompts, repeatable_answers
from support.servers import start

PROMPTS = real_prompts()


def ask_all(pair, asked=PROMPTS):
    return [pair.ask(prompt, logprobs=True) for prompt in asked]


def with_stock(cleanup, folder, real_model, work, prefill=(), decode=(), backend="mooncake"):
    """A future of `work(pair)` on a stock pair, which stops once that is done."""

    def run():
        with ExitStack() as stop:
            return work(start(stop, folder, backend, prefill, decode, real_model, "stock-"))

    return cleanup.enter_context(ThreadPoolExecutor(1)).submit(run)


def stock_answers(cleanup, folder, real_model, prefill=(), decode=()):
    """The answers to `PROMPTS`, and then to each of them again, now that all are cached."""

    def twice(pair):
        return repeatable_answers(pair, PROMPTS), ask_all(pair)

    return with_stock(cleanup, folder, real_model, twice, prefill, decode)


def differing(ours, stock):
    """Shorter to read than two lists of logprobs."""
    pairs = enumerate(zip(ours, stock, strict=True))
    return [
        (at, a.cached_tokens, b.cached_tokens, a.tokens == b.tokens)
        for at, (a, b) in pairs
        if a != b
    ]
