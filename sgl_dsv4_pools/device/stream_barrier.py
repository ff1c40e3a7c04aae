"""Streams of several processes that wait for each other, on no SM."""

import ctypes
from collections.abc import Sequence

import numpy as np

_WAIT_UNTIL_AT_LEAST, _WRITE = 4, 5  # CUDA's stream operations on 64 bits
# CUDA's record of an operation starts with its kind, an address and a value.
_OPERATION_WORDS = 6


class StreamBarrier:
    """Each process has a counter in pinned memory that all have registered."""

    def __init__(self, ours: int, theirs: Sequence[int]) -> None:
        self._operations = np.zeros((1 + len(theirs), _OPERATION_WORDS), np.int64)
        self._operations[:, 0] = _WRITE, *[_WAIT_UNTIL_AT_LEAST] * len(theirs)
        self._operations[:, 1] = ours, *theirs
        self._address = self._operations.ctypes.data
        self._submit = ctypes.CDLL("libcuda.so.1").cuStreamBatchMemOp_v2
        self._submit.argtypes = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_void_p, ctypes.c_uint)

    def __call__(self, number: int, stream: int) -> None:
        """What follows on `stream` sees all that each process queued before its own call."""
        self._operations[:, 2] = number
        if status := self._submit(stream, len(self._operations), self._address, 0):
            raise RuntimeError(f"cuStreamBatchMemOp gave error {status}")
