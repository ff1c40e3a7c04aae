"""The first token of a turn whose prefix another server holds, or an earlier run did."""

import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from sgl_dsv4_pools.bench.client import CPU_COPIES, Streamed, stream
from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS as PAGE
from sgl_dsv4_pools.testing.model import ServedModel
from sgl_dsv4_pools.testing.pair import random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

_PREFIXES, _NEW_TOKENS = 3, 2 * PAGE


def measure_moves(
    test_model: ServedModel, tokens: int, folder: Path, say: Callable[[str], None]
) -> list[Case]:
    """Stock computes such a prefix again in both cases, so one time is the baseline of both."""
    rng = random.Random(0)
    words = _words(tokens, isinstance(test_model, Weightless))
    with ExitStack() as cleanup:
        host_dir = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        ours = [*words, "--enable-dsv4-pools", f"--dsv4-pools-host-dir={host_dir}"]

        def start(name: str, flags: Sequence[str]) -> Server:
            return cleanup.enter_context(Server(name, folder, flags, test_model))

        def next_turn(server: Server, prefix: list[int]) -> Streamed:
            """The other servers are not frozen meanwhile, as a neighbour has to answer."""
            return stream(server, prefix + random_tokens(_NEW_TOKENS, rng), new_tokens=1)

        say(f"Starting a stock server and two of ours, for prefixes of {tokens:,} tokens")
        servers = stock, first, second = start("stock", words), start("a", ours), start("b", ours)
        wait_until_ready(*servers)
        prefixes = [random_tokens(tokens, rng) for _ in range(_PREFIXES)]
        warming = random_tokens(tokens // 8, rng)
        for server in servers:
            next_turn(server, warming)
        cold, moved = [], []
        for prefix in prefixes:
            next_turn(first, prefix)
            cold.append(next_turn(stock, prefix))
            moved.append(next_turn(second, prefix))
        say(
            f"Stock took {_median_ms(cold):,.0f} ms, and a neighbour's hit {_median_ms(moved):,.0f}"
        )
        stock.stop()
        second.stop()
        say(f"Restarting one of ours, which took {first.stop_gently():.1f} s to stop")
        wait_until_ready(restarted := start("restarted", ours))
        next_turn(restarted, random_tokens(tokens // 8, rng))
        resumed = [next_turn(restarted, prefix) for prefix in prefixes]
    return [
        Case("neighbour", "ms", _median_ms(cold), _median_ms(moved), _hit(moved, tokens) == 100),
        Case("restart", "ms", _median_ms(cold), _median_ms(resumed), None),
        Case("restart/hits", "%", _hit(cold, tokens), _hit(resumed, tokens), None),
    ]


def _words(tokens: int, is_on_cpu: bool) -> list[str]:
    """The GPU holds two of the prefixes, so the newest is in no host tier."""
    room, chunk = tokens + 8 * PAGE, max(tokens // 32, 4 * PAGE)
    return [
        *(f"--context-length={room}", f"--max-total-tokens={2 * room}"),
        *(f"--chunked-prefill-size={chunk}", f"--swa-full-tokens-ratio={3 * chunk / room:.2f}"),
        *("--enable-hierarchical-cache", "--hicache-write-policy=write_back", "--hicache-ratio=4"),
        *(CPU_COPIES if is_on_cpu else ["--hicache-io-backend=direct"]),
    ]


def _median_ms(replies: Sequence[Streamed]) -> float:
    return statistics.median(reply.arrivals_ms[0] for reply in replies)


def _hit(replies: Sequence[Streamed], tokens: int) -> float:
    return 100 * statistics.mean(reply.cached_tokens for reply in replies) / tokens
