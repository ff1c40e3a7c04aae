"""Timing a streamed request, as a client behind a router would see it."""

import http.client
import json
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, Pair, generate_body
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import Server

Target = Server | Pair
# Otherwise decode's first token waits for the second, which is no part of the KV transfer.
STREAM_AT_ONCE = "--disaggregation-decode-first-token-stream=admission"
# Stock's best settings for prefill. Our pair gets them too.
BEST_PREFILL = (
    "SGLANG_ENABLE_DISAGG_PREFILL_CONTINUOUS_INPUT_POLLING=1",
    "SGLANG_DISAGG_PREFILL_POLL_TRANSFERS_WHILE_WAITING=1",
)
BEST_NIXL = f"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS={json.dumps({'split_batch_size': '8'})}"
_SETTLE_S = 0.03  # for the timers that fell due while a server was frozen
# The only way in which stock's HiCache copies on a CPU.
CPU_COPIES = ("--hicache-io-backend=direct", "--hicache-mem-layout=layer_first")


class Streamed(NamedTuple):
    arrivals_ms: list[float]  # of each part of the answer. With MTP a part has several tokens.
    tokens: list[int]
    cached_tokens: int


def stream(target: Target, prompt: Sequence[int], new_tokens: int) -> Streamed:
    """Returns once all of its servers have answered."""
    body = generate_body(prompt, new_tokens=new_tokens) | {"stream": True}
    if isinstance(target, Pair):
        body = target.in_new_room(body)
    text = json.dumps(body).encode()
    with ThreadPoolExecutor(2) as threads:
        began = time.perf_counter()
        replies = list(threads.map(lambda server: _events(server, text), servers_of(target)))
    (_, prefilled), (_, answered) = replies[0][-1], replies[-1][-1]
    arrivals_ms = [(at - began) * 1e3 for at, _ in replies[-1]]
    return Streamed(arrivals_ms, answered["output_ids"], prefilled["meta_info"]["cached_tokens"])


def servers_of(target: Target) -> list[Server]:
    return [target.prefill, target.decode] if isinstance(target, Pair) else [target]


@contextmanager
def alone(target: Target, targets: Sequence[Target]) -> Iterator[Target]:
    """Idle servers spin, and would take cores from the one that is timed."""
    with ExitStack() as thaw:
        others = (each for each in targets if each is not target)
        for server in (server for other in others for server in servers_of(other)):
            thaw.callback(server.send_signal, signal.SIGCONT)
            server.send_signal(signal.SIGSTOP)
        time.sleep(_SETTLE_S)
        yield target


def _events(server: Server, body: bytes) -> list[tuple[float, dict[str, Any]]]:
    connection = http.client.HTTPConnection(server.host, server.port, REQUEST_TIMEOUT_S)
    try:
        with closing(connection):
            connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
            rows = [(time.perf_counter(), row) for row in connection.getresponse() if row.strip()]
    except (OSError, http.client.HTTPException) as error:
        raise server.failure(f"dropped a request ({error})") from None
    if not rows or any(b'"error"' in row or row[:5] != b"data:" for _, row in rows):
        raise RunFailed(f"{server.name} failed a request: {rows[:1]!r:.500}")
    return [(at, json.loads(row[5:])) for at, row in rows if b"{" in row]
