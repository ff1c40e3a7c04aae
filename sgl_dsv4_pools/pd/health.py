"""Refused peers and failed transfers by cause, and whether this rank can pair at all."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import cache

from sgl_dsv4_pools.compat.failures import sglang_cause
from sgl_dsv4_pools.protocol.causes import Cause, stated_cause
from sgl_dsv4_pools.protocol.description import NO_SHARDS_SENT, NO_SHARDS_TAKEN, Description
from sgl_dsv4_pools.protocol.readiness import Peers
from sgl_dsv4_pools.protocol.weights import WeightDigests

RECENT_REFUSAL_S = 60.0
_RECENT_ROOMS = 1024
_PREFIX = "sglang:dsv4_pools_"


class Health:
    def __init__(self, labels: dict[str, str]) -> None:
        from prometheus_client import Counter, Gauge  # it picks its mode when first imported

        names = (*labels, "cause")
        refused = Counter(f"{_PREFIX}refused_peers_total", "Peers that were refused.", names)
        failed = Counter(f"{_PREFIX}failed_handoffs_total", "KV transfers that failed.", names)
        self._refused = {
            cause: refused.labels(**labels, cause=cause.value)
            for cause in (Cause.LAYOUT, Cause.OTHER)
        }
        self._failed = {cause: failed.labels(**labels, cause=cause.value) for cause in Cause}
        text = "0 if this rank matches none of its peers, or failed requests hold most memory."
        ready = Gauge(f"{_PREFIX}ready", text, tuple(labels), multiprocess_mode="mostrecent")
        self._ready = ready.labels(**labels)
        self._peer_counts = Gauge(
            f"{_PREFIX}peers",
            "The peers that this rank has met, by whether they match it.",
            (*labels, "layout", "state"),
            multiprocess_mode="mostrecent",
        )
        self._labels, self._layout = labels, ""
        self._counted: deque[int] = deque(maxlen=_RECENT_ROOMS)
        self._starved: str | None = None
        self._peers: Callable[[], Peers] = Peers
        self._weights: Callable[[], WeightDigests] = dict
        self._served_with: WeightDigests | None = None
        self._refused_at = -math.inf
        self.check()

    def follow(
        self,
        peers: Callable[[], Peers],
        description: Description,
        weights: Callable[[], WeightDigests],
    ) -> None:
        """Any thread may call `peers`."""
        self._peers, self._layout, self._weights = peers, description.layout_digest, weights
        self.check()

    def peers(self) -> Peers:
        is_quiet = time.monotonic() > self._refused_at + RECENT_REFUSAL_S
        return self._peers()._replace(is_trusted=is_quiet and self._served_with == self._weights())

    def served(self) -> None:
        self._served_with = self._weights()

    def refused_peer(self, reason: str) -> None:
        lacks_plugin = reason in (NO_SHARDS_SENT, NO_SHARDS_TAKEN)
        self._refused[Cause.OTHER if lacks_plugin else Cause.LAYOUT].inc()

    def failed(self, room: int, reason: str) -> None:
        if room in self._counted:  # the first reason is the cause, and the rest follow from it
            return
        self._counted.append(room)
        cause = stated_cause(reason) or sglang_cause(reason)
        self._failed[cause].inc()
        if cause in (Cause.LAYOUT, Cause.WEIGHTS):
            self._refused_at = time.monotonic()
            self.check()

    def starved(self, why: str | None) -> None:
        self._starved = why

    def why_not_ready(self) -> str | None:
        return self.peers().why_not_ready() or self._starved

    def check(self) -> None:
        self._ready.set(self.why_not_ready() is None)
        if self._layout:
            peers = self.peers()
            counts = {"matching": peers.num_matching, "mismatched": len(peers.mismatches)}
            for state, count in counts.items():
                self._peer_counts.labels(**self._labels, layout=self._layout, state=state).set(
                    count
                )


@cache  # a role switch builds a second manager, and Prometheus refuses a name twice
def health_of(labels: tuple[tuple[str, str], ...]) -> Health:
    return Health(dict(labels))
