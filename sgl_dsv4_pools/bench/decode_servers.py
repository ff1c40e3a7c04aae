"""How soon a request's next token comes, from a stock pair of servers and from ours."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import requests

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.config.features import DECODE_RADIX
from sgl_dsv4_pools.testing.judge import Judge
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, Pair, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import wait_until_ready

_TURNS, _TURN_TOKENS, _RETRACTIONS = 9, 512, 5
_STEPS_APART = 40  # of forced retractions
_FORCED = ("SGLANG_TEST_RETRACT=1", f"SGLANG_TEST_RETRACT_INTERVAL={_STEPS_APART}")


def measure_waits(
    judge: Judge, tokens: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    times = []
    for ours in (False, True):
        say(f"Starting {'our' if ours else 'a stock'} pair, for prompts of {tokens:,} tokens")
        with _pair(judge, tokens, folder, ours) as pair:
            rng = random.Random(0)
            prompt = random_tokens(tokens, rng)
            times.append(
                (_resume_ms(pair, prompt, random_tokens(300, rng)), _turn_ms(pair, prompt, rng))
            )
    names = (f"resume/{tokens >> 10}k", "ttft/turn")
    return [
        Case(name, "ms", stock, our, None) for name, stock, our in zip(names, *times, strict=True)
    ]


@contextmanager
def _pair(judge: Judge, tokens: int, folder: Path, ours: bool) -> Iterator[Pair]:
    longest = tokens + 2 * _TURNS * _TURN_TOKENS
    words = [f"--context-length={longest}", f"--max-total-tokens={3 * longest}"]
    words += ["--enable-dsv4-pools"] * ours
    with ExitStack() as cleanup:
        decode = [*words, *_FORCED, *[DECODE_RADIX] * ours]
        pair = Pair(cleanup, folder, "nixl", words, decode, judge, "stock-" * (not ours))
        wait_until_ready(pair.prefill, pair.decode)
        yield pair


def _turn_ms(pair: Pair, prompt: list[int], rng: random.Random) -> float:
    times = []
    for _ in range(_TURNS):
        prompt = prompt + random_tokens(_TURN_TOKENS, rng)
        began = time.perf_counter()
        pair.replies(generate_body(prompt, new_tokens=2))
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def _resume_ms(pair: Pair, prompt: Sequence[int], neighbour: Sequence[int]) -> float:
    """SGLang retracts the younger of two requests. Prefill still has the prompt in its cache."""
    pair.replies(generate_body(prompt))
    with ThreadPoolExecutor(1) as thread:
        older = _stream(pair, neighbour, 4096, "older")
        next(older)
        draining = thread.submit(list, older)
        arrivals = list(_stream(pair, prompt, _STEPS_APART * (_RETRACTIONS + 1), "younger"))
        pair.decode.request("POST", "/abort_request", json.dumps({"rid": "older"}))
        draining.exception()
    gaps = sorted(later - earlier for (earlier, _), (later, _) in pairwise(arrivals))
    if not (count := arrivals[-1][1]):
        raise RunFailed("decode retracted no request, so there is no wait to measure")
    return statistics.median(gaps[-count:]) * 1e3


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
