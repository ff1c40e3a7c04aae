"""Mooncake's engine, through the calls that its library exports.

Its synchronous write gives up on a slow link and goes on writing, and after a failure it tries
again while the first try may still run. Its Python status calls free a batch when one of its
writes has failed, and so cannot tell when the others end. The engine's own status calls can.
"""

import ctypes
import glob
import os
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
from sglang.srt.disaggregation.mooncake.transport import MooncakeHandle
from sglang.srt.disaggregation.transport.base import Result, Status
from sglang.srt.environ import envs

from sgl_dsv4_pools.pd.deferred_release import unprovable_write
from sgl_dsv4_pools.pd.transfer.relay import Words

_CANCELED, _COMPLETED, _TIMEOUT, _FAILED = 3, 4, 5, 6  # of Mooncake's TransferStatusEnum
_SPIN_S, _LONGEST_SLEEP_S = 50e-6, 1e-3
_REFUSED_WAIT_S = 1.0
_STATUS = "RNS_9Transport14TransferStatusE"
_FREE, _BATCH_STATUS = "11freeBatchIDEm", f"22getBatchTransferStatusEm{_STATUS}"
_POSTING = (
    "11openSegmentERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "15allocateBatchIDEm",
    "14submitTransferEmRKSt6vectorINS_9Transport15TransferRequestESaIS3_EE",
)
# By release: the words that its own binding puts after a TransferRequest's first five. In the
# last of 0.3.14's lie a medium priority and a card of -1, which means any.
_REQUEST_TAILS = {"0.3.13.post1": (0, 0), "0.3.14": (0, 0, 0, -1 << 32 | 1)}


class _Reply(ctypes.Structure):
    """Room for a `Status` or a `TransferStatus`, each of which starts with its code.

    C++ returns a `Status` through memory, as C does a structure of this size.
    """

    _fields_ = (("code", ctypes.c_uint8), ("rest", ctypes.c_uint64 * 15))


class MooncakeEngine:
    def __init__(self, binding: Any) -> None:
        from mooncake import engine

        self._library = ctypes.PyDLL(
            engine.__file__
        )  # these calls are too short to give up the GIL
        self._address = binding.get_engine_ptr()

        def method(mangled: str, *arguments: type) -> Callable[..., _Reply]:
            function = self._function(mangled)
            function.restype, function.argtypes = _Reply, (ctypes.c_void_p, *arguments)
            return partial(function, self._address)

        word, out = ctypes.c_uint64, ctypes.POINTER(_Reply)
        self.submit = binding.batch_transfer_async_write
        self.free = method(_FREE, word)
        self.batch_status = method(_BATCH_STATUS, word, out)
        self.write_status = method(f"17getTransferStatusEmm{_STATUS}", word, word, out)
        installed = distributions(path=[str(Path(engine.__file__).parents[1])])
        release = next((d.version for d in installed if "mooncake" in (d.name or "")), "")
        self._tail = np.array(_REQUEST_TAILS.get(release, ()), np.int64)
        self.relay_posts = bool(len(self._tail))  # else it posts through `submit`

    def relay_context(self, session: str) -> Words:
        posting = map(self._function, _POSTING) if self.relay_posts else [0] * len(_POSTING)
        ending = map(self._function, (_BATCH_STATUS, _FREE))
        name = ctypes.c_char_p(session.encode())
        return Words(self._address, name, *posting, *ending, self._tail, len(self._tail))

    def _function(self, mangled: str) -> Any:
        return self._library[f"_ZN8mooncake14TransferEngine{mangled}"]


@cache
def engine_of(shared_engine: Any) -> MooncakeEngine | None:
    """None for an engine that does not show a write's end, such as Mooncake's TENT."""
    if "MC_USE_TENT" in os.environ or "MC_USE_TEV1" in os.environ:
        return None
    try:
        return MooncakeEngine(shared_engine.engine)
    except (AttributeError, ImportError, OSError):
        return None


class MooncakeBatch(MooncakeHandle):
    """Only its transfer thread looks at it until that has given it up, and only the watch after."""

    def __init__(self, engine: MooncakeEngine, batch_id: int, count: int) -> None:
        super().__init__(Result(Status.FAILED, "Mooncake refused the write"))
        self._engine, self._id, self._count, self._ended = engine, batch_id, count, 0

    def wait(self, deadline: float) -> None:
        began, status = time.monotonic(), _Reply()
        while self._id:
            is_unreadable = self._engine.batch_status(self._id, status).code
            if not is_unreadable and status.code == _COMPLETED:
                self.result = Result(Status.DONE)
                self.has_ended()  # which frees it
                return None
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
        if self._id and self._engine.free(self._id).code:
            return False  # it frees only a batch whose writes have all ended
        self._id = 0
        return True


class RefusedBatch(MooncakeBatch):
    """Its submit failed, perhaps after a part had been posted. It never counts as done."""

    def __init__(
        self, engine: MooncakeEngine, batch_id: int, count: int, is_lost: bool = False
    ) -> None:
        """`is_lost` where Mooncake kept the batch's id from us, so that it cannot be followed."""
        super().__init__(engine, batch_id, count)
        # Writes that were never posted may count as waiting for good.
        self._is_lost, self._is_overdue = is_lost, unprovable_write()

    def wait(self, deadline: float) -> None:
        deadline = min(deadline, time.monotonic() + _REFUSED_WAIT_S)
        while not (self._is_lost or self.has_ended()) and time.monotonic() < deadline:
            time.sleep(_LONGEST_SLEEP_S)

    def has_ended(self) -> bool:
        return (not self._is_lost and super().has_ended()) or self._is_overdue()


def uses_tcp() -> bool:
    """Mooncake does not say which transport it chose, so follow its rules for choosing."""
    if "MC_FORCE_TCP" in os.environ or envs.MOONCAKE_PROTOCOL.get().lower() == "tcp":
        return True
    nvlink = "MC_INTRANODE_NVLINK" in os.environ or "MC_FORCE_MNNVL" in os.environ
    return not nvlink and not rdma_devices()


def rdma_devices() -> list[str]:
    return glob.glob("/dev/infiniband/uverbs*")
