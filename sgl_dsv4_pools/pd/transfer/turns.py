"""Whose turn it is to use the staging buffer. Shared by all transfer threads."""

import threading
import time
from collections import deque

MAX_WAIT_S = 0.05


class Turns:
    """A chunk has the whole buffer, in order of asking."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken_at: float | None = None
        self._waiting: deque[object] = deque()

    @property
    def is_free(self) -> bool:
        return self._taken_at is None

    def take(self, timeout_s: float = 0.0) -> bool:
        """Nobody waits for a turn that has lasted long already: its link may have stalled."""
        with self._changed:
            if self._taken_at is not None:
                timeout_s = min(timeout_s, self._taken_at + MAX_WAIT_S - time.monotonic())
            self._waiting.append(ticket := object())
            served = self._changed.wait_for(
                lambda: self.is_free and self._waiting[0] is ticket, min(timeout_s, MAX_WAIT_S)
            )
            self._waiting.remove(ticket)
            self._changed.notify_all()
            if served:
                self._taken_at = time.monotonic()
            return served

    def give_back(self) -> None:
        with self._changed:
            self._taken_at = None
            self._changed.notify_all()
