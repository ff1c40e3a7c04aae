"""What SGLang needs to run without its GPU kernel package, and on a CPU.

Each change is made as its module is imported. None touches the pools' bytes, the
scheduler or the connectors' logic, except the flip that a test may ask for.
"""

import functools
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from sgl_dsv4_pools.testing.patching import Patch, patch_on_import
from sgl_dsv4_pools.testing.weightless.setup import BUDGET_VARIABLE, FLIP_FILE_VARIABLE

_keep_alive: list[object] = []


def install() -> None:
    patches: dict[str, Patch] = {
        "torchvision.extension": _declare_vision_ops,
        "sglang.srt.layers.attention.attention_registry": _replace_attention,
    }
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        patches |= {
            "sglang.srt.mem_cache.kv_cache_configurator": _allow_fp8_cache,
            "sglang.srt.disaggregation.prefill": _use_cpu_events,
            "sglang.srt.mem_cache.memory_pool_host": _copy_with_torch,
            "sglang.srt.mem_cache.pool_host.common": _skip_pinning,
            "sglang.srt.arg_groups.speculative_hook": _allow_dspark,
            "sglang.srt.speculative.dspark_components.dspark_worker_v2": _skip_stream_records,
            "sglang.srt.mem_cache.allocation": _write_slots_with_torch,
            "sglang.kernels.ops.speculative.cache_locs": _read_slots_with_torch,
            "dynamo.sglang": _without_video,
            "nixl": _register_vram_as_dram,
        }
    patch_on_import(patches | requested_patches())
    sys.meta_path.append(_AbsentKernels())  # last, so that an installed package wins


def requested_patches() -> dict[str, Patch]:
    """The changes that this process's environment asks for, by the module that they change."""
    patches: dict[str, Patch] = {}
    if FLIP_FILE_VARIABLE in os.environ:
        patches["sglang.srt.disaggregation.decode"] = _flip_on_arrival
    if BUDGET_VARIABLE in os.environ:
        patches["sglang.srt.model_executor.model_runner"] = _fix_budget
    return patches


def _declare_vision_ops(extension: Any) -> None:
    """Beside a CPU torch, torchvision's library fails to load, and its import needs these."""
    import torch

    if not extension._has_ops():
        library = torch.library.Library("torchvision", "FRAGMENT")
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        _keep_alive.append(library)


def _replace_attention(registry: Any) -> None:
    def build(runner: Any) -> Any:
        from sgl_dsv4_pools.testing.weightless.attention import NoAttention

        return NoAttention(runner)

    registry.ATTENTION_BACKENDS["dsv4"] = build


def _flip_on_arrival(decode: Any) -> None:
    """As a faulty fabric would, where the flip file reads `arrived:ENTRY/LAYER`."""
    commit = decode.DecodeTransferQueue._commit_transfer_to_req

    @functools.wraps(commit)
    def flip_and_commit(queue: Any, arrived: Any, *args: Any, **kwargs: Any) -> Any:
        from sgl_dsv4_pools.verify.canaries import items_of
        from sgl_dsv4_pools.verify.digests import entry_rows

        wanted, req = Path(os.environ[FLIP_FILE_VARIABLE]).read_text().strip(), arrived.req
        items = items_of(queue.scheduler, req, len(req.origin_input_ids), 0)
        for entry, rows in entry_rows(queue.scheduler.token_to_kv_pool_allocator.get_kvcache()):
            if wanted == f"arrived:{entry.name}/{entry.layer}":
                rows[items[entry.component][-1:], 0] ^= 1
        return commit(queue, arrived, *args, **kwargs)

    decode.DecodeTransferQueue._commit_transfer_to_req = flip_and_commit


def _fix_budget(_: Any) -> None:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    KVCacheConfigurator._profile_available_bytes = lambda *_, **__: int(os.environ[BUDGET_VARIABLE])


def _allow_fp8_cache(configurator: Any) -> None:
    """V4's pools must be fp8, which SGLang refuses on a CPU for its attention kernels' sake."""
    platform = configurator.current_platform

    class AnyDevice:
        def __getattr__(self, name: str) -> Any:
            return (lambda: False) if name == "is_cpu" else getattr(platform, name)

    configurator.current_platform = AnyDevice()


