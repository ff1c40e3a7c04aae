"""How soon a request's next token comes, from a stock pair of servers and from ours."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import requests

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.config.features import DECODE_RADIX
from sgl_dsv4_pools.testing.model import ServedModel
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, Pair, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import wait_until_ready

_ON = "--enable-dsv4-pools"
_SWA_TOKENS = 32768  # so that four servers fit on one GPU
_WARM_TOKENS = 2048
_TURNS, _TURN_TOKENS, _RETRACTIONS = 9, 512, 9
_STEPS_APART = 40  # of forced retractions
_FORCED = ("SGLANG_TEST_RETRACT=1", f"SGLANG_TEST_RETRACT_INTERVAL={_STEPS_APART}")


def measure_waits(
    test_model: ServedModel, tokens: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    say(f"Starting a stock pair and ours, for prompts of {tokens:,} tokens")
    times = []
    with ExitStack() as cleanup:
        pairs = [_pair(cleanup, test_model, tokens, folder, ours) for ours in (False, True)]
        wait_until_ready(*(server for pair in pairs for server in (pair.prefill, pair.decode)))
        rng = random.Random(0)
        prompt, short, neighbour = (random_tokens(n, rng) for n in (tokens, _WARM_TOKENS, 300))

        def warm(pair: Pair) -> None:
            """Each length that prefill computes again may build a kernel."""
            pair.replies(generate_body(short))
            _retraction_ms(pair, short, neighbour)
            pair.replies(generate_body(prompt))

        with ThreadPoolExecutor(len(pairs)) as threads:
            list(threads.map(warm, pairs))
        for pair in pairs:
            times.append(_retraction_ms(pair, prompt, neighbour))
            say(f"Resumed after {times[-1][0]:.0f} ms; its neighbour waited {times[-1][1]:.0f} ms")
        turns = [_turn_ms(pair, prompt, random.Random(1)) for pair in pairs]
    names = (f"resume/{tokens >> 10}k", "neighbour-stall", "ttft/turn")
    figures = (*zip(*times, strict=True), turns)
    return [
        Case(name, "ms", stock, ours, None)
        for name, (stock, ours) in zip(names, figures, strict=True)
    ]


def _pair(
    cleanup: ExitStack, test_model: ServedModel, tokens: int, folder: Path, ours: bool
) -> Pair:
    longest = tokens + 2 * _TURNS * _TURN_TOKENS
    words = [f"--context-length={longest}", f"--max-total-tokens={3 * longest}"]
    words.append(f"--swa-full-tokens-ratio={min(_SWA_TOKENS / (3 * longest), 0.5):.2f}")
    words.append(f"--chunked-prefill-size={max(tokens // 32, 1024)}")
    prefill, decode, prefix = words, [*words, *_FORCED], "stock-"
    if ours:
        prefill, decode, prefix = [*prefill, _ON], [*decode, _ON, DECODE_RADIX], ""
    return Pair(cleanup, folder, "nixl", prefill, decode, test_model, prefix)


def _turn_ms(pair: Pair, prompt: list[int], rng: random.Random) -> float:
    times = []
    for _ in range(_TURNS):
        prompt = prompt + random_tokens(_TURN_TOKENS, rng)
        began = time.perf_counter()
        pair.replies(generate_body(prompt, new_tokens=2))
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def _retraction_ms(
    pair: Pair, prompt: Sequence[int], neighbour: Sequence[int]
) -> tuple[float, float]:
    """The retracted request's wait, and its neighbour's longest gap between two tokens meanwhile.

    SGLang retracts the younger of two requests. Prefill still has the prompt in its cache.
    """
    older_id, younger_id = (f"{age}-{len(prompt)}-" for age in ("older", "younger"))
    with ThreadPoolExecutor(1) as thread:
        older = _stream(pair, neighbour, 4096, older_id)
        next(older)
        beside: list[float] = []
        draining = thread.submit(beside.extend, (when for when, _ in older))
        arrivals = list(_stream(pair, prompt, _STEPS_APART * (_RETRACTIONS + 1), younger_id))
        pair.decode.request("POST", "/abort_request", json.dumps({"rid": older_id}))
        draining.exception()
    if not (count := arrivals[-1][1]):
        raise RunFailed("decode retracted no request, so there is no wait to measure")
    waits = sorted(pairwise(when for when, _ in arrivals), key=lambda ends: ends[1] - ends[0])
    waits = waits[-count:]
    stalls = (
        max((b - a for a, b in pairwise(beside) if a < until and b > since), default=until - since)
        for since, until in waits
    )
    resume_s = statistics.median(until - since for since, until in waits)
    return resume_s * 1e3, statistics.median(stalls) * 1e3


def _stream(
    pair: Pair, prompt: Sequence[int], tokens: int, rid: str
) -> Iterator[tuple[float, int]]:
    """When each token came, and the request's retractions so far."""
    body = pair.in_new_room(generate_body(prompt, new_tokens=tokens) | {"rid": rid})
    with ThreadPoolExecutor(1) as thread, requests.Session() as session:
        thread.submit(pair.prefill.generate, body, REQUEST_TIMEOUT_S)
        session.trust_env = False
        url = f"http://127.0.0.1:{pair.decode.port}/generate"
        reply = session.post(
            url, json=body | {"stream": True}, stream=True, timeout=REQUEST_TIMEOUT_S
        )
        for line in reply.iter_lines():
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    raise RunFailed(f"decode failed a request: {event['error']}")
                yield time.perf_counter(), event["meta_info"].get("num_retractions", 0)
