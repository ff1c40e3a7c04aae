"""A `Capacity` as the fields of `plan --json`."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sgl_dsv4_pools.config.features import RETRACTION
from sgl_dsv4_pools.geometry.files import read_json
from sgl_dsv4_pools.geometry.host_budget import GB, PINNED_BYTES_A_GPU_BYTE, HostPlan, HostRequest
from sgl_dsv4_pools.geometry.model import CONFIG_LIMIT_MIB
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.planning.capacity import HOST_COPY_BYTES, Capacity
from sgl_dsv4_pools.planning.expert_format import expert_format
from sgl_dsv4_pools.planning.features import features_off
from sgl_dsv4_pools.planning.gpus import GPUS
from sgl_dsv4_pools.planning.models import Model
from sgl_dsv4_pools.planning.plan_settings import ENABLE, FP4_EXPERTS, PlanInputs
from sgl_dsv4_pools.planning.respelling import for_launcher, typed_settings
from sgl_dsv4_pools.planning.rules.fixes import fixed
from sgl_dsv4_pools.planning.weights import has_tables_on_host, static_bytes, weights_of

_DEQUANTIZE = "SGLANG_DSV4_FP4_DEQUANT"
_HOST_FLAGS = ("--enable-hierarchical-cache", "--hicache-size", "--hicache-host-memory-fraction")


def gpu_report(card: str, model: Model, launch: Launch, names: Sequence[str]) -> dict[str, Any]:
    """Empty where the weights' sizes are not known. `names` are the model's other names."""
    config = read_json(model.config, CONFIG_LIMIT_MIB) if model.config else {}
    config = {**(config.get("text_config") or {}), **config}
    if (weights := weights_of(model.shape, config)) is None:
        return {}
    experts = expert_format([model.path, *names], config, model.config and model.config.parent)
    if experts == "fp4" and (launch.lookup(FP4_EXPERTS) is False or launch.lookup(_DEQUANTIZE)):
        experts = "fp8"
    taken = weights._replace(expert_format=experts).rank_bytes(model.shape, launch)
    return {
        "gpu": card,
        "estimated_weight_bytes": taken,
        "estimated_kv_bytes": max(static_bytes(GPUS[card], launch) - taken, 0),
        "expert_format": experts,
        "host_table_bytes": weights.table_bytes if has_tables_on_host(launch) else 0,
    }


def device_report(capacity: Capacity, prompt_tokens: int) -> dict[str, Any]:
    layout, device = capacity.layout, capacity.device
    return {
        "kv_entries": len(layout.kv_entries),
        "page_bytes": layout.page_bytes,
        "token_bytes": layout.page_bytes / LOGICAL_PAGE_TOKENS,
        "pages_per_entry": device.pages + 1,
        "pools": [pool._asdict() for pool in capacity.pools()],
        "dp_groups": capacity.launch.attn_dp * capacity.launch.replicas,
        "nodes": capacity.launch["--nnodes"],
        "device_tokens": device.tokens,
        "device_windows": device.swa_pages,
        "device_bytes": max(stage.allocated_bytes(device) for stage in capacity.stages),
        "stock_device_tokens": capacity.stock_device.tokens,
        "handoff_tokens": prompt_tokens,
        "handoff_bytes": layout.transfer_bytes(prompt_tokens),
        "retraction_host_bytes": _retraction_bytes(capacity),
    }


def _retraction_bytes(capacity: Capacity) -> int:
    """The most for one attention-TP group on a node."""
    return 0 if RETRACTION in features_off(capacity) else capacity.launch.plugin.retraction_bytes


def host_report(
    capacity: Capacity, request: HostRequest | None, node_bytes: int | None
) -> dict[str, Any]:
    plan = capacity.host(request, node_bytes) if request else HostPlan(0, 0)
    ranks = capacity.host_ranks(ours=True)
    each = capacity.host_rank_bytes(plan, ours=True)
    whole = [size * rank.sharers for size, rank in zip(each, ranks, strict=True)]
    size_gb = (request and request.size_gb) or round(max(each) / GB, 3)
    stock = capacity.stock_host(size_gb)
    return {
        "host_gb_per_rank": size_gb,
        "host_tokens": plan.tokens,
        "host_windows": plan.swa_pages,
        "host_window_bytes": max(rank.item_bytes(plan)[1] for rank in ranks),
        "host_sharers": min(rank.sharers for rank in ranks),
        "host_bytes_per_node": capacity.host_node_bytes(plan, ours=True),
        "host_is_one_pool": bool(plan.swa_page_blocks),
        "gpu_pinning_bytes": max(each if capacity.exchanges else whole) // PINNED_BYTES_A_GPU_BYTE,
        "stock_host_tokens": stock.tokens,
        "stock_host_windows": stock.swa_pages,
        "stock_host_window_bytes": max(rank.untrimmed.swa_page_bytes for rank in ranks),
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
    model_path: str, start: PlanInputs, settings: dict[str, str], capacity: Capacity
) -> dict[str, Any]:
    own = {
        "--model-path": model_path,
        **{name: text for name, text in settings.items() if name not in _HOST_FLAGS},
        "--max-total-tokens": str(capacity.device.tokens),
        ENABLE: "1",
        **{name: settings[name] for name in _HOST_FLAGS if name in settings},
    }
    others = (item for item in start.others if item.name not in settings)
    command = replace(start.command or Command((), ""), typed=(*typed_settings(own), *others))
    typed = fixed(for_launcher(command), start.release).typed
    return {
        "flags": shlex.join(word for item in typed for word in item.words),
        "environment": {item.name: item.text for item in typed if not item.words},
    }
