"""What SGLang's own HiCache metrics (hits, bytes and time) do not show."""

from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from sgl_dsv4_pools.hicache.shared_region import HostCopy

_PREFIX = "sglang:dsv4_pools_host_"


class HostMetrics(NamedTuple):
    missed_tokens: Counter
    swa_pages: Gauge


def publish(copy: HostCopy, labels: Mapping[str, str]) -> HostMetrics:
    size = Gauge(
        f"{_PREFIX}bytes",
        "This rank's share of the host tier, so that ranks add up.",
        (*labels, "pool"),
        multiprocess_mode="mostrecent",
    )
    plan, sizes = copy.plan, copy.sizes
    page_bytes, swa_page_bytes = sizes.item_bytes(plan)
    size.labels(**labels, pool="pages").set(plan.pages * page_bytes / sizes.sharers)
    size.labels(**labels, pool="windows").set(plan.swa_pages * swa_page_bytes / sizes.sharers)
    missed = Counter(
        f"{_PREFIX}window_miss_tokens_total",
        "Tokens recomputed although their pages were cached, for want of a window.",
        tuple(labels),
    )
    text = "Windows in the host tier, as of the last request."
    swa_pages = Gauge(f"{_PREFIX}windows", text, tuple(labels), multiprocess_mode="mostrecent")
    return HostMetrics(missed.labels(**labels), swa_pages.labels(**labels))
