"""The host tier and decode's cache, as a replay shows them to be needed."""

from collections.abc import Sequence

from sgl_dsv4_pools.config.features import DECODE_CACHE, DECODE_RADIX
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import DEFAULT_MEMORY_FRACTION, GB
from sgl_dsv4_pools.planning.features import features_off
from sgl_dsv4_pools.planning.server_plan import ServerPlan, largest_host_gb


def with_host_for(plan: ServerPlan, knee_gb: int) -> ServerPlan:
    """A size that was typed stands, and a file's tier may grow but never shrinks."""
    options, planned_gb = plan.options, plan.report["host_gb_per_rank"]
    if options.host_gb or "--hicache-ratio" in options.settings or plan.launch.role == "decode":
        return plan
    try:
        if options.node_bytes is not None:
            unfilled = plan.with_options(fills_node=False)
            if unfilled.settings != plan.settings:  # so the tier is the largest that fits
                size_gb = min(knee_gb, int(planned_gb))
                return _resized(unfilled, size_gb) if size_gb else unfilled
        size_gb = min(knee_gb, room_gb(plan))
        return _resized(plan, size_gb) if size_gb > planned_gb + 1 else plan
    except ConfigError:  # as when the knee is below the smallest tier that a server takes
        return plan


def room_gb(plan: ServerPlan) -> int:
    """The host memory that a rank is known to have: its share of the node, or what stock takes."""
    capacity, request = plan.capacity, plan.capacity.host_request
    if request is None or capacity.why_stock_path:
        return 0
    if plan.options.node_bytes is not None:
        share = request.memory_fraction or DEFAULT_MEMORY_FRACTION
        return largest_host_gb(plan.launch, plan.options.node_bytes, share)
    return max(capacity.host_rank_bytes(capacity.stock_host_as_asked(), ours=False)) // GB


def with_decode_cache(plans: Sequence[ServerPlan]) -> list[ServerPlan] | None:
    """None if one of them cannot have it."""
    try:
        cached = [
            plan.with_options(settings=plan.options.settings | {DECODE_RADIX: "1"})
            for plan in plans
        ]
    except ConfigError:
        return None
    return None if any(DECODE_CACHE in features_off(plan.capacity) for plan in cached) else cached


def _resized(plan: ServerPlan, size_gb: int) -> ServerPlan:
    resized = plan.with_options(host_gb=size_gb)
    return plan if resized.report["problems"] else resized
