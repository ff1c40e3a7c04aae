"""A real `sglang.launch_server` under a test model, and a client for it."""

import http.client
import json
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.testing.model import ServedModel
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.process import Process, RunFailed
from sgl_dsv4_pools.testing.weightless.setup import Weightless

START_TIMEOUT_S = 1800  # a first start builds kernels, and real weights load slowly
ON_CPU = Weightless()
LAUNCH_SERVER = (sys.executable, "-m", "sglang.launch_server")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")


class WebProcess(Process):
    host = "127.0.0.1"

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        folder: Path,
        port: int,
    ) -> None:
        self.port, self._headers = port, {"Content-Type": "application/json"}
        flags = dict(word.partition("=")[::2] for word in command)
        if key := flags.get("--api-key") or flags.get("--admin-api-key"):
            self._headers["Authorization"] = f"Bearer {key}"
        super().__init__(name, command, variables, folder)

    def metric(self, name: str, *labels: str) -> float:
        """The sum of the series of `name` that carry all `labels`, such as 'path="direct"'."""
        lines = self.request("GET", "/metrics").splitlines()
        return sum(
            float(line.rpartition(" ")[2])
            for line in lines
            if line.startswith(f"{name}{{") and all(label in line for label in labels)
        )

    def request(
        self, method: str, path: str, body: str | None = None, timeout_s: float = 30
    ) -> str:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)
        try:
            connection.request(method, path, body, self._headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        except TimeoutError:
            raise RunFailed(f"{self.name} gave no answer within {timeout_s:.0f} s") from None
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(f"dropped the request ({error})") from None
        finally:
            connection.close()
        if reply.status // 100 != 2:
            raise RunFailed(f"{self.name} answered HTTP {reply.status}: {text[:1000]}")
        return text


class Server(WebProcess):
    """`words` are further flags, and NAME=value settings for the server's environment."""

    def __init__(
        self,
        name: str,
        folder: Path,
        words: Sequence[str],
        test_model: ServedModel = ON_CPU,
        backend: str | None = None,
        launcher: Sequence[str] = LAUNCH_SERVER,
    ) -> None:
        port = free_port()
        variables = dict(word.split("=", 1) for word in words if _VARIABLE.match(word))
        flags = [word for word in words if not _VARIABLE.match(word)]
        command = [*launcher, *test_model.flags(folder), "--port", str(port), *flags]
        super().__init__(name, command, test_model.variables(backend) | variables, folder, port)

    def is_ready(self) -> bool:
        if "ready to roll" in self.log:
            return True
        if not self.is_running:
            raise self.failure("did not start")
        return False

    def generate(self, body: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        return json.loads(self.request("POST", "/generate", json.dumps(body), timeout_s))


def wait_until_ready(*servers: Server) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while waiting := [server for server in servers if not server.is_ready()]:
        if time.monotonic() > deadline:
            raise waiting[0].failure(f"was not ready after {START_TIMEOUT_S} s")
        time.sleep(0.25)
