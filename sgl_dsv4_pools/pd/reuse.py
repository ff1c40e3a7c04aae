"""The rule of reuse: memory that a write may still touch stays out of use.

It is free again once each of its writers has ended, or has been silent for its limit. Time
alone frees nothing. Prefill's acknowledgements and decode's pages both follow it.
"""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Held = TypeVar("Held")
Writer = TypeVar("Writer")


class Sign(NamedTuple):
    """What a look at a writer shows: for how long it may look so before it counts as ended."""

    limit_s: float


ENDED, ALIVE = Sign(0), Sign(math.inf)


def silent(limit_s: float) -> Sign:
    return Sign(limit_s)


@dataclass
class _Awaited(Generic[Writer]):
    writer: Writer
    silent_since: float | None = None
    has_ended: bool = False

    def see(self, sign: Sign, now: float) -> None:
        if sign == ALIVE:
            self.silent_since = None
            return
        # From the first look, not from the last sign of life: we may have been frozen ourselves.
        self.silent_since = now if self.silent_since is None else self.silent_since
        self.has_ended = now - self.silent_since >= sign.limit_s


class Holds(Generic[Held, Writer]):
    """Any thread may hold something, and one reviews."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awaited: dict[Held, list[_Awaited[Writer]]] = {}

    def __contains__(self, held: Held) -> bool:
        return held in self._awaited

    def held(self) -> list[Held]:
        return list(self._awaited)

    def hold(self, held: Held, writers: Iterable[Writer]) -> None:
        with self._lock:
            self._awaited[held] = [*self._awaited.get(held, ()), *map(_Awaited, writers)]

    def drop(self, held: Held) -> None:
        """For what has been proved free in another way."""
        with self._lock:
            self._awaited.pop(held, None)

    def review(self, look: Callable[[Held, Writer], Sign], now: float) -> list[Held]:
        """What has become free. `look` may be slow, so it runs outside the lock."""
        for held, writers in list(self._awaited.items()):
            for awaited in writers:
                if not awaited.has_ended:
                    awaited.see(look(held, awaited.writer), now)
        with self._lock:
            free = [held for held, ws in self._awaited.items() if all(w.has_ended for w in ws)]
            for held in free:
                del self._awaited[held]
        return free


Write = Callable[[], bool]  # one that this rank posted: whether it has ended


def look_at_write(_: object, has_ended: Write) -> Sign:
    return ENDED if has_ended() else ALIVE
