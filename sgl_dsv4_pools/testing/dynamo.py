"""A pair under Dynamo: its frontend and two workers, which find each other through files."""

import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.testing.model import VOCAB_SIZE, ServedModel
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.pair import ANSWER_TOKENS, REQUEST_TIMEOUT_S, Answer
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import Server, WebProcess

_MODEL = "dsv4"
_ROUTING_S = 60
_WORKER_HOSTS = {"prefill": "127.0.0.2", "decode": "127.0.0.3"}
_HOSTS = ("SYSTEM", "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE")


class Worker(Server):
    """As in a cluster, each worker has an address of its own, and all have one system port."""

    def __init__(
        self,
        role: str,
        folder: Path,
        words: Sequence[str],
        test_model: ServedModel,
        backend: str,
        system_port: int,
    ):
        host, launcher = _WORKER_HOSTS[role], (sys.executable, "-m", "dynamo.sglang")
        settings = [f"{name}={text}" for name, text in _variables(folder, host).items()]
        words = [*settings, f"DYN_SYSTEM_PORT={system_port}", *as_variables(words)]
        super().__init__(role, folder, words, test_model, backend, launcher)
        self.host, self.port = host, system_port  # Dynamo serves the metrics, and SGLang no HTTP

    def is_ready(self) -> bool:
        if not self.is_running:
            raise self.failure("did not start")
        return "registration succeeded" in self.log or "Successfully registered" in self.log


class DynamoPair:
    def __init__(
        self,
        cleanup: ExitStack,
        folder: Path,
        backend: str,
        prefill_words: Sequence[str],
        decode_words: Sequence[str],
        test_model: ServedModel,
        frontend_words: Sequence[str] = (),
    ) -> None:
        _write_tokenizer(folder / "model")
        flags = ["--served-model-name", _MODEL, "--enable-metrics"]
        flags += ["--disaggregation-transfer-backend", backend]
        flags += ["--disaggregation-bootstrap-port", str(free_port())]
        system_port = free_port()

        def start(role: str, words: Sequence[str]) -> Worker:
            words = ["--disaggregation-mode", role, *flags, *words]
            worker = Worker(role, folder, words, test_model, backend, system_port)
            return cleanup.enter_context(worker)

        self.prefill, self.decode = start("prefill", prefill_words), start("decode", decode_words)
        port = free_port()
        command = [sys.executable, "-m", "dynamo.frontend", *frontend_words]
        command += ["--http-host", "127.0.0.1", "--http-port", str(port)]
        variables = test_model.variables(None) | _variables(folder, "127.0.0.1")
        self.frontend = cleanup.enter_context(
            WebProcess("frontend", command, variables, folder, port)
        )
        self._is_routing = False

    def ask(self, prompt: Sequence[int], logprobs: bool = False) -> Answer:
        self.wait_for_routes()
        body = {"model": _MODEL, "prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0}
        text = json.dumps(body | {"ignore_eos": True})
        reply = json.loads(
            self.frontend.request("POST", "/v1/completions", text, REQUEST_TIMEOUT_S)
        )
        tokens = list(map(int, re.findall(r"\d+", reply["choices"][0]["text"])))
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Answer(tokens, cached, [])

    def wait_for_routes(self) -> None:
        deadline = time.monotonic() + _ROUTING_S
        while not self._is_routing:
            with suppress(RunFailed):
                self._is_routing = _MODEL in self.frontend.request("GET", "/v1/models")
            if time.monotonic() > deadline or not self.frontend.is_running:
                raise self.frontend.failure("did not find the workers")
            time.sleep(0.25)


def as_variables(words: Sequence[str]) -> list[str]:
    """Dynamo parses the command line before any plugin loads, so our flags go as their twins."""
    options, rest, result = {o.flag: o for o in OPTIONS.values()}, list(words), []
    while rest:
        flag, equals, text = (word := rest.pop(0)).partition("=")
        if option := options.get(flag):
            is_switch = "action" in option.argparse_options
            text = "1" if is_switch else text if equals or not rest else rest.pop(0)
            word = f"{option.variable}={text}"
        result.append(word)
    return result


def _variables(folder: Path, host: str) -> dict[str, str]:
    return {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(folder / "discovery"),
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
        "HOME": str(folder),  # Dynamo keeps a copy of the model's files there
        **{f"DYN_{name}_HOST": host for name in _HOSTS},
    }


def _write_tokenizer(model: Path) -> None:
    """Token N reads as `tN`, so that the frontend's text shows the ids."""
    from tokenizers import Tokenizer, models

    vocabulary = {f"t{number}": number for number in range(VOCAB_SIZE)}
    Tokenizer(models.WordLevel(vocabulary, "t0")).save(str(model / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t1"}
    settings["chat_template"] = "{{ messages[-1].content }}"
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
