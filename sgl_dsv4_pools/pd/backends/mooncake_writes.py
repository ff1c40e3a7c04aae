"""Mooncake writes whose end can be seen.

Mooncake's synchronous write gives up on a slow link and goes on writing, and after a failure
it tries again while the first try may still run. Its Python status calls free a batch when one
of its writes has failed, and so cannot tell when the others end. The engine's own status calls
can, and its library exports them.
"""

import ctypes
import glob
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from sglang.srt.disaggregation.mooncake.transport import MooncakeHandle, MooncakeTransport
from sglang.srt.disaggregation.transport.base import Copy, Result, Status
from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import MooncakeRemoteBuffers
from sgl_dsv4_pools.pd.release import OpenWrites

_CANCELED, _COMPLETED, _TIMEOUT, _FAILED = 3, 4, 5, 6  # of Mooncake's TransferStatusEnum
_SPIN_S, _LONGEST_SLEEP_S = 50e-6, 1e-3
# Over TCP Mooncake fails a write after these, though the kernel goes on delivering it.
_TCP_DEADLINES = ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC")
_A_YEAR_S = 365 * 86400


class _Reply(ctypes.Structure):
    """Room for a `Status` or a `TransferStatus`, each of which starts with its code.

    C++ returns a `Status` through memory, as C does a structure of this size.
    """

    _fields_ = (("code", ctypes.c_uint8), ("rest", ctypes.c_uint64 * 15))


class _Engine:
    def __init__(self, binding: Any) -> None:
        from mooncake import engine

        library = ctypes.PyDLL(engine.__file__)  # these calls are too short to give up the GIL

        def method(mangled: str, *arguments: type) -> Callable[..., _Reply]:
            function = library[f"_ZN8mooncake14TransferEngine{mangled}"]
            function.restype, function.argtypes = _Reply, (ctypes.c_void_p, *arguments)
            return partial(function, binding.get_engine_ptr())

        word, out, status = (
            ctypes.c_uint64,
            ctypes.POINTER(_Reply),
            "RNS_9Transport14TransferStatusE",
        )
        self.submit = binding.batch_transfer_async_write
        self.free = method("11freeBatchIDEm", word)
        self.batch_status = method(f"22getBatchTransferStatusEm{status}", word, out)
        self.write_status = method(f"17getTransferStatusEmm{status}", word, word, out)


@cache
def engine_of(shared_engine: Any) -> _Engine | None:
    """None for an engine that does not show a write's end, such as Mooncake's TENT."""
    if "MC_USE_TENT" in os.environ or "MC_USE_TEV1" in os.environ:
        return None
    try:
        return _Engine(shared_engine.engine)
    except (AttributeError, ImportError, OSError):
        return None


class _Batch(MooncakeHandle):
    """Only `Transport` looks at it until it has returned it, and only the watch after."""

    def __init__(self, engine: _Engine, batch_id: int, count: int) -> None:
        super().__init__(Result(Status.FAILED, "Mooncake refused the write"))
        self._engine, self._id, self._count, self._ended = engine, batch_id, count, 0

    def wait(self, deadline: float) -> None:
        began, status = time.monotonic(), _Reply()
        while self._id:
            is_unreadable = self._engine.batch_status(self._id, status).code
            if not is_unreadable and status.code == _COMPLETED:
                self.result = Result(Status.DONE)
                return self._free()
            if is_unreadable or status.code in (_CANCELED, _TIMEOUT, _FAILED):
                self.result = Result(Status.FAILED, "Mooncake could not finish the write")
                if self.has_ended():
                    return None
            if (now := time.monotonic()) > deadline:
                self.result = Result(
                    Status.FAILED, f"the write had not ended after {now - began:.0f} s"
                )
                return None
            if now - began > _SPIN_S:
                time.sleep(min((now - began) / 16, _LONGEST_SLEEP_S))
        return None

    def has_ended(self) -> bool:
        status = _Reply()
        while self._id and self._ended < self._count:
            if self._engine.write_status(self._id, self._ended, status).code:
                break  # past the last: Mooncake may join writes
            if status.code not in (_CANCELED, _COMPLETED, _FAILED):
                return False
            self._ended += 1
        self._free()
        return True

    def _free(self) -> None:
        if self._id:
            self._engine.free(self._id)
        self._id = 0


class Transport(MooncakeTransport):
    """Each write returns once it is done or given up, as SGLang's does."""

    max_writes: int | None = None  # in one batch

    def __init__(self, *, engine: object) -> None:
        super().__init__(engine=engine)
        self._seen = engine_of(engine)
        # Mooncake's own limits: a try for each card and one more, and a time that grows by bytes.
        self._tries = 1 if uses_tcp() else len(_rdma_devices()) + 1
        timeout = os.environ.get("MC_TRANSFER_TIMEOUT", "")
        self._timeout_s = max(int(timeout), 5) if timeout.isdecimal() else 30
        if self._seen:
            os.environ |= dict.fromkeys(_TCP_DEADLINES, str(_A_YEAR_S))

    def write_all(
        self, remote: MooncakeRemoteBuffers, copies: Sequence[Copy]
    ) -> list[MooncakeHandle]:
        handles: list[MooncakeHandle] = []
        for batch in bounded_batches(copies, self.max_writes or sum(len(c.ranges) for c in copies)):
            handles += (
                [self._write(remote, batch)] if self._seen else super().write_all(remote, batch)
            )
            if self.status(handles[-1]).status is not Status.DONE:
                OpenWrites.of_this_thread().append(partial(self.has_ended, handles[-1]))
                break
        return handles

    def has_ended(self, handle: MooncakeHandle) -> bool:
        return (
            handle.has_ended()
            if isinstance(handle, _Batch)
            else handle.result.status is Status.DONE
        )

    def _write(self, remote: MooncakeRemoteBuffers, copies: Sequence[Copy]) -> _Batch:
        assert self._seen
        bases = [(self._registrations[copy.src][0], remote.bases[copy.dst], 0) for copy in copies]
        counts = [len(copy.ranges) for copy in copies]
        rows = np.concatenate([copy.ranges for copy in copies]).astype(np.uint64)
        rows += np.array(bases, np.uint64).repeat(counts, 0)
        deadline = time.monotonic() + self._timeout_s + int(rows[:, 2].sum()) / 1e9
        for _ in range(self._tries):
            batch = _Batch(
                self._seen, self._seen.submit(remote.session_id, *rows.T.tolist()), len(rows)
            )
            batch.wait(deadline)
            if batch.result.status is Status.DONE or time.monotonic() > deadline:
                break
        return batch


def bounded_batches(copies: Sequence[Copy], max_writes: int) -> Iterator[list[Copy]]:
    """The same writes, at most `max_writes` to a batch."""
    batch: list[Copy] = []
    room = max_writes
    for copy in copies:
        ranges = copy.ranges
        while len(ranges):
            taken, ranges = ranges[:room], ranges[room:]
            batch.append(Copy(src=copy.src, dst=copy.dst, ranges=taken))
            room -= len(taken)
            if not room:
                yield batch
                batch, room = [], max_writes
    if batch:
        yield batch


def uses_tcp() -> bool:
    """Mooncake does not say which transport it chose, so follow its rules for choosing."""
    if "MC_FORCE_TCP" in os.environ or envs.MOONCAKE_PROTOCOL.get().lower() == "tcp":
        return True
    nvlink = "MC_INTRANODE_NVLINK" in os.environ or "MC_FORCE_MNNVL" in os.environ
    return not nvlink and not _rdma_devices()


def _rdma_devices() -> list[str]:
    return glob.glob("/dev/infiniband/uverbs*")
