"""Host memory for retracted requests, which a thread takes and pins ahead of need.

Pinning a long request's memory takes several times as long as copying into it. The ranks of a TP
group map one sparse file, and each pins its beginning for itself.
"""

import fcntl
import os
import threading
import time
from contextlib import suppress

import torch

from sgl_dsv4_pools.device.host_memory import (
    FILL_BYTES,
    Handle,
    HostMemory,
    create_file,
    open_file,
)
from sgl_dsv4_pools.device.ranks import Ranks, free_bytes

KEEP_S = 60.0  # after it was last wanted


class Extents:
    """First fit, so that every rank chooses alike and the used part stays short."""

    def __init__(self) -> None:
        self._taken: list[range] = []

    @property
    def end(self) -> int:
        return self._taken[-1].stop if self._taken else 0

    def find(self, size: int) -> range:
        start = 0
        for taken in self._taken:
            if start + size <= taken.start:
                break
            start = taken.stop
        return range(start, start + size)

    def take(self, extent: range) -> None:
        self._taken = sorted([*self._taken, extent], key=lambda taken: taken.start)

    def free(self, extent: range) -> None:
        self._taken = [taken for taken in self._taken if taken != extent]


class Arena(HostMemory):
    def __init__(self, size: int, descriptor: int, device: torch.device) -> None:
        super().__init__(size, descriptor)
        self.extents, self._descriptor = Extents(), descriptor
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        self.ready_bytes = self._wanted_bytes = 0
        self._wanted_at = 0.0
        self._lock = threading.Lock()  # held for a step of growing or shrinking
        self._deciding = threading.Lock()  # whether to shrink, or whether a request can be saved
        self._is_wanted = threading.Event()
        threading.Thread(target=self._tend, name="dsv4-pools-arena", daemon=True).start()

    def want(self, stop: int) -> None:
        """Have the bytes up to `stop` ready soon."""
        self._wanted_bytes, self._wanted_at = min(stop, self.size), time.monotonic()
        if self._wanted_bytes > self.ready_bytes:
            self._is_wanted.set()

    def why_not_ready(self, stop: int) -> str | None:
        """It waits for one step of growth at most, as the running requests wait too."""
        with self._deciding:
            self.want(max(stop, self._wanted_bytes))
        if stop > self.ready_bytes + FILL_BYTES:
            return "its host memory was not ready"
        if stop <= self.ready_bytes:
            return None
        with self._lock:
            return self._grow() if stop > self.ready_bytes else None

    def _tend(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        while True:
            self._is_wanted.wait(KEEP_S / 4)
            self._is_wanted.clear()
            while self._wanted_bytes > self.ready_bytes:
                with self._lock:
                    if self._wanted_bytes > self.ready_bytes and self._grow():
                        break
                time.sleep(0.001)  # or the scheduler might never get the lock
            while self._shrink_if_unused():
                time.sleep(0.001)

    def _grow(self) -> str | None:
        step = range(self.ready_bytes, min(self.ready_bytes + FILL_BYTES, self.size))
        if len(step) > free_bytes():
            return "the machine is short of memory"
        fcntl.lockf(self._descriptor, fcntl.LOCK_SH)
        try:
            self.fill_from(step.start)
            if self._gpu is not None:
                self.pin([step])
        except RuntimeError as error:
            return f"host memory cannot be pinned ({error})"
        self.ready_bytes = step.stop
        return None

    def _shrink_if_unused(self) -> bool:
        """By one step."""
        with self._lock:
            with self._deciding:
                is_wanted = self.extents.end or time.monotonic() < self._wanted_at + KEEP_S
                if is_wanted or not self.ready_bytes:
                    return False
                self._wanted_bytes = 0
                self.ready_bytes = (self.ready_bytes - 1) // FILL_BYTES * FILL_BYTES
            self.unpin_last()
            if not self.ready_bytes:
                self._give_back()
        return True

    def _give_back(self) -> None:
        """Only the last rank does, as a GPU would go on using the pages that it has pinned."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.discard()
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def share_arena(ranks: Ranks, group: list[int], size: int, device: torch.device) -> Arena | str:
    """One for the ranks of `group`, or why some rank could not map it."""
    handles: list[Handle] = []
    arenas: list[Arena] = []

    def join() -> None:
        leaders = Handle(*ranks.all_gather_json(handles[0])[group[0]])
        arenas.append(Arena(size, open_file(leaders), device))

    failure = ranks.attempt(lambda: handles.append(create_file())) or ranks.attempt(join)
    for handle in handles:
        os.close(handle.descriptor)
    return failure or arenas[0]
