"""A `Capacity` as the fields of `plan --json`."""

import shlex
from typing import Any

from sgl_dsv4_pools.config.features import RETRACTION
from sgl_dsv4_pools.geometry.files import read_json
from sgl_dsv4_pools.geometry.host_budget import GB, PINNED_BYTES_A_GPU_BYTE, HostPlan, HostRequest
from sgl_dsv4_pools.geometry.model import CONFIG_LIMIT_MIB
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.planning.capacity import HOST_COPY_BYTES, Capacity
from sgl_dsv4_pools.planning.gpus import GPUS
from sgl_dsv4_pools.planning.models import Model
from sgl_dsv4_pools.planning.plan_settings import PlanInputs
from sgl_dsv4_pools.planning.weights import static_bytes, weights_of


def gpu_report(card: str, model: Model, launch: Launch) -> dict[str, Any]:
    """Empty where the weights' sizes are not known."""
    config = read_json(model.config, CONFIG_LIMIT_MIB) if model.config else {}
    if (weights := weights_of(model.shape, model.path, config)) is None:
        return {}
    taken = weights.rank_bytes(model.shape, launch)
    room = max(static_bytes(GPUS[card], launch) - taken, 0)
    return {"gpu": card, "estimated_weight_bytes": taken, "estimated_kv_bytes": room}


def device_report(capacity: Capacity, prompt_tokens: int) -> dict[str, Any]:
    layout, device = capacity.layout, capacity.device
    return {
        "kv_entries": len(layout.kv_entries),
        "page_bytes": layout.page_bytes,
        "token_bytes": layout.page_bytes / LOGICAL_PAGE_TOKENS,
        "pages_per_entry": device.pages + 1,
        "pools": [pool._asdict() for pool in capacity.pools()],
        "dp_groups": capacity.launch.attn_dp * capacity.launch.replicas,
        "device_tokens": device.tokens,
        "device_windows": device.swa_pages,
        "device_bytes": max(stage.allocated_bytes(device) for stage in capacity.stages),
        "stock_device_tokens": capacity.stock_device.tokens,
        "handoff_tokens": prompt_tokens,
        "handoff_bytes": layout.transfer_bytes(prompt_tokens),
        "retraction_host_bytes": _retraction_bytes(capacity.launch),
    }


def _retraction_bytes(launch: Launch) -> int:
    """The most for one attention-TP group on a node."""
    is_on = launch.role == "decode" and launch["--pp-size"] == 1
    if is_on and RETRACTION not in launch.plugin.disabled:
        return launch.plugin.retraction_bytes
    return 0


def host_report(
    capacity: Capacity, request: HostRequest | None, node_bytes: int | None
) -> dict[str, Any]:
    plan = capacity.host(request, node_bytes) if request else HostPlan(0, 0)
    ranks = capacity.host_ranks(ours=True)
    each = [rank.region_bytes(plan) // rank.sharers if request else 0 for rank in ranks]
    whole = [size * rank.sharers for size, rank in zip(each, ranks, strict=True)]
    size_gb = (request and request.size_gb) or round(max(each) / GB, 3)
    stock, per_node = capacity.stock_host(size_gb), capacity.launch.ranks_a_node
    by_node = (sum(each[at : at + per_node]) for at in range(0, len(each), per_node))
    return {
        "host_gb_per_rank": size_gb,
        "host_tokens": plan.tokens,
        "host_windows": plan.swa_pages,
        "host_sharers": min(rank.sharers for rank in ranks),
        "host_bytes_per_node": max(by_node) * capacity.launch.replicas,
        "host_is_one_pool": bool(plan.swa_page_blocks),
        "gpu_pinning_bytes": max(each if capacity.exchanges else whole) // PINNED_BYTES_A_GPU_BYTE,
        "stock_host_tokens": stock.tokens,
        "stock_host_windows": stock.swa_pages,
        "stock_gpu_staging_bytes": capacity.stock_staging_bytes(stock),
    }


def staging_report(capacity: Capacity, pinning_bytes: int, headroom: int) -> dict[str, Any]:
    launch = capacity.launch
    may_send = launch.role == "prefill" or "--disaggregation-mode" not in launch.given
    parts = {
        "handoff": capacity.gather_bytes if may_send else 0,
        "host copies": HOST_COPY_BYTES if pinning_bytes else 0,
        "pinning": pinning_bytes,
        "shards": capacity.stages[0].exchange_bytes,
    }
    if launch.plugin.indexer:
        parts["indexer"] = 2 * launch.plugin.scratch_bytes  # the bank, and a call
    return {
        "gpu_staging": {name: size for name, size in parts.items() if size},
        "gpu_staging_bytes": sum(parts.values()),
        "gpu_headroom_bytes": headroom,
    }


def launch_report(
    model_path: str, start: PlanInputs, capacity: Capacity, request: HostRequest | None
) -> dict[str, Any]:
    launch, settings = capacity.launch, start.settings
    values = {
        "--model-path": model_path,
        **{name: launch[name] for name in settings if name in launch.given},
    }
    values["--max-total-tokens"] = capacity.device.tokens
    values["--enable-dsv4-pools"] = True
    if request:
        values["--enable-hierarchical-cache"] = True
        values["--hicache-size"] = request.size_gb or None
        values["--hicache-host-memory-fraction"] = request.memory_fraction
    flags = [
        word
        for name, value in values.items()
        if name.startswith("--") and value is not None
        for word in ([name] if value is True else [name, str(value)])
    ]
    variables = {name: text for name, text in settings.items() if not name.startswith("--")}
    return {"flags": shlex.join([*flags, *start.other_words]), "environment": variables}
