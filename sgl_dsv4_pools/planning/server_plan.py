"""One server's plan: what it holds, and what does not fit."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sgl_dsv4_pools.config.features import HOST
from sgl_dsv4_pools.config.hicache import why_stock_path
from sgl_dsv4_pools.config.quantities import show_bytes
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import DEFAULT_MEMORY_FRACTION, GB, HostRequest
from sgl_dsv4_pools.launchfiles.launch import HOPPER, Launch
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.gpus import GPUS, generation_of
from sgl_dsv4_pools.planning.models import Model
from sgl_dsv4_pools.planning.plan_options import HICACHE, PlanOptions
from sgl_dsv4_pools.planning.plan_settings import PlanInputs, completed, launch_of
from sgl_dsv4_pools.planning.report import (
    device_report,
    gpu_report,
    host_report,
    launch_report,
    staging_report,
)
from sgl_dsv4_pools.planning.rules.combinations import ALLOCATION_POLICY, LATE_ALLOCATION
from sgl_dsv4_pools.planning.rules.server import require_swa_pages, server_findings

_DEFAULT_GPU, _DEFAULT_PROMPT_TOKENS = "h200", 128 << 10


class NoRoom(ConfigError):
    """The weights leave nothing to plan with. `report` says so."""

    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(report["problems"][0])
        self.report = report


@dataclass(frozen=True)
class ServerPlan:
    start: PlanInputs  # before the options
    options: PlanOptions
    settings: dict[str, str]  # with the options and the host tier
    model: Model
    capacity: Capacity
    report: dict[str, Any]  # the fields of `plan --json`
    gpus_a_node: int

    @property
    def launch(self) -> Launch:
        return self.capacity.launch

    def with_options(self, **changes: Any) -> "ServerPlan":
        return plan_server(self.start, replace(self.options, **changes))

    def prompt_problems(self, tokens: int) -> list[str]:
        problems = []
        if tokens > (pool := self.capacity.device.tokens):
            problems.append(
                f"a prompt of {tokens:,} tokens is larger than the pool of {pool:,}. "
                "Give the cache more room, or its windows less."
            )
        if (context := self.launch.context_tokens) and tokens > context:
            problems.append(
                f"a prompt of {tokens:,} tokens is longer than the --context-length of "
                f"{context:,}. Raise that, or plan for shorter prompts."
            )
        return problems


def plan_server(start: PlanInputs, options: PlanOptions) -> ServerPlan:
    model = start.model(options.model)
    card = options.gpu or (start.command.gpu if start.command else "")
    gpu = GPUS.get(card, GPUS[_DEFAULT_GPU])
    settings = completed(_overridden(start.settings, options), model.shape, gpu)
    request = _host_request(launch_of(settings), options, start.release)
    settings = _with_host(settings, request)
    is_late = launch_of({}, start.others).lookup(ALLOCATION_POLICY) == LATE_ALLOCATION
    if request and is_late and HICACHE not in start.settings:
        settings.setdefault("--hicache-write-policy", "write_back")  # SGLang then takes no other
    launch = launch_of(settings, start.others)
    for finding in server_findings(launch, model.shape, start.release, generation_of(card)):
        if finding.severity == "error":
            raise ConfigError(start.reworded(finding.message))
    report: dict[str, Any] = {"problems": [], "notes": list(start.notes)}
    report |= {"sglang": start.release, "launcher": start.launcher}
    if card in GPUS and options.budget_bytes is None:
        report |= gpu_report(card, model, launch, start.model_names)
    blank = Capacity(launch, model.shape, gpu=generation_of(card) or HOPPER, release=start.release)
    capacity = _sized(replace(blank, host_request=request), options, card, report)
    if capacity.device.swa_pages:
        require_swa_pages(launch, capacity.device.swa_pages, start.release)
    report |= device_report(capacity, options.prompt_tokens or _DEFAULT_PROMPT_TOKENS)
    _add_host(capacity, options, report)
    _add_staging(capacity, options, report)
    report |= launch_report(model.path, start, settings, capacity)
    return ServerPlan(start, options, settings, model, capacity, report, gpu.a_node)


def _overridden(settings: dict[str, str], options: PlanOptions) -> dict[str, str]:
    """Drops a file's settings that have no effect, or that follow from one that is overridden."""
    typed = options.settings
    before, after = launch_of(settings), launch_of(settings | typed)
    is_hosted, has_size = after[HICACHE], before["--hicache-size"] > 0
    is_resized = options.host_gb is not None or "--hicache-ratio" in typed
    is_dropped = {
        "--hicache-size": not is_hosted or is_resized,
        "--hicache-ratio": not is_hosted or bool(options.host_gb) or (has_size and not is_resized),
        "--max-total-tokens": options.tokens is not None,
        "--nnodes": any(before[size] != after[size] for size in ("--tp-size", "--pp-size")),
        "--speculative-num-draft-tokens": "--speculative-num-steps" in typed,
    }
    return {name: text for name, text in settings.items() if not is_dropped.get(name)} | typed


