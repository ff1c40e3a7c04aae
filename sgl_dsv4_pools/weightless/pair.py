"""A prefill and a decode server, asked as a router would ask them."""

import itertools
import random
import re
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.weightless.network import free_port
from sgl_dsv4_pools.weightless.process import RunFailed
from sgl_dsv4_pools.weightless.server import Server
from sgl_dsv4_pools.weightless.setup import FIRST_TOKEN, VOCAB_SIZE

ANSWER_TOKENS = 6
REQUEST_TIMEOUT_S = 120
_PAGE_COUNT_FAULT = (
    "the page-count fault: the KV entries are registered with unequal page counts, so NIXL's "
    "descriptors run past the indexer's buffer (NIXL_ERR_NOT_FOUND) and prefill's bootstrap "
    "thread dies. Start both servers with --enable-dsv4-pools."
)


class Answer(NamedTuple):
    tokens: list[int]
    cached_tokens: int


def prompts(seed: int = 0) -> list[list[int]]:
    """Lengths at block and page edges, then conversations in turns, which scatters pages."""
    rng = random.Random(seed)

    def text(length: int) -> list[int]:
        return [rng.randrange(FIRST_TOKEN, VOCAB_SIZE) for _ in range(length)]

    asked = [text(length) for length in (1, 3, 128, 255, 256, 257, 1300)]
    conversations: list[list[int]] = [[], [], []]
    for _, conversation in itertools.product(range(6), conversations):
        conversation += text(rng.randrange(230, 420))
        asked.append(conversation.copy())
    return asked


def generate_body(prompt: Sequence[int]) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_new_tokens": ANSWER_TOKENS, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling}


def cold_answer(server: Server, prompt: Sequence[int]) -> list[int]:
    return server.generate(generate_body(prompt), REQUEST_TIMEOUT_S)["output_ids"]


class Pair:
    """Starts both servers, and has `cleanup` stop them."""

    def __init__(
        self,
        cleanup: ExitStack,
        folder: Path,
        backend: str,
        prefill_words: Sequence[str],
        decode_words: Sequence[str],
        device: str = "cpu",
    ) -> None:
        self.bootstrap_port = free_port()
        self._rooms = itertools.count(1)
        self._cleanup = cleanup
        self._threads = ThreadPoolExecutor(16)
        cleanup.callback(self._threads.shutdown)  # last: stopped servers release the threads
        flags = [
            *("--disaggregation-transfer-backend", backend, "--enable-metrics"),
            *("--disaggregation-bootstrap-port", str(self.bootstrap_port)),
        ]
        self._launch = {
            role: partial(
                Server,
                role,
                folder,
                ["--disaggregation-mode", role, *flags, *words],
                device,
                backend,
            )
            for role, words in (("prefill", prefill_words), ("decode", decode_words))
        }
        self.prefill, self.decode = self.restart("prefill"), self.restart("decode")

    def restart(self, role: str) -> Server:
        """Start a server in place of one that has been stopped."""
        server = self._launch[role]()
        self._cleanup.callback(server.stop)
        setattr(self, role, server)
        return server

    def submit(
        self, body: dict[str, Any], timeout_s: float = REQUEST_TIMEOUT_S
    ) -> list[Future[dict[str, Any]]]:
        """Prefill's reply and decode's."""
        body = body | {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": self.bootstrap_port,
            "bootstrap_room": next(self._rooms),
        }
        servers = (self.prefill, self.decode)
        return [self._threads.submit(server.generate, body, timeout_s) for server in servers]

    def ask(self, prompt: Sequence[int]) -> Answer:
        prefill, decode = self.submit(generate_body(prompt))
        while True:
            done, pending = wait((prefill, decode), timeout=1, return_when=FIRST_EXCEPTION)
            if any(reply.exception() for reply in done) or pending:
                self._raise_if_a_thread_died()
            for reply in sorted(done, key=lambda reply: reply is prefill):
                reply.result()
            if not pending:
                cached = prefill.result()["meta_info"]["cached_tokens"]
                return Answer(decode.result()["output_ids"], cached)

    def _raise_if_a_thread_died(self) -> None:
        """Such a server stays healthy and never answers, so only its log tells."""
        for server in (self.prefill, self.decode):
            log = server.log
            if "NIXL_ERR_NOT_FOUND" in log and "prep_xfer_dlist" in log:
                raise RunFailed(_PAGE_COUNT_FAULT)
            if re.search(r"^Exception in thread[\s\S]*^[\w.]+(Error|Exception)", log, re.M):
                raise server.failure("lost a thread")
