"""What a load from the host tier costs the real model's forward pass, which runs beside it."""

import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.testing.model import ServedModel
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.real.setup import TIME_PREFILL_VARIABLE
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

_NEW_TOKENS = (512, 4096)
_ROUNDS, _WARM_ROUNDS = 9, 2


def measure_forward(
    test_model: ServedModel, tokens: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    say(f"Starting a stock server and ours, for cached prefixes of {tokens:,} tokens")
    with ExitStack() as cleanup:
        servers = [
            cleanup.enter_context(Server(name, folder, [*_words(tokens), *more], test_model))
            for name, more in (("stock-single", ()), ("single", ["--enable-dsv4-pools"]))
        ]
        wait_until_ready(*servers)
        return list(_compare(servers, tokens))


def _words(tokens: int) -> list[str]:
    """The GPU holds one of the two prefixes. Stock copies as in the public recipes."""
    room = tokens + 4 * max(_NEW_TOKENS)
    return [
        *(f"--context-length={room}", f"--max-total-tokens={room}", "--swa-full-tokens-ratio=0.2"),
        *(f"--chunked-prefill-size={max(_NEW_TOKENS)}", "--enable-hierarchical-cache"),
        *("--hicache-ratio=4", "--hicache-io-backend=direct", f"{TIME_PREFILL_VARIABLE}=1"),
    ]


def _compare(servers: Sequence[Server], tokens: int) -> Iterator[Case]:
    rng = random.Random(0)
    prefixes = [random_tokens(tokens, rng) for _ in range(2)]
    for server in servers:
        for prefix in prefixes:
            server.generate(generate_body([*prefix, prefix[0]], new_tokens=1), REQUEST_TIMEOUT_S)
    turn = 0
    for new_tokens in _NEW_TOKENS:
        rounds = []
        for _ in range(_WARM_ROUNDS + _ROUNDS):
            prefix, turn = prefixes[turn % 2], turn + 1
            # The first is loaded from the host, and the second finds it on the GPU.
            prompts = [prefix + random_tokens(new_tokens, rng) for _ in range(2)]
            rounds.append([[_time(s, prompt, tokens) for prompt in prompts] for s in servers])
        for at, where in enumerate(("beside-load", "alone")):
            for figure, name in enumerate(("forward", "ttft")):
                stock, ours = (
                    statistics.median(each[side][at][figure] for each in rounds[_WARM_ROUNDS:])
                    for side in range(2)
                )
                yield Case(f"{name}/{where}/{new_tokens}", "ms", stock, ours, None)


def _time(server: Server, prompt: list[int], cached_tokens: int) -> tuple[float, float]:
    """Of the forward pass on the GPU, and of the whole request, in ms."""
    began = time.perf_counter()
    reply = server.generate(generate_body(prompt, new_tokens=1), REQUEST_TIMEOUT_S)
    request_ms = (time.perf_counter() - began) * 1e3
    if reply["meta_info"]["cached_tokens"] < cached_tokens - LOGICAL_PAGE_TOKENS:
        raise RunFailed(f"{server.name} lost its cached prefix, so there is no load to time")
    return float(re.findall(r"prefill took ([\d.]+) ms", server.log)[-1]), request_ms