def _host_request(launch: Launch, options: PlanOptions, release: str) -> HostRequest | None:
    size_gb, ratio = options.host_gb or launch["--hicache-size"], launch["--hicache-ratio"]
    share = launch["--hicache-host-memory-fraction"] or launch.plugin.host_memory_fraction
    if options.host_gb and ratio:
        raise ConfigError("give --host-gb or --hicache-ratio, but not both")
    if options.node_bytes is not None:
        share = options.dram_share or share or DEFAULT_MEMORY_FRACTION
        if options.fills_node and not (size_gb or ratio or launch["--disable-radix-cache"]):
            size_gb = largest_host_gb(launch, options.node_bytes, share)
    if not (size_gb or ratio or launch[HICACHE]):
        return None
    if launch.role == "decode" or HOST in launch.plugin.disabled:
        raise ConfigError("this server would have no host tier of ours. Plan one for prefill.")
    if size_gb and (cause := why_stock_path(launch.value, release)):
        raise ConfigError(
            f"with {cause} the host tier is SGLang's own, which takes no size in GB. "
            "Give --hicache-ratio in its place."
        )
    return HostRequest(size_gb=size_gb, ratio=ratio, memory_fraction=share)


def largest_host_gb(launch: Launch, node_bytes: int, share: float) -> int:
    ranks = max(launch.ranks_a_node, 1) * launch.replicas
    return max(int(node_bytes * share) // ranks // GB, 1)


def _with_host(settings: dict[str, str], request: HostRequest | None) -> dict[str, str]:
    if request is None:
        return settings
    settings = settings | {HICACHE: "1"}
    if request.size_gb:
        settings["--hicache-size"] = str(request.size_gb)
    if request.memory_fraction:
        settings["--hicache-host-memory-fraction"] = str(request.memory_fraction)
    return settings


def _sized(blank: Capacity, options: PlanOptions, card: str, report: dict[str, Any]) -> Capacity:
    tokens, room = options.tokens, report.get("estimated_kv_bytes")
    most = tokens or blank.launch["--max-total-tokens"]
    capacity = partial(replace, blank)
    if room is None:
        if most is None and options.budget_bytes is None:
            ways = "--gpu-kv-gb SIZE or --tokens TOKENS"
            if card in GPUS:
                cause = "this config.json does not give the weights' sizes"
                raise ConfigError(f"{cause}, so say what a GPU holds: {ways}")
            raise ConfigError(f"say what a GPU holds: --gpu GPU, {ways}")
        return capacity(tokens=most, budget_bytes=options.budget_bytes)
    estimated = capacity(tokens=most, budget_bytes=room)
    try:
        fitting = estimated.device.tokens
    except ConfigError:
        fitting = 0
    if fitting < (capacity(tokens=tokens).device.tokens if tokens else 1):
        report["problems"].append(
            f"by estimate, {show_bytes(report['estimated_weight_bytes'])} of weights on each "
            f"{card} leave {show_bytes(room)}, which holds {fitting:,} tokens. Use more GPUs, "
            "or give the room that a server has shown with --gpu-kv-gb."
        )
    if tokens:
        return capacity(tokens=tokens)
    if not fitting:
        raise NoRoom(report)
    return estimated


def _add_host(capacity: Capacity, options: PlanOptions, report: dict[str, Any]) -> None:
    try:
        report |= host_report(capacity, capacity.host_request, options.node_bytes)
    except ConfigError as error:
        message = str(error).replace("--hicache-size", "--host-gb")
        message = message.replace("--hicache-host-memory-fraction", "--dram-utilization")
        report["problems"].append(message)
        report |= host_report(capacity, None, None)


def _add_staging(capacity: Capacity, options: PlanOptions, report: dict[str, Any]) -> None:
    headroom = options.headroom_bytes
    report |= staging_report(capacity, report["gpu_pinning_bytes"], headroom)
    budgeted = report["gpu_pinning_bytes"] + capacity.stages[0].exchange_bytes
    if capacity.budget_bytes is not None and capacity.launch.role == "prefill":
        budgeted += capacity.gather_bytes
    if (beyond := report["gpu_staging_bytes"] - budgeted) > headroom:
        report["problems"].append(
            f"{show_bytes(beyond)} of GPU staging is over the headroom of "
            f"{show_bytes(headroom)}. Leave more, or lower --dsv4-pools-staging-mb or the scratch."
        )
