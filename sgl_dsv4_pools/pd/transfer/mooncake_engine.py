"""The status of Mooncake's writes. This is the one file that calls into a C++ ABI.

Mooncake's synchronous write gives up on a slow link and goes on writing, and after a failure it
tries again while the first try may still run. Its Python status calls free a batch when one of its
writes has failed, and so cannot tell when the others end. The engine's own status calls can. They
take only a batch's id and an index, so they cannot misdirect a write.
"""

import ctypes
import glob
import logging
import os
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from sglang.srt.disaggregation.transport.base import Status
from sglang.srt.environ import envs

logger = logging.getLogger(__name__)

TESTED_RELEASES = ("0.3.13.post1", "0.3.14")
_CANCELED, _COMPLETED, _TIMEOUT, _FAILED = 3, 4, 5, 6  # of Mooncake's TransferStatusEnum
_STATUS = "RNS_9Transport14TransferStatusE"
_BATCH_STATUS = f"22getBatchTransferStatusEm{_STATUS}"
_LONG_BATCH_WRITES = 512  # a look at a batch visits each of its writes


class _Reply(ctypes.Structure):
    """Room for a `Status` or a `TransferStatus`, each of which starts with its code.

    C++ returns a `Status` through memory, as C does a structure of this size.
    """

    _fields_ = (("code", ctypes.c_uint8), ("rest", ctypes.c_uint64 * 15))


class MooncakeEngine:
    def __init__(self, binding: Any, library_path: str) -> None:
        # Most of these calls are too short to give up the GIL.
        with_gil, without_gil = ctypes.PyDLL(library_path), ctypes.CDLL(library_path)

        def method(
            mangled: str, *arguments: type, library: ctypes.CDLL = with_gil
        ) -> Callable[..., _Reply]:
            function = library[f"_ZN8mooncake14TransferEngine{mangled}"]
            function.restype, function.argtypes = _Reply, (ctypes.c_void_p, *arguments)
            return partial(function, binding.get_engine_ptr())

        word, out = ctypes.c_uint64, ctypes.POINTER(_Reply)
        self.submit = binding.batch_transfer_async_write  # returns the batch's id, or 0
        self._free = method("11freeBatchIDEm", word)
        self._batch_status = method(_BATCH_STATUS, word, out)
        self._long_batch_status = method(_BATCH_STATUS, word, out, library=without_gil)
        self._write_status = method(f"17getTransferStatusEmm{_STATUS}", word, word, out)

    def status(self, batch_id: int, num_writes: int) -> Status:
        """A batch has failed once one of its writes has. The others may still run."""
        reply = _Reply()
        look = self._long_batch_status if num_writes > _LONG_BATCH_WRITES else self._batch_status
        if look(batch_id, reply).code or reply.code in (_CANCELED, _TIMEOUT, _FAILED):
            return Status.FAILED
        return Status.DONE if reply.code == _COMPLETED else Status.PENDING

    def first_running(self, batch_id: int, start: int) -> int | None:
        """The index of the first write from `start` on that has not ended."""
        reply, index = _Reply(), start
        while not self._write_status(batch_id, index, reply).code:  # it fails past the last
            if reply.code not in (_CANCELED, _COMPLETED, _FAILED):
                return index
            index += 1
        return None

    def free(self, batch_id: int) -> bool:
        """Mooncake frees only a batch whose writes have all ended."""
        return not self._free(batch_id).code

    def can_reach(self, session: str) -> bool:
        """Mooncake opens a peer's segment before it posts anything, for an empty batch too."""
        batch_id = self.submit(session, [], [], [])
        return bool(batch_id) and self.free(batch_id)

    def answers_as_expected(self, own_session: str) -> bool:
        """An empty batch is done at once and has no first write, on every transport."""
        batch_id = self.submit(own_session, [], [], [])
        return bool(
            batch_id
            and self.status(batch_id, 0) is Status.DONE
            and self._write_status(batch_id, 0, _Reply()).code
            and self.free(batch_id)
        )


@cache
def engine_of(shared_engine: Any) -> MooncakeEngine | None:
    """None for an engine that does not show a write's end."""
    if isinstance(engine := _checked_engine(shared_engine), MooncakeEngine):
        return engine
    logger.warning(
        "dsv4-pools: %s, so prefill uses its synchronous write and does not gather", engine
    )
    return None


def _checked_engine(shared_engine: Any) -> MooncakeEngine | str:
    """The engine, or why it cannot be used."""
    if "MC_USE_TENT" in os.environ or "MC_USE_TEV1" in os.environ:
        return "Mooncake's TENT engine does not show a write's end"
    try:
        from mooncake import engine as module
    except ImportError:
        return "this engine is not that of the mooncake package"
    installed = distributions(path=[str(Path(module.__file__).parents[1])])
    release = next((d.version for d in installed if "mooncake" in (d.name or "")), "of no version")
    if release not in TESTED_RELEASES:
        return f"Mooncake {release} is not a tested release ({' or '.join(TESTED_RELEASES)})"
    try:
        engine = MooncakeEngine(shared_engine.engine, module.__file__)
    except (AttributeError, OSError) as error:
        return f"this build of Mooncake lacks a status call ({error})"
    if not engine.answers_as_expected(shared_engine.get_session_id()):
        return "this build of Mooncake failed the test of its status calls"
    return engine


def uses_tcp() -> bool:
    """Mooncake does not say which transport it chose, so follow its rules for choosing."""
    if "MC_FORCE_TCP" in os.environ or envs.MOONCAKE_PROTOCOL.get().lower() == "tcp":
        return True
    nvlink = "MC_INTRANODE_NVLINK" in os.environ or "MC_FORCE_MNNVL" in os.environ
    return not nvlink and not rdma_devices()


def rdma_devices() -> list[str]:
    return glob.glob("/dev/infiniband/uverbs*")
