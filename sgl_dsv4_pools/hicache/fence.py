"""Ordering the copies of ranks that share one host copy.

Every rank submits the same backups and loads in the same order, and counts those that
have landed in the shared memory. A load waits for the backups that last wrote its pages,
and a backup for the loads that last read its pages, on every rank. That holds whichever
of SGLang's paths acknowledged the copy, and seldom waits: those copies are long done.
"""

import time
import zlib

import numpy as np
import torch

from sgl_dsv4_pools.geometry.host_budget import PROGRESS_BYTES
from sgl_dsv4_pools.hicache.host_pools import HostIds

BACKUP, LOAD, BARRIER = 0, 1, 2
TIMEOUT_S = 300.0
_NAMES = ("backup", "load", "exchange step")
_HISTORY = 240  # digests kept of each kind
_FIRST_DIGEST = 16  # its column
_POLL_S = 20e-6
# A stamp is one positive 64-bit word: a copy's number, wrapped around, above its digest.
_DIGEST_BITS, _NUMBERS = 32, 1 << 31


class RanksDiverged(RuntimeError):
    """The shared copy can no longer be trusted."""


class Fence:
    def __init__(self, memory: torch.Tensor, share: int, num_blocks: int) -> None:
        # A row a rank: its three counts, then a ring of digests for each kind of copy.
        self._rows = memory.numpy().view(np.int64).reshape(-1, PROGRESS_BYTES // 8)
        self.share, self.sharers = share, len(self._rows)
        self._submitted, self._digests = [0, 0], [0, 0]
        # By kind of copy: the number of the last one that touched each block.
        self._last = np.zeros((2, num_blocks), np.int64)

    def count_address(self, kind: int, share: int) -> int:
        return self._rows[share, kind:].ctypes.data

    def barrier(self, number: int) -> None:
        self.landed(BARRIER, number)
        self._wait(BARRIER, number)

    def landed(self, kind: int, number: int) -> None:
        self._rows[self.share, kind] = number

    def has_landed(self, kind: int, number: int) -> bool:
        """On every rank."""
        return self._rows[:, kind].min() >= number

    def settle(self, blocks: HostIds) -> None:
        """Wait until no rank is copying these blocks. A storage thread may call it."""
        for kind in (BACKUP, LOAD):
            self._wait(kind, self._last[kind][blocks].max(initial=0))

    def enter(self, kind: int, blocks: HostIds) -> int:
        """Wait until these blocks are safe to copy. Returns the copy's number."""
        other_kind = LOAD if kind == BACKUP else BACKUP
        self._wait(other_kind, self._last[other_kind][blocks].max(initial=0))
        self._compare(BACKUP)
        self._compare(LOAD)
        self._submitted[kind] += 1
        number = self._submitted[kind]
        self._last[kind][blocks] = number
        self._digests[kind] = zlib.crc32(blocks.tobytes() + b"|", self._digests[kind])
        stamp = (number % _NUMBERS) << _DIGEST_BITS | self._digests[kind]
        self._rows[self.share, _digest_column(kind, number)] = stamp
        return number

    def _wait(self, kind: int, number: int) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not self.has_landed(kind, number):
            if time.monotonic() > deadline:
                raise RanksDiverged(
                    f"dsv4-pools: rank {self._rows[:, kind].argmin()} of those that share the host "
                    f"copy has not finished {_NAMES[kind]} {number} after {TIMEOUT_S:.0f} s. "
                    "See its log, or pass --dsv4-pools-disable host-sharing."
                )
            time.sleep(_POLL_S)

    def _compare(self, kind: int) -> None:
        """Each rank picks host pages for itself. The digest covers all its choices so far."""
        number = int(self._rows[:, kind].min())
        stamps = self._rows[:, _digest_column(kind, number)].tolist()
        if len({stamp for stamp in stamps if stamp >> _DIGEST_BITS == number % _NUMBERS}) > 1:
            raise RanksDiverged(
                f"dsv4-pools: the ranks that share the host copy chose different pages by "
                f"{_NAMES[kind]} {number}. Pass --dsv4-pools-disable host-sharing."
            )


def _digest_column(kind: int, number: int) -> int:
    return _FIRST_DIGEST + kind * _HISTORY + number % _HISTORY
