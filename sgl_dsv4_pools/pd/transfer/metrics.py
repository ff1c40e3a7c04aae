"""What the KV transfer reports to SGLang's Prometheus endpoint."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from sgl_dsv4_pools.protocol.canary import DIRECT, GATHERED, MAPPED

_PATH_LABELS = {DIRECT: "direct", GATHERED: "gathered", MAPPED: "mapped"}
_PREFIX = "sglang:dsv4_pools_"
_SECONDS_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 15, 60)


class HandoffMetrics:
    """One rank's series. `labels` name the rank."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        families = _families(tuple(labels))

        def series(name: str, **extra: str) -> Any:
            return families[name].labels(**labels, **extra)

        self._bytes = {path: series("bytes", path=label) for path, label in _PATH_LABELS.items()}
        self._writes = series("writes")
        self._waits_served = series("waits", outcome="served")
        self._waits_timed_out = series("waits", outcome="zero_copy")
        self._wait_seconds = series("wait_seconds")
        self._handoff_seconds = series("seconds")

    def count_chunk(self, num_writes: int, bytes_by_path: Mapping[str, int]) -> None:
        self._writes.inc(num_writes)
        for path, size in bytes_by_path.items():
            self._bytes[path].inc(size)

    def count_staging_wait(self, seconds: float, timed_out: bool) -> None:
        (self._waits_timed_out if timed_out else self._waits_served).inc()
        self._wait_seconds.inc(seconds)

    def observe_handoff(self, seconds: float) -> None:
        self._handoff_seconds.observe(seconds)


@cache  # a role switch builds a second manager, and Prometheus refuses a name twice
def _families(rank: tuple[str, ...]) -> dict[str, Any]:
    # Not at import: the client picks its multi-process mode when first imported.
    from prometheus_client import Counter, Histogram

    def counter(name: str, text: str, *labels: str) -> Counter:
        return Counter(f"{_PREFIX}{name}_total", text, (*rank, *labels))

    return {
        "bytes": counter("handoff_bytes", "KV bytes posted to decode.", "path"),
        "writes": counter("handoff_writes", "KV writes posted to decode."),
        "waits": counter("staging_waits", "Waits for a staging slot.", "outcome"),
        "wait_seconds": counter("staging_wait_seconds", "Time spent waiting for a staging slot."),
        "seconds": Histogram(
            f"{_PREFIX}handoff_seconds",
            "Time from queueing a request's last chunk to its Success.",
            rank,
            buckets=_SECONDS_BUCKETS,
        ),
    }


def held_pages_gauge(labels: Mapping[str, str]) -> Any:
    return _held_pages(tuple(labels)).labels(**labels)


@cache
def _held_pages(rank: tuple[str, ...]) -> Any:
    from prometheus_client import Gauge

    text = "KV pages of failed requests that a prefill may still be writing to."
    return Gauge(f"{_PREFIX}held_pages", text, rank, multiprocess_mode="mostrecent")
