"""Who may use which slot of the staging buffer. Shared by all transfer threads."""

import threading
import time
from collections import deque
from collections.abc import Callable

# Transports stop a failed write within about 5 s. This is how long SGLang itself holds
# the destination pages of such a write.
QUARANTINE_S = 30.0


class Slots:
    """Hands out slot numbers in order of asking, so a long handoff starves no other."""

    def __init__(self, count: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._free = deque(range(count))
        self._waiting: deque[object] = deque()
        self._quarantined: dict[int, tuple[float, Callable[[], bool]]] = {}

    @property
    def num_free(self) -> int:
        with self._changed:
            self._end_quarantines()
            return len(self._free)

    def take(self, timeout_s: float = 0.0) -> int | None:
        with self._changed:
            self._end_quarantines()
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

    def quarantine(self, slot: int, still_writing: Callable[[], bool]) -> None:
        """Hold back a slot whose write did not succeed, and so may yet read from it."""
        with self._changed:
            self._quarantined[slot] = (self._clock() + QUARANTINE_S, still_writing)

    def _end_quarantines(self) -> None:
        for slot, (until, still_writing) in list(self._quarantined.items()):
            if self._clock() >= until and not still_writing():
                del self._quarantined[slot]
                self.give_back(slot)
