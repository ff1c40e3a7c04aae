"""NIXL writes whose end can be seen: ours, and SGLang's own, which it stops looking at once they
have failed."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from threading import RLock
from typing import Any

from nixl import _bindings
from sglang.srt.disaggregation.nixl.transport import NixlHandle, NixlTransport, _mem_kind
from sglang.srt.disaggregation.transport.base import Copy, Result, Status

from sgl_dsv4_pools.compat.connectors import Key, NixlRemoteBuffers
from sgl_dsv4_pools.pd.deferred_release import OpenWrites, unprovable_write
from sgl_dsv4_pools.pd.transfer.copier import SPIN_S
from sgl_dsv4_pools.pd.transfer.job import WriteFailed
from sgl_dsv4_pools.pd.transfer.writes import Devices, Writes

_LOOK_AT_REQUEST_S = 1.0


class ObservedNixlTransport(NixlTransport):
    def __init__(
        self,
        agent: object,
        is_gone: Callable[[str], bool],
        is_wanted: Callable[[], bool],
        spreads_batches: bool,
    ) -> None:
        """`is_gone(peer)` says whether it has left, and else has NIXL know it again.

        With `spreads_batches`, each of NIXL's threads posts a part of one over its own endpoint.
        """
        super().__init__(agent=agent)
        self._is_gone, self.is_wanted, self._spreads_batches = is_gone, is_wanted, spreads_batches
        # The watch reloads a peer, which must not rebuild descriptors that are being posted.
        self._locks = [RLock() for _ in range(64)]

    def to_peer(self, remote: NixlRemoteBuffers) -> "NixlPeerTransport":
        return NixlPeerTransport(self, remote)

    def write_all(self, remote: NixlRemoteBuffers, copies: Sequence[Copy]) -> list[NixlHandle]:
        return self.noted(remote, super().write_all(remote, copies))

    def write_prepared(self, *, remote: NixlRemoteBuffers, **blocks: object) -> list[NixlHandle]:
        with self._lock_of(remote):
            return self.noted(remote, super().write_prepared(remote=remote, **blocks))

    def discard_prepared(self, *, remote: NixlRemoteBuffers | None, layout: str) -> None:
        with self._lock_of(remote):
            super().discard_prepared(remote=remote, layout=layout)

    def reload(self, remote: NixlRemoteBuffers) -> None:
        with self._lock_of(remote):
            if not self.is_loaded(remote):
                super().reload(remote)

    def has_ended(self, handle: NixlHandle) -> bool:
        if handle.xfer is None or _is_done(handle):
            return True
        try:
            if self._agent.check_xfer_state(handle.xfer) == "DONE":
                return True
            handle.unproven = None
        except Exception as error:
            # A closed endpoint has dropped all that it held. But NIXL reports a spread batch as
            # failed when its first part does, and stops following the others.
            is_closed = isinstance(error, _bindings.nixlRemoteDisconnectError)
            never_began = isinstance(error, _bindings.nixlNotPostedError)
            if never_began or (is_closed and not self._spreads_batches):
                self._is_gone(handle.peer)
                return True
            # No proof. Once one write has failed, NIXL hides the others until it knows the
            # peer again. A backend's error it repeats for good.
            handle.unproven = handle.unproven or unprovable_write()
            if handle.unproven():
                return True
        return self._is_gone(handle.peer)

    def _lock_of(self, remote: NixlRemoteBuffers | None) -> RLock:
        return self._locks[hash(remote and remote.agent_name) % len(self._locks)]

    def noted(self, remote: NixlRemoteBuffers, handles: list[NixlHandle]) -> list[NixlHandle]:
        """Which of them will fail is not known yet, so they are all noted until they are done."""
        noted: list[Any] = OpenWrites.of_this_thread()
        noted[:] = [write for write in noted if not _is_done(*write.args)]
        for handle in handles:
            handle.peer, handle.unproven = remote.agent_name, None
            noted.append(partial(self.has_ended, handle))
        return handles


class NixlPeerTransport:
    max_writes = None

    def __init__(self, transport: ObservedNixlTransport, remote: NixlRemoteBuffers) -> None:
        self._transport, self._remote, self._agent = transport, remote, transport._agent

    def devices(self, source: Key, target: Key) -> Devices:
        return self._transport._registrations[source][2], self._remote.devices[target]

    def addresses(self, source: Key, target: Key) -> tuple[int, int]:
        return self._transport._registrations[source][0], self._remote.bases[target]

    def post(self, writes: Writes, devices: Devices, job_bytes: int) -> NixlHandle:
        handle = NixlHandle()
        ours = self._descriptors(writes.sources, writes.lengths, devices[0])
        theirs = self._descriptors(writes.targets, writes.lengths, devices[1])
        try:
            handle.xfer = self._agent.initialize_xfer(
                "WRITE", ours, theirs, self._remote.agent_name
            )
            if self._agent.transfer(handle.xfer) == "DONE":  # which saves a look
                handle.result = Result(Status.DONE)
        except Exception as error:  # NIXL's errors have no common class
            handle.result = Result(Status.FAILED, f"NIXL did not post the write: {error}")
        return handle

    def is_done(self, handle: NixlHandle) -> bool:
        if (result := self._transport.status(handle)).status is Status.FAILED:
            raise WriteFailed(result.reason)
        return result.status is Status.DONE

    def keep_waiting(self, waited_s: float) -> bool:
        """NIXL has no timeout, so a frozen decode would keep this thread and the staging."""
        if waited_s > SPIN_S:
            time.sleep(0)  # no longer: UCX may move bytes only while it is polled
        return waited_s < _LOOK_AT_REQUEST_S or self._transport.is_wanted()

    def give_up(self, handles: list[NixlHandle], reason: str) -> list[NixlHandle]:
        why = Result(Status.FAILED, reason)
        failed = [NixlHandle(xfer=handle.xfer, result=why) for handle in handles if handle.xfer]
        if not failed:
            raise RuntimeError(reason)
        return self._transport.noted(self._remote, failed)

    def _descriptors(self, addresses: list[int], lengths: list[int], device: int) -> object:
        rows = list(zip(addresses, lengths, repeat(max(device, 0))))  # the host is device 0
        return self._agent.get_xfer_descs(rows, _mem_kind(device))


def _is_done(handle: NixlHandle) -> bool:
    return handle.result is not None and handle.result.status is Status.DONE
