"""Recorded conversations through a stock pair and ours, which take turns."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.bench.client import (
    BEST_NIXL,
    BEST_PREFILL,
    CPU_COPIES,
    STREAM_AT_ONCE,
    Streamed,
    Target,
    alone,
    stream,
)
from sgl_dsv4_pools.bench.intervals import interval
from sgl_dsv4_pools.bench.results import Case, Unit
from sgl_dsv4_pools.bench.trace_prompts import Request
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS as PAGE
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.testing.model import MTP, ServedModel
from sgl_dsv4_pools.testing.pair import Pair, random_tokens
from sgl_dsv4_pools.testing.server import wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

CLIENTS = 4  # under load
CASES = {"one-client": 1, "load": CLIENTS}  # with the clients of each
_ROUNDS, _LEAST_ROUNDS_FOR_INTERVAL = 10, 4
# DeepGEMM builds a kernel for about every 128 rows of a batch, and for smaller steps below that.
WARM_LENGTHS = (8, 24, 48, 96, 192, *range(128, 4097, 128))
_WARM_PREFIX_TOKENS = 9216  # from 8,192 on, the indexer takes another route
_MOST_CHUNK_TOKENS, _LEAST_CHUNK_TOKENS = 4096, 1024  # the first is a DP rank's in the recipes
_CHUNKS_OF_SWA = 5  # with fewer, stock's prefill can stall


class Deployment(NamedTuple):
    """The public agentic recipes' cache settings, scaled down to these requests."""

    test_model: ServedModel
    requests: Sequence[Request]
    conversations: int  # that are live at a time
    our_words: Sequence[str]
    has_decode_cache: bool
    # More for our prefill. The baseline is then the plugin without them, in place of stock SGLang.
    tried_words: Sequence[str] = ()

    def words(self, role: str, is_ours: bool) -> list[str]:
        """Prefill's GPU holds two of the longest prompts, and its host tier one a conversation."""
        has_plugin = is_ours or bool(self.tried_words)
        longest = max(each.prompt_tokens + each.answer_tokens for each in self.requests)
        if not self.is_on_cpu:
            longest = max(longest, _WARM_PREFIX_TOKENS + max(WARM_LENGTHS))
        context = (ceil_div(longest, PAGE) + 2) * PAGE
        chunk = _MOST_CHUNK_TOKENS if context > 8 * _MOST_CHUNK_TOKENS else _LEAST_CHUNK_TOKENS
        swa_tokens = _CHUNKS_OF_SWA * chunk + 2 * PAGE * max(self.conversations, CLIENTS)
        prompts = 2 if role == "prefill" else max(self.conversations, CLIENTS)
        pool = max(prompts * context, 2 * swa_tokens)
        words = [f"--context-length={context}", f"--chunked-prefill-size={chunk}"]
        words += [f"--max-total-tokens={pool}", f"--swa-full-tokens-ratio={swa_tokens / pool:.3f}"]
        if role == "prefill":
            words += [*BEST_PREFILL, "--enable-hierarchical-cache"]
            words += ["--hicache-write-policy=write_back"]
            words += [f"--hicache-ratio={ceil_div(self.conversations * context, pool)}"]
            words += CPU_COPIES if self.is_on_cpu else ["--hicache-io-backend=direct", BEST_NIXL]
            if is_ours:
                words += self.tried_words
        else:
            words.append(STREAM_AT_ONCE)
            if has_plugin and self.has_decode_cache:
                words.append("--disaggregation-decode-enable-radix-cache")
        if not self.is_on_cpu:  # the weightless model has no draft
            words += MTP
        return [*words, "--enable-dsv4-pools", *self.our_words] if has_plugin else words

    @property
    def is_on_cpu(self) -> bool:
        return isinstance(self.test_model, Weightless)


class _Round(NamedTuple):
    """What one pair made of a part of the requests."""

    requests: Sequence[Request]
    replies: list[Streamed]
    seconds: float


def _percentile(values: Sequence[float], percent: int) -> float:
    """By the nearest rank."""
    return sorted(values)[ceil_div(len(values) * percent, 100) - 1]


def _first_tokens_ms(percentile: int, rounds: Sequence[_Round]) -> float:
    times = [reply.arrivals_ms[0] for each in rounds for reply in each.replies]
    return _percentile(times, percentile)


def _gaps_ms(percentile: int, rounds: Sequence[_Round]) -> float:
    replies = (reply for each in rounds for reply in each.replies)
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals_ms)]
    return _percentile(gaps or [0], percentile)


def _requests_a_second(rounds: Sequence[_Round]) -> float:
    return sum(len(each.replies) for each in rounds) / sum(each.seconds for each in rounds)


def _computed_tokens(rounds: Sequence[_Round]) -> float:
    return statistics.mean(
        request.prompt_tokens - reply.cached_tokens
        for each in rounds
        for request, reply in zip(each.requests, each.replies, strict=True)
    )


_FIGURES: dict[str, tuple[Unit, Callable[[Sequence[_Round]], float]]] = {
    "ttft-p50": ("ms", partial(_first_tokens_ms, 50)),
    "ttft-p90": ("ms", partial(_first_tokens_ms, 90)),
    "gap-p50": ("ms", partial(_gaps_ms, 50)),
    "gap-p99": ("ms", partial(_gaps_ms, 99)),
    "throughput": ("requests/s", _requests_a_second),
    "computed": ("tokens/request", _computed_tokens),
}


