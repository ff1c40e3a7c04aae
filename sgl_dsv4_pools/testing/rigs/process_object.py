"""An object in a process of its own, called from this one.

SGLang reads many settings once per process, and a KV transfer needs two processes anyway.
The pipe joins a parent and its own child; nothing from a PD peer comes down it.
"""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.config.flags import DEFAULT_STAGING_MB
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.testing.process import Process
from sgl_dsv4_pools.testing.weightless.setup import environment

CALL_TIMEOUT_S = 600
PREFILL = "sgl_dsv4_pools.testing.rigs.connector:Prefill"
DECODE = "sgl_dsv4_pools.testing.rigs.connector:Decode"


@dataclass(frozen=True)
class PeerSpec:
    backend: str
    device: str
    shape: ModelShape
    num_pages: int  # the reserved one included
    port: int  # on which a prefill serves its bootstrap
    plugin: bool = True
    staging_mb: int = DEFAULT_STAGING_MB
    flags: tuple[str, ...] = ()
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None unsets one
    rank: int = 0
    layers: range | None = None
    rdma_device: str | None = None
    mapped: bool = False
    custom_pool: bool = False  # Mooncake's manager acts as if its pools came from one

    def over_rdma(self, name: str) -> "PeerSpec":
        """Both transports would otherwise find a shorter way within one machine."""
        shortcuts = ("MC_FORCE_TCP", "MC_INTRANODE_NVLINK", "SGLANG_MOONCAKE_CUSTOM_MEM_POOL")
        transports = "rc,ud,self,cuda_copy" if self.device == "cuda" else "rc,ud,self"
        verbs = {"UCX_NET_DEVICES": f"{name}:1", "UCX_TLS": transports}
        variables = {**dict.fromkeys(shortcuts), **verbs, **self.variables}
        return replace(self, rdma_device=name, mapped=False, variables=variables)


@dataclass(frozen=True)
class Request:
    room: int
    port: int  # of its prefill's bootstrap server
    source: Sequence[int]  # prefill's pages
    target: Sequence[int]  # decode's
    slot: int = 1  # its SWA page, request slot and metadata row, on both sides
    num_chunks: int = 1
    last_page_tokens: int = LOGICAL_PAGE_TOKENS
    hisparse: bool = False  # decode also names device pages, as HiSparse does

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"


class Peer(Process):
    """Builds `class_path(spec)` in a child, without waiting for it.

    `spec` has at least a `PeerSpec`'s device, backend and variables.
    """

    def __init__(self, name: str, class_path: str, spec: Any, log_folder: Path) -> None:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        wanted = environment(spec.device, spec.backend) | dict(spec.variables)
        variables = {key: value for key, value in wanted.items() if value is not None}
        super().__init__(name, command, variables, log_folder, [theirs.fileno()])
        theirs.close()
        self._pipe.send((class_path, spec))

    def call(self, method: str, *args: Any) -> Any:
        self.begin(method, *args)
        return self.result()

    def begin(self, method: str, *args: Any) -> None:
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self.failure("has exited") from None

    def result(self) -> Any:
        try:
            if not self._pipe.poll(CALL_TIMEOUT_S):
                raise self.failure(f"did not answer within {CALL_TIMEOUT_S} s")
            succeeded, value = self._pipe.recv()
        except (EOFError, OSError):
            raise self.failure("has exited") from None
        if not succeeded:
            raise self.failure("failed")
        return value


@contextmanager
def peers(class_path: str, specs: Sequence[Any], log_folder: Path) -> Iterator[list[Peer]]:
    """One for each spec, named for its `rendezvous_file` and `rank`."""
    with ExitStack() as stack:
        names = (f"{spec.rendezvous_file.name}-{spec.rank}" for spec in specs)
        started = (
            Peer(n, class_path, spec, log_folder) for n, spec in zip(names, specs, strict=True)
        )
        yield list(map(stack.enter_context, started))


def on_all(peers: Sequence[Peer], method: str, *args: Any) -> list[Any]:
    for peer in peers:
        peer.begin(method, *args)
    return [peer.result() for peer in peers]


def _device_name(device: str) -> str:
    import torch

    return torch.cuda.get_device_name() if device == "cuda" else "cpu"


def serve(pipe: Connection) -> None:
    class_path, spec = pipe.recv()
    served = pkgutil.resolve_name(class_path)(spec)
    served.device_name = partial(_device_name, spec.device)
    while True:
        method, args = pipe.recv()
        try:
            reply = (True, getattr(served, method)(*args))
        except Exception:
            traceback.print_exc()
            reply = (False, None)
        pipe.send(reply)


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
    os._exit(1)  # the connectors' threads would keep a normal exit waiting
