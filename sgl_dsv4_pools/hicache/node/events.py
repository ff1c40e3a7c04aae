"""The KV events of a restored tier, which wait for the router and then go out a few at a time."""

import pickle
import time
from collections import deque

# A router subscribes only once the server is up, and would miss earlier events.
_HOLD_S = 30.0
_BYTES_A_STEP = 1 << 20  # about 300,000 tokens


class EventBacklog:
    """Pickled, because as objects a large tier's events take a gigabyte."""

    def __init__(self) -> None:
        self._batches: deque[bytes] = deque()
        self._held_until = 0.0

    def hold(self, events: list[object]) -> None:
        self._held_until = time.monotonic() + _HOLD_S
        self._add(events)

    def release(self) -> None:
        self._held_until = 0.0

    def take(self, new_events: list[object]) -> list[object]:
        """Those to publish now. New events keep their place behind the older ones."""
        if not self._batches:
            return new_events
        self._add(new_events)
        events, taken_bytes = [], 0
        while self._batches and taken_bytes < _BYTES_A_STEP and time.monotonic() > self._held_until:
            taken_bytes += len(batch := self._batches.popleft())
            events += pickle.loads(batch)
        return events

    def _add(self, events: list[object]) -> None:
        if events:
            self._batches.append(pickle.dumps(events))
