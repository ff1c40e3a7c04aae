"""Mooncake writes whose end can be seen. SGLang's own take the same way as ours."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.disaggregation.mooncake.transport import MooncakeHandle, MooncakeTransport
from sglang.srt.disaggregation.transport.base import Copy, Result, Status
from sglang.srt.distributed.device_communicators.kv_transfer_engine import TransferIntent

from sgl_dsv4_pools.compat.connectors import Key, MooncakeRemoteBuffers
from sgl_dsv4_pools.pd.deferred_release import OpenWrites, unprovable_write
from sgl_dsv4_pools.pd.transfer.copier import SPIN_S
from sgl_dsv4_pools.pd.transfer.job import TransferJob, WriteFailed
from sgl_dsv4_pools.pd.transfer.mooncake_engine import (
    MooncakeEngine,
    engine_of,
    rdma_devices,
    uses_tcp,
)
from sgl_dsv4_pools.pd.transfer.writes import Devices, Writes

# Over TCP Mooncake fails a write after these, though the kernel goes on delivering it.
_TCP_DEADLINES = ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC")
_A_YEAR_S = 365 * 86400
# A wait sleeps for this share of its length so far, which bounds how late it sees the end.
_SLEEP_SHARE, _LONGEST_SLEEP_S = 1 / 16, 1e-3
_PENDING, _DONE = Result(Status.PENDING), Result(Status.DONE)


class ObservedMooncakeTransport(MooncakeTransport):
    max_writes: int | None = None  # in one batch

    def __init__(self, *, engine: Any) -> None:
        super().__init__(engine=engine)
        self.shared, self.seen = engine, engine_of(engine)
        # Mooncake's own limits: a try for each card and one more, and a time that grows by bytes.
        self.is_tcp = uses_tcp()
        self.tries = 1 if self.is_tcp else len(rdma_devices()) + 1
        timeout = os.environ.get("MC_TRANSFER_TIMEOUT", "")
        self._timeout_s = max(int(timeout), 5) if timeout.isdecimal() else 30
        if self.seen:
            os.environ |= dict.fromkeys(_TCP_DEADLINES, str(_A_YEAR_S))

    def to_peer(self, remote: MooncakeRemoteBuffers) -> "MooncakePeerTransport":
        return MooncakePeerTransport(self, remote)

    def write_all(
        self, remote: MooncakeRemoteBuffers, copies: Sequence[Copy]
    ) -> Sequence[MooncakeHandle]:
        """Returns once they are done or given up, as SGLang's does."""
        job = TransferJob(self.to_peer(remote))
        job.add_sglang_copies(copies)
        return job.run() or [MooncakeHandle(_DONE)]

    def limit_s(self, size_bytes: int) -> float:
        return self._timeout_s + size_bytes / 1e9


class MooncakePeerTransport:
    def __init__(self, transport: ObservedMooncakeTransport, remote: MooncakeRemoteBuffers) -> None:
        self._transport, self._remote, self.max_writes = transport, remote, transport.max_writes

    def devices(self, source: Key, target: Key) -> Devices:
        return 0, 0  # Mooncake goes by the addresses

    def addresses(self, source: Key, target: Key) -> tuple[int, int]:
        return self._transport._registrations[source][0], self._remote.bases[target]

    def post(self, writes: Writes, devices: Devices, job_bytes: int) -> "Batch":
        transport, session = self._transport, self._remote.session_id
        if engine := transport.seen:
            return FollowedBatch(engine, session, writes, transport, transport.limit_s(job_bytes))
        code = transport.shared.batch_transfer_sync(session, *writes, TransferIntent.FOREGROUND)
        return Batch(_failure(f"Mooncake's write returned {code}") if code else _DONE)

    def is_done(self, handle: "Batch") -> bool:
        if (result := handle.look()).status is Status.FAILED:
            raise WriteFailed(result.reason)
        return result.status is Status.DONE

    def keep_waiting(self, waited_s: float) -> bool:
        """A batch gives up by itself."""
        if waited_s > SPIN_S:
            time.sleep(min(waited_s * _SLEEP_SHARE, _LONGEST_SLEEP_S))
        return True

    def give_up(self, handles: "list[Batch]", reason: str) -> "list[Batch]":
        for handle in handles:
            handle.result = _failure(reason)
            OpenWrites.of_this_thread().append(handle.has_ended)
        return handles


class Batch(MooncakeHandle):
    """One that Mooncake's synchronous write has finished or given up."""

    result: Result

    def look(self) -> Result:
        return self.result

    def has_ended(self) -> bool:
        return self.result.status is Status.DONE


class FollowedBatch(Batch):
    """Only its transfer thread looks at it until that has given it up, and only the watch after."""

    def __init__(
        self,
        engine: MooncakeEngine,
        session: str,
        writes: Writes,
        transport: ObservedMooncakeTransport,
        limit_s: float,
    ) -> None:
        super().__init__(_PENDING)
        self._engine, self._session, self._writes = engine, session, writes
        self._is_tcp = transport.is_tcp
        self._tries_left, self._limit_s = transport.tries, limit_s
        self._deadline = time.monotonic() + limit_s
        self._is_overdue: Callable[[], bool] | None = None
        self._id = self._num_ended = 0
        self._try()

    def look(self) -> Result:
        """A failed batch is tried again as Mooncake would, but only once all of it has ended."""
        if self.result.status is not Status.PENDING:
            return self.result
        status = self._engine.status(self._id, len(self._writes.lengths))
        if status is Status.DONE:
            self._engine.free(self._id)
            self._id, self.result = 0, _DONE
        elif time.monotonic() > self._deadline:
            self.result = _failure(f"the write had not ended after {self._limit_s:.0f} s")
        elif status is Status.FAILED and self.has_ended():
            if self._tries_left:
                self._try()
            else:
                self.result = _failure("Mooncake could not finish the write")
        return self.result

    def has_ended(self) -> bool:
        if self._is_overdue:
            return self._is_overdue()
        if self._id:
            running = self._engine.first_running(self._id, self._num_ended)
            if running is not None:
                self._num_ended = running
            elif self._engine.free(self._id):
                self._id = 0
        return not self._id

    def _try(self) -> None:
        self._id, self._num_ended = self._engine.submit(self._session, *self._writes), 0
        self._tries_left -= 1
        if not self._id:
            self.result = _failure("Mooncake refused the write")
            # It may have posted a part, which cannot be followed without an id. TCP never has.
            if not self._is_tcp and self._engine.can_reach(self._session):
                self._is_overdue = unprovable_write()


def _failure(reason: str) -> Result:
    return Result(Status.FAILED, reason)
