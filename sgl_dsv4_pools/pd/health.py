"""Refused peers and failed transfers by cause, and whether this rank can pair at all."""

import re
import time
from collections import deque
from functools import cache

MEMORY_S = 60.0
_RECENT_ROOMS = 1024
LAYOUT, WEIGHTS, CHECKSUM, ABORTED, OTHER = "layout", "weights", "checksum", "aborted", "other"
REFUSALS = (LAYOUT, WEIGHTS)
_PATTERNS = {
    OTHER: "prompt's length|prefill rejected",  # the rest of their words may be the client's
    WEIGHTS: "disagree on the weights",
    CHECKSUM: "checksum",
    LAYOUT: "disagree|cannot pair|mismatch|prefill speculates",
    "peer_down": "has exited|lost connection|is down|not alive",
    "timeout": "timed out|timeout",
    "bad_pages": "outside",
    ABORTED: "abort|gave this request up",
    "transport": "nixl|mooncake|transfer|failed to send|write",
}
CAUSES = tuple(_PATTERNS)


def cause_of(reason: str) -> str:
    """In one word, from the reason that either side gave."""
    return next((c for c, words in _PATTERNS.items() if re.search(words, reason, re.I)), OTHER)


class Health:
    def __init__(self, labels: dict[str, str]) -> None:
        from prometheus_client import Counter, Gauge  # it picks its mode when first imported

        prefix, names = "sglang:dsv4_pools_", (*labels, "cause")
        refused = Counter(f"{prefix}refused_peers_total", "Peers that were refused.", names)
        failed = Counter(f"{prefix}failed_handoffs_total", "KV transfers that failed.", names)
        self._refused = {cause: refused.labels(**labels, cause=cause) for cause in (LAYOUT, OTHER)}
        self._failed = {cause: failed.labels(**labels, cause=cause) for cause in CAUSES}
        text = "0 if transfers are refused and none succeeds, or failed ones hold most memory."
        ready = Gauge(f"{prefix}ready", text, tuple(labels), multiprocess_mode="mostrecent")
        self._ready = ready.labels(**labels)
        self._counted: deque[int] = deque(maxlen=_RECENT_ROOMS)
        self._refusal, self._refused_at, self._served_at = "", -MEMORY_S, -MEMORY_S
        self._starved: str | None = None
        self.check()

    def refused_peer(self, reason: str) -> None:
        self._refused[LAYOUT if cause_of(reason) == LAYOUT else OTHER].inc()

    def failed(self, room: int, reason: str) -> None:
        if room in self._counted:  # the first reason is the cause, and the rest follow from it
            return
        self._counted.append(room)
        self._failed[cause := cause_of(reason)].inc()
        if cause in REFUSALS:
            self._refusal, self._refused_at = reason, time.monotonic()
            self.check()

    def served(self) -> None:
        self._served_at = time.monotonic()

    def starved(self, why: str | None) -> None:
        self._starved = why

    def why_not_ready(self) -> str | None:
        since = time.monotonic() - MEMORY_S
        return self._refusal if self._served_at < since < self._refused_at else self._starved

    def check(self) -> None:
        self._ready.set(self.why_not_ready() is None)


@cache  # a role switch builds a second manager, and Prometheus refuses a name twice
def health_of(labels: tuple[tuple[str, str], ...]) -> Health:
    return Health(dict(labels))