class Schedule(NamedTuple):
    """Consecutive parts of the requests. Each finds the caches as the one before left them."""

    warm_up: Sequence[Request]
    cases: dict[str, Sequence[Request]]

    @classmethod
    def of(cls, requests: Sequence[Request], warm_up: int, cases: Sequence[str]) -> "Schedule":
        size = (len(requests) - warm_up) // len(cases)
        if size < 1:
            raise ConfigError(
                f"the trace has {len(requests)} requests, which leaves too few after the "
                f"{warm_up} of --warm-up. Lower that."
            )
        starts = zip(cases, count(warm_up, size))
        return cls(requests[:warm_up], {name: requests[at : at + size] for name, at in starts})


def measure_serving(
    backends: Sequence[str],
    deployment: Deployment,
    schedule: Schedule,
    folder: Path,
    say: Callable[[str], None],
) -> list[Case]:
    cases = []
    for backend in backends:
        say(f"Starting the baseline's pair and ours on {backend}")
        with ExitStack() as cleanup:
            bench = _Bench(cleanup, backend, deployment, folder)
            say(f"  warming up, with {len(schedule.warm_up)} requests")
            bench.warm_up(schedule.warm_up)
            for name, requests in schedule.cases.items():
                say(f"  {name}: {len(requests)} requests")
                cases += bench.measure(f"{backend}/{name}", requests, CASES[name])
    return cases


def build_kernels(target: Target) -> None:
    """A batch of a new shape builds a kernel, which takes seconds."""
    rng = random.Random(0)
    prefix = random_tokens(_WARM_PREFIX_TOKENS, rng)

    def extend(length: int) -> None:
        stream(target, prefix + random_tokens(length, rng), new_tokens=2)

    for length in (PAGE, *WARM_LENGTHS):
        extend(length)
    for clients in range(2, CLIENTS + 1):
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(extend, WARM_LENGTHS[: 2 * clients]))


class _Bench:
    def __init__(
        self, cleanup: ExitStack, backend: str, deployment: Deployment, folder: Path
    ) -> None:
        self._deployment = deployment

        def pair(prefix: str, is_ours: bool) -> Pair:
            words = (deployment.words(role, is_ours) for role in ("prefill", "decode"))
            prefill, decode = words
            return Pair(cleanup, folder, backend, prefill, decode, deployment.test_model, prefix)

        self._pairs = pair("stock-", False), pair("", True)
        wait_until_ready(*(server for p in self._pairs for server in (p.prefill, p.decode)))

    def warm_up(self, requests: Sequence[Request]) -> None:
        prompts = [request.prompt() for request in requests]

        def warm(pair: Pair) -> None:
            if not self._deployment.is_on_cpu:
                build_kernels(pair)
                pair.flush()
            _serve(pair, requests, prompts, clients=1)

        with ThreadPoolExecutor(len(self._pairs)) as threads:
            list(threads.map(warm, self._pairs))

    def measure(self, name: str, requests: Sequence[Request], clients: int) -> list[Case]:
        sent_before, unsent_before = self._kv_bytes()
        rounds = self._replay(requests, clients)
        sent, unsent = self._kv_bytes()
        stock, ours = zip(*rounds, strict=True)
        # With MTP the real model's answers depend on the batch, on stock too.
        verified = _answers(stock) == _answers(ours) if self._deployment.is_on_cpu else None
        cases = []
        for figure_name, (unit, figure) in _FIGURES.items():
            figures = figure(stock), figure(ours)
            has_interval = len(rounds) >= _LEAST_ROUNDS_FOR_INTERVAL
            difference = interval(rounds, partial(_difference, figure)) if has_interval else None
            cases.append(Case(f"{name}/{figure_name}", unit, *figures, verified, difference))
        # Stock counts no bytes. It sends those too that our decode already had.
        sent, unsent = sent - sent_before, unsent - unsent_before
        mib = [total / len(requests) / (1 << 20) for total in (sent + unsent, sent)]
        return [*cases, Case(f"{name}/kv-pages-sent", "MiB", mib[0], mib[1], verified)]

    def _kv_bytes(self) -> tuple[float, float]:
        ours = self._pairs[1]
        return (
            ours.prefill.metric("sglang:dsv4_pools_handoff_bytes_total"),
            ours.decode.metric("sglang:dsv4_pools_unsent_bytes_total"),
        )

    def _replay(self, requests: Sequence[Request], clients: int) -> list[tuple[_Round, _Round]]:
        """Stock's and ours for each part of the requests."""
        size, rounds = max(ceil_div(len(requests), _ROUNDS), 2 * clients), []
        for number, start in enumerate(range(0, len(requests), size)):
            part, served = requests[start : start + size], {}
            prompts = [request.prompt() for request in part]
            for side in (0, 1) if number % 2 else (1, 0):
                with alone(pair := self._pairs[side], self._pairs):
                    served[side] = _serve(pair, part, prompts, clients)
            rounds.append((served[0], served[1]))
        return rounds


def _serve(
    pair: Pair, requests: Sequence[Request], prompts: list[list[int]], clients: int
) -> _Round:
    replies: dict[int | None, Future[Streamed]] = {}

    def send(request: Request, prompt: list[int]) -> Streamed:
        if earlier := replies.get(request.follows):  # an agent waits for its last answer
            earlier.result()
        return stream(pair, prompt, request.answer_tokens)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        for request, prompt in zip(requests, prompts, strict=True):
            replies[request.number] = threads.submit(send, request, prompt)
    seconds = time.perf_counter() - began
    return _Round(requests, [reply.result() for reply in replies.values()], seconds)


def _answers(rounds: Sequence[_Round]) -> list[list[int]]:
    return [reply.tokens for each in rounds for reply in each.replies]


def _difference(
    figure: Callable[[Sequence[_Round]], float], rounds: Sequence[tuple[_Round, _Round]]
) -> float:
    stock, ours = zip(*rounds, strict=True)
    return figure(ours) - figure(stock)
