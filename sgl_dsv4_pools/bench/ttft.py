"""What a pair of servers adds to a single server's time to the first token, stock's and ours."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.bench.client import (
    BEST_NIXL,
    BEST_PREFILL,
    CPU_COPIES,
    STREAM_AT_ONCE,
    Target,
    alone,
    stream,
)
from sgl_dsv4_pools.bench.intervals import interval
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS as PAGE
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.testing.model import ServedModel
from sgl_dsv4_pools.testing.pair import Pair, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

CASES = ("cached", "throughput", "host", "cold")  # in this order: the last two evict
DEFAULT_ROUNDS = 100
_NEW_TOKENS, _TURN_TOKENS = 2 * PAGE, 5 * PAGE  # an aged pool's runs are about five pages long
_WARM_ROUNDS, _LEAST_ROUNDS, _LOOK_EVERY = 2, 15, 5
_CLIENTS, _LOAD_REQUESTS, _LEAST_LOADS = 4, 12, 6
_LOAD_TAKES_ROUNDS = 5  # about as long as this many rounds of another case


class Setup(NamedTuple):
    test_model: ServedModel
    tokens: int  # of a cached prefix; a cold prompt has a sixteenth
    cases: Sequence[str]
    most_rounds: int
    our_words: Sequence[str]
    folder: Path
    say: Callable[[str], None]

    def words(self, role: str) -> list[str]:
        """Prefill's GPU holds one prefix, so two that take turns come from its host tier."""
        room = self.tokens + max(self.tokens // 16, 8 * PAGE) + 4 * PAGE
        chunk = max(self.tokens // 32, 4 * PAGE)
        words = [f"--context-length={room}", f"--chunked-prefill-size={chunk}"]
        if role == "decode":
            words += [f"--max-total-tokens={_CLIENTS * room}", "--swa-full-tokens-ratio=0.1"]
            return [*words, STREAM_AT_ONCE]
        words += [f"--max-total-tokens={room}", f"--swa-full-tokens-ratio={5 * chunk / room:.2f}"]
        is_on_cpu = isinstance(self.test_model, Weightless)
        if role == "prefill":
            words += BEST_PREFILL if is_on_cpu else (*BEST_PREFILL, BEST_NIXL)
        if "host" in self.cases:
            words += ["--enable-hierarchical-cache", "--hicache-ratio=4"]
            if is_on_cpu:
                words += CPU_COPIES
        return words


def measure_ttft(backends: Sequence[str], setup: Setup) -> list[Case]:
    cases = []
    for backend in backends:
        setup.say(f"Starting a single server, a stock pair and ours on {backend}")
        with ExitStack() as cleanup:
            bench = _Bench(cleanup, backend, setup)
            cases += [bench.measure(name) for name in CASES if name in setup.cases]
    return cases


class _Bench:
    def __init__(self, cleanup: ExitStack, backend: str, setup: Setup) -> None:
        self._backend, self._setup, self._rng = backend, setup, random.Random(0)
        self._threads = cleanup.enter_context(ThreadPoolExecutor(8))
        folder, test_model = setup.folder, setup.test_model
        single = cleanup.enter_context(Server("single", folder, setup.words("single"), test_model))

        def pair(prefix: str, more: Sequence[str]) -> Pair:
            prefill, decode = ([*setup.words(role), *more] for role in ("prefill", "decode"))
            return Pair(cleanup, folder, backend, prefill, decode, test_model, prefix)

        pairs = pair("stock-", ()), pair("", ["--enable-dsv4-pools", *setup.our_words])
        wait_until_ready(single, *(server for p in pairs for server in (p.prefill, p.decode)))
        self._targets: list[Target] = [single, *pairs]
        self._prefix = random_tokens(setup.tokens, self._rng)
        setup.say(f"Caching {setup.tokens:,} tokens, turn by turn")
        self._on_all(self._cache_scattered)

    def measure(self, case: str) -> Case:
        tokens = self._setup.tokens
        if case == "throughput":
            return self._throughput()
        if case == "cold":
            cold = (random_tokens(tokens // 16, self._rng) for _ in count())
            return self._added(f"cold-{tokens / 16384:g}k", cold, 0)
        prefixes = [self._prefix]
        if case == "host":
            prefixes.append(random_tokens(tokens, self._rng))
            self._on_all(lambda target: _first_token(target, [*prefixes[1], *prefixes[1][:9]]))
        return self._added(f"{case}-{tokens >> 10}k", self._continued(prefixes), tokens - PAGE)

    def _on_all(self, work: Callable[[Target], object]) -> None:
        list(self._threads.map(work, self._targets))

    def _only(self, at: int) -> AbstractContextManager[Target]:
        return alone(self._targets[at], self._targets)

    def _cache_scattered(self, target: Target) -> None:
        """Another prompt takes a page between any two turns."""
        rng, tokens = random.Random(1), len(self._prefix)
        for end in range(_TURN_TOKENS, tokens, _TURN_TOKENS) if isinstance(target, Pair) else ():
            other = self._threads.submit(_first_token, target, random_tokens(PAGE + 1, rng))
            _first_token(target, self._prefix[: end + 1])
            other.result()
        _first_token(target, [*self._prefix, *self._prefix[:9]])

    def _continued(self, prefixes: Sequence[list[int]]) -> Iterator[list[int]]:
        return (prefix + random_tokens(_NEW_TOKENS, self._rng) for prefix in cycle(prefixes))

    def _added(self, name: str, prompts: Iterator[list[int]], cached: int) -> Case:
        """Until the interval says whether ours adds less than stock, and less than half."""
        rounds: list[list[float]] = []
        as_planned = True
        for number in range(-_WARM_ROUNDS, self._setup.most_rounds):
            prompt, results = next(prompts), {}
            for at in self._rng.sample(range(3), 3):  # so that none always follows another
                with self._only(at) as target:
                    results[at] = _first_token(target, prompt)
            if number < 0:
                continue
            rounds.append([results[at][0] for at in range(3)])
            as_planned &= all(hit >= cached for _, hit in results.values())
            if len(rounds) >= _LEAST_ROUNDS and not len(rounds) % _LOOK_EVERY:
                gaps = (interval(rounds, _beyond(share)) for share in (1, 0.5))
                if all(low > 0 or high < 0 for low, high in gaps):
                    break
        name = f"{self._backend}/{name}"
        stock, ours = (
            "{:.1f} to {:.1f}".format(*interval(rounds, lambda r, at=at: _median_added(r, at)))  # type: ignore[misc]
            for at in (1, 2)
        )
        self._setup.say(
            f"  {name}: {len(rounds)} rounds. A single server takes "
            f"{statistics.median(r[0] for r in rounds):.0f} ms. At 95%, stock adds {stock}, "
            f"and ours {ours}"
        )
        return Case(name, "ms", _median_added(rounds, 1), _median_added(rounds, 2), as_planned)

    def _throughput(self) -> Case:
        """Until the interval says which pair serves more."""
        rounds: list[list[float]] = []
        prompts = self._continued([self._prefix])
        for number in range(ceil_div(self._setup.most_rounds, _LOAD_TAKES_ROUNDS)):
            load = [next(prompts) for _ in range(_LOAD_REQUESTS)]
            rates = {side: self._rate(1 + side, load) for side in (number % 2, 1 - number % 2)}
            rounds.append([rates[0], rates[1]])
            low, high = interval(rounds, lambda some: statistics.median(b / a for a, b in some))
            if len(rounds) >= _LEAST_LOADS and not low <= 1 <= high:
                break
        name = f"{self._backend}/throughput"
        self._setup.say(
            f"  {name}: {len(rounds)} rounds. At 95%, ours is {low:.2f} to {high:.2f} times stock's"
        )
        stock, ours = map(statistics.median, zip(*rounds, strict=True))
        return Case(name, "requests/s", stock, ours, None)

    def _rate(self, at: int, load: Sequence[list[int]]) -> float:
        with ThreadPoolExecutor(_CLIENTS) as clients, self._only(at) as target:
            began = time.perf_counter()
            list(clients.map(_first_token, [target] * len(load), load))
            return len(load) / (time.perf_counter() - began)


def _median_added(rounds: Sequence[Sequence[float]], at: int) -> float:
    return statistics.median(times[at] - times[0] for times in rounds)


def _beyond(share: float) -> Callable[[Sequence[Sequence[float]]], float]:
    return lambda rounds: _median_added(rounds, 2) - share * _median_added(rounds, 1)


def _first_token(target: Target, prompt: Sequence[int]) -> tuple[float, int]:
    """The ms until it came, and the tokens that were cached. Returns once the servers are idle."""
    reply = stream(target, prompt, new_tokens=2)
    return reply.arrivals_ms[0], reply.cached_tokens
