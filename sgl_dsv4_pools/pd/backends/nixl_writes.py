"""NIXL writes whose end can be seen. SGLang stops looking at one that has failed."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import RLock
from typing import Any

from nixl import _bindings
from sglang.srt.disaggregation.nixl.transport import NixlHandle, NixlTransport
from sglang.srt.disaggregation.transport.base import Copy, Status

from sgl_dsv4_pools.compat.connectors import NixlRemoteBuffers
from sgl_dsv4_pools.pd.release import OpenWrites


class Transport(NixlTransport):
    def __init__(self, agent: object, is_gone: Callable[[str], bool]) -> None:
        """`is_gone(peer)` says whether it has left, and else has NIXL know it again."""
        super().__init__(agent=agent)
        self._is_gone = is_gone
        # The watch reloads a peer, which must not rebuild descriptors that are being posted.
        self._locks = [RLock() for _ in range(64)]

    def write_all(self, remote: NixlRemoteBuffers, copies: Sequence[Copy]) -> list[NixlHandle]:
        return self._noted(remote, super().write_all(remote, copies))

    def write_prepared(self, *, remote: NixlRemoteBuffers, **blocks: object) -> list[NixlHandle]:
        with self._lock_of(remote):
            return self._noted(remote, super().write_prepared(remote=remote, **blocks))

    def discard_prepared(self, *, remote: NixlRemoteBuffers | None, layout: str) -> None:
        with self._lock_of(remote):
            super().discard_prepared(remote=remote, layout=layout)

    def reload(self, remote: NixlRemoteBuffers) -> None:
        with self._lock_of(remote):
            super().reload(remote)

    def has_ended(self, handle: NixlHandle) -> bool:
        if handle.xfer is None or _is_done(handle):
            return True
        try:
            if self._agent.check_xfer_state(handle.xfer) == "DONE":
                return True
        except _bindings.nixlRemoteDisconnectError:  # its endpoint is closed, with all it held
            self._is_gone(handle.peer)
            return True
        except Exception:
            # No proof. Once one write has failed, NIXL hides the others until it knows the
            # peer again, and they may be running over endpoints of their own.
            pass
        return self._is_gone(handle.peer)

    def _lock_of(self, remote: NixlRemoteBuffers | None) -> RLock:
        return self._locks[hash(remote and remote.agent_name) % len(self._locks)]

    def _noted(self, remote: NixlRemoteBuffers, handles: list[NixlHandle]) -> list[NixlHandle]:
        """Which of them will fail is not known yet, so they are all noted until they are done."""
        noted: list[Any] = OpenWrites.of_this_thread()
        noted[:] = [write for write in noted if not _is_done(*write.args)]
        for handle in handles:
            handle.peer = remote.agent_name
            noted.append(partial(self.has_ended, handle))
        return handles


def _is_done(handle: NixlHandle) -> bool:
    return handle.result is not None and handle.result.status is Status.DONE
