"""A prefill and a decode server, asked as a router would ask them."""

import copy
import itertools
import random
import re
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.testing.model import FIRST_TOKEN, VOCAB_SIZE, ServedModel
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import ON_CPU, Server

ANSWER_TOKENS = 6
REQUEST_TIMEOUT_S = 300  # a first request may build kernels
_PAGE_COUNT_FAULT = (
    "the page-count fault: the KV entries are registered with unequal page counts, so NIXL's "
    "descriptors run past the indexer's buffer (NIXL_ERR_NOT_FOUND) and prefill's bootstrap "
    "thread dies. Start both servers with --enable-dsv4-pools."
)


class Answer(NamedTuple):
    tokens: list[int]
    cached_tokens: int
    logprobs: list[float]  # of each token's likeliest few, where they were asked for

    @classmethod
    def of(cls, prefill: dict[str, Any], decode: dict[str, Any]) -> "Answer":
        """From the two servers' replies. A single server's is both."""
        steps = decode["meta_info"].get("output_top_logprobs") or ()
        logprobs = [logprob for step in steps for logprob, *_ in step]
        return cls(decode["output_ids"], prefill["meta_info"]["cached_tokens"], logprobs)


def random_tokens(length: int, rng: random.Random) -> list[int]:
    return [rng.randrange(FIRST_TOKEN, VOCAB_SIZE) for _ in range(length)]


def prompts(seed: int = 0) -> list[list[int]]:
    """Lengths at block and page edges, then conversations in turns, which scatters pages."""
    rng = random.Random(seed)
    asked = [random_tokens(length, rng) for length in (1, 3, 128, 255, 256, 257, 1300)]
    conversations: list[list[int]] = [[], [], []]
    for _, conversation in itertools.product(range(6), conversations):
        conversation += random_tokens(rng.randrange(230, 420), rng)
        asked.append(conversation.copy())
    return asked


def generate_body(
    prompt: Sequence[int], logprobs: bool = False, new_tokens: int = ANSWER_TOKENS
) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    more = {"return_logprob": True, "top_logprobs_num": 4} if logprobs else {}
    return {"input_ids": prompt, "sampling_params": sampling, **more}


def cold_answer(server: Server, prompt: Sequence[int]) -> list[int]:
    return server.generate(generate_body(prompt), REQUEST_TIMEOUT_S)["output_ids"]


class Pair:
    """Starts both servers, and has `cleanup` stop them. `prefix` tells two pairs' logs apart."""

    def __init__(
        self,
        cleanup: ExitStack,
        folder: Path,
        backend: str,
        prefill_words: Sequence[str],
        decode_words: Sequence[str],
        test_model: ServedModel = ON_CPU,
        prefix: str = "",
    ) -> None:
        self.bootstrap_port = free_port()
        self._rooms = itertools.count(1)
        self._cleanup, self._place = cleanup, (folder, test_model, backend)
        self._threads = ThreadPoolExecutor(64)
        cleanup.callback(self._threads.shutdown)  # last: stopped servers release the threads
        self._launch = {
            role: self._launcher(prefix + role, role, words)
            for role, words in (("prefill", prefill_words), ("decode", decode_words))
        }
        self.prefill, self.decode = self.restart("prefill"), self.restart("decode")

    def with_prefill(self, name: str, words: Sequence[str]) -> "Pair":
        """Start another prefill for the same decode."""
        other = copy.copy(self)
        other.bootstrap_port = free_port()
        other._launch = {"prefill": other._launcher(name, "prefill", words)}
        other.restart("prefill")
        return other

    def _launcher(self, name: str, role: str, words: Sequence[str]) -> Callable[[], Server]:
        folder, test_model, backend = self._place
        flags = [
            *("--disaggregation-mode", role, "--disaggregation-transfer-backend", backend),
            *("--disaggregation-bootstrap-port", str(self.bootstrap_port), "--enable-metrics"),
        ]
        return partial(Server, name, folder, [*flags, *words], test_model, backend)

    def restart(self, role: str) -> Server:
        """Start a server in place of one that has been stopped."""
        server = self._cleanup.enter_context(self._launch[role]())
        setattr(self, role, server)
        return server

    def in_new_room(self, body: dict[str, Any]) -> dict[str, Any]:
        where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
        return body | where | {"bootstrap_room": next(self._rooms)}

    def submit(
        self, body: dict[str, Any], timeout_s: float = REQUEST_TIMEOUT_S
    ) -> list[Future[dict[str, Any]]]:
        """Prefill's reply and decode's."""
        body = self.in_new_room(body)
        servers = (self.prefill, self.decode)
        return [self._threads.submit(server.generate, body, timeout_s) for server in servers]

    def ask(self, prompt: Sequence[int], logprobs: bool = False) -> Answer:
        return Answer.of(*self.replies(generate_body(prompt, logprobs)))

    def replies(self, body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        prefill, decode = self.submit(body)
        while True:
            done, pending = wait((prefill, decode), timeout=1, return_when=FIRST_EXCEPTION)
            if prefill in done and prefill.exception():  # a stock one does not know decode's cause
                done, pending = wait((prefill, decode), timeout=2)
            if any(reply.exception() for reply in done) or pending:
                self._raise_if_a_thread_died()
            for reply in sorted(done, key=lambda reply: reply is prefill):
                reply.result()
            if not pending:
                return prefill.result(), decode.result()

    def flush(self) -> None:
        """Empty prefill's prefix cache, once it has let go of its last request."""
        self.prefill.request("POST", "/flush_cache?timeout=20")

    def _raise_if_a_thread_died(self) -> None:
        """Such a server stays healthy and never answers, so only its log tells."""
        for server in (self.prefill, self.decode):
            log = server.log
            if "NIXL_ERR_NOT_FOUND" in log and "prep_xfer_dlist" in log:
                raise RunFailed(_PAGE_COUNT_FAULT)
            if re.search(r"^Exception in thread[\s\S]*^[\w.]+(Error|Exception)", log, re.M):
                raise server.failure("lost a thread")
