"""Memory that a write may still touch stays out of use.

It is free again once each of its writers has ended, or has been silent for its limit. Prefill's
acknowledgements and decode's pages both follow that rule.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import KVManager

Held = TypeVar("Held")
Writer = TypeVar("Writer")

# SGLang's waiting timeout is no guide: public recipes set it to 28 hours.
_HOLD_LIMIT_S = 300.0


def release_timeout_s() -> float:
    """SGLang's own hold. Without an acknowledgement ours is never shorter."""
    return envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.get()


def hold_limit_s() -> float:
    """For a write that can be neither seen nor fenced off."""
    is_given = envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.is_set()
    return release_timeout_s() if is_given else _HOLD_LIMIT_S


def retransmission_limit_s() -> float:
    """For which prefill tries to reach a silent decode. It stops well before decode's hold ends."""
    return hold_limit_s() / 5


def defers_release() -> bool:
    return envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE.get()


class Observation(NamedTuple):
    """What a look at a writer shows: for how long it may look so before it counts as ended."""

    limit_s: float


ENDED, ALIVE = Observation(0), Observation(math.inf)


def silent(limit_s: float) -> Observation:
    return Observation(limit_s)


@dataclass
class _Awaited(Generic[Writer]):
    writer: Writer
    silent_since: float | None = None
    has_ended: bool = False

    def see(self, observation: Observation, now: float) -> None:
        if observation == ALIVE:
            self.silent_since = None
            return
        # From the first look, not from the last sign of life: we may have been frozen ourselves.
        self.silent_since = now if self.silent_since is None else self.silent_since
        self.has_ended = now - self.silent_since >= observation.limit_s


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

    def review(self, look: Callable[[Held, Writer], Observation], now: float) -> list[Held]:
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
_posted: ContextVar[list[Write]] = ContextVar("dsv4_pools_posted")


def look_at_write(_: object, has_ended: Write) -> Observation:
    return ENDED if has_ended() else ALIVE


class OpenWrites:
    """On prefill: the writes that a failed request leaves behind."""

    def __init__(self, prefill: KVManager, proves: bool) -> None:
        self._prefill, self._proves = prefill, proves
        self.rooms: Holds[int, Write] = Holds()

    @staticmethod
    def of_this_thread() -> list[Write]:
        """A transfer thread's writes that did not succeed. It sends one chunk at a time."""
        if _posted.get(None) is None:
            _posted.set([])
        return _posted.get()

    def hold(self, room: int) -> None:
        """The chunk that this thread was sending has failed."""
        if (writes := self.of_this_thread()) and self._proves:
            self.rooms.hold(room, writes)
        writes.clear()

    def check(self) -> None:
        for room in self.rooms.review(look_at_write, time.monotonic()):
            self._prefill._maybe_ack_drained_abort(room)


def unprovable_write() -> Write:
    """One whose end the transport will not show."""
    given_up_at = time.monotonic()
    return lambda: time.monotonic() >= given_up_at + hold_limit_s()
