"""Who may use which slot of the staging buffer. Shared by all transfer threads."""

import threading
import time
from collections import deque
from collections.abc import Iterable

from sgl_dsv4_pools.pd.reuse import Holds, Write, look_at_write


class Slots:
    """Hands out slot numbers in order of asking, so a long handoff starves no other."""

    def __init__(self, count: int) -> None:
        self._changed = threading.Condition()
        self._free = deque(range(count))
        self._waiting: deque[object] = deque()
        self._held: Holds[int, Write] = Holds()

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take(self, timeout_s: float = 0.0) -> int | None:
        with self._changed:
            if self._free and not self._waiting:
                return self._free.popleft()
            if timeout_s <= 0:
                return None
            ticket = object()
            self._waiting.append(ticket)
            served = self._changed.wait_for(
                lambda: self._free and self._waiting[0] is ticket, timeout_s
            )
            self._waiting.remove(ticket)
            self._changed.notify_all()
            return self._free.popleft() if served else None

    def give_back(self, slot: int) -> None:
        with self._changed:
            self._free.append(slot)
            self._changed.notify_all()

    def hold(self, slot: int, writes: Iterable[Write]) -> None:
        """Keep back a slot that these writes, which did not succeed, may yet read from."""
        self._held.hold(slot, writes)

    def review(self) -> None:
        for slot in self._held.review(look_at_write, time.monotonic()):
            self.give_back(slot)