def _allow_dspark(hook: Any) -> None:
    """SGLang refuses DSpark on a CPU, though each of its kernels has a twin in plain torch."""
    if not (handle := getattr(hook, "_handle_dspark", None)):
        return
    view = hook.resolving_view

    class OnCuda:
        def __init__(self, server_args: Any) -> None:
            self._view = view(server_args)

        def __getattr__(self, name: str) -> Any:
            return "cuda" if name == "device" else getattr(self._view, name)

    def handle_as_on_cuda(server_args: Any) -> None:
        hook.resolving_view = OnCuda
        try:
            handle(server_args)
        finally:
            hook.resolving_view = view

    hook._handle_dspark = handle_as_on_cuda


def _skip_stream_records(_: Any) -> None:
    """The DSpark worker tells the allocator of its stream whatever the device."""
    import torch

    torch.Tensor.record_stream = lambda *_: None


def _write_slots_with_torch(allocation: Any) -> None:
    """Speculation enters a batch's new slots in the requests' table by a kernel of the package."""

    def write(requests: Any, table: Any, starts: Any, ends: Any, slots: Any, _: int) -> None:
        places = _places(requests, starts, ends)
        table[places] = slots[: len(places[0])].to(table.dtype)

    allocation.assign_req_to_token_pool_cpu = write


def _read_slots_with_torch(cache_locs: Any) -> None:
    """And it reads them back by another."""

    def read(requests: Any, table: Any, starts: Any, ends: Any, slots: Any, _: int) -> None:
        places = _places(requests, starts, ends)
        slots[: len(places[0])] = table[places]

    cache_locs.assign_extend_cache_locs_cpu = read


def _places(requests: Any, starts: Any, ends: Any) -> tuple[Any, Any]:
    """The rows and columns of each request's positions from its start to its end."""
    import torch

    columns = torch.cat(list(map(torch.arange, starts.tolist(), ends.tolist())))
    return requests.repeat_interleave(ends - starts), columns


def _use_cpu_events(_: Any) -> None:
    """Prefill makes a CUDA event for a cached prefix whatever the device."""
    import torch

    torch.cuda.Event = torch.cpu.Event


def _copy_with_torch(host_pools: Any) -> None:
    """HiCache's `direct` backend with the `layer_first` layout has this one copy kernel."""
    import torch

    def copy(
        src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, page_size: int
    ) -> None:
        for layers in zip(src_layers, dst_layers, strict=True):
            source, target = (layer.view(torch.int64) for layer in layers)  # as ours copies
            target.index_copy_(0, dst_indices, source.index_select(0, src_indices))

    host_pools.transfer_kv_direct = copy
    for pool in ("DeepSeekV4PagedHostPool", "DeepSeekV4StateHostPool"):
        # A storage backend reads each page into a fresh buffer, pinned if the pool says so.
        getattr(host_pools, pool).pin_memory = property(lambda _: False, lambda *_: None)


def _without_video(_: Any) -> None:
    """Dynamo imports a video model if it can, and on a CPU that import needs the kernel package."""
    sys.modules["sglang.srt.multimodal.processors.qwen_vl"] = None  # type: ignore[assignment]


def _skip_pinning(host_common: Any) -> None:
    host_common._cuda_host_register = lambda *args, **kwargs: None


def _register_vram_as_dram(_: Any) -> None:
    """SGLang tells NIXL that the pools are GPU memory."""
    api = importlib.import_module("nixl._api")
    init = api.nixl_agent.__init__

    def init_on_cpu(agent: Any, *args: Any, **kwargs: Any) -> None:
        init(agent, *args, **kwargs)
        agent.nixl_mems["VRAM"] = agent.nixl_mems["DRAM"]

    api.nixl_agent.__init__ = init_on_cpu


class _AbsentKernel(ModuleType):
    """Any name imports from it, and calling one raises, so no result can come from a stub."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "scalar_type":
            raise AttributeError(name)
        return _AbsentKernel(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{self.__name__} needs the sglang-kernel package")


class _AbsentKernels:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        # SGLang has its own fallback for a missing scalar_type.
        if name.partition(".")[0] != "sgl_kernel" or name == "sgl_kernel.scalar_type":
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=True)

    def create_module(self, spec: Any) -> ModuleType:
        return _AbsentKernel(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is nothing to run."""
