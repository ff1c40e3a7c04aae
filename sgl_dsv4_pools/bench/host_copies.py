"""Backups and loads through SGLang's controller, timed. Runs in a child process."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.components import CacheTransferPhase, ComponentType

from sgl_dsv4_pools.geometry.host_budget import pinning_bytes
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers, HostIds, HostPool
from sgl_dsv4_pools.kernels.host_copy import SKIPPED
from sgl_dsv4_pools.testing.rigs.host_rank import HostRankBench

_ROUNDS = 8


class Timing(NamedTuple):
    ms: float
    held_ms: float  # until the call returned


class CopyBench(HostRankBench):
    def measured_start(self, *args: Any) -> dict[str, float]:
        """Build a cache, and say what that took."""
        self.stop()
        device_bytes, began = self._device_bytes(), time.perf_counter()
        plan = self.start(*args)
        seconds = time.perf_counter() - began
        sizes = self._buffers().sizes(self.cache.token_to_kv_pool_allocator)
        return {
            "tokens": plan.tokens,
            "host_bytes": sizes.pool_bytes(plan),
            "staging_bytes": self._device_bytes() - device_bytes - self._cache_bytes(),
            "seconds": self.tier.copy.seconds if args[0] else seconds,
        }

    def pinned_start(self, request: Any, exchanges: bool) -> tuple[int, int]:
        """What all ranks together take from the GPU outside torch, and what `plan` says for one."""
        self.stop()
        self.no_exchange_because = None if exchanges else "the baseline"
        before = self._free_on_gpu()
        self.start(True, request)
        self.count_loads()
        planned = pinning_bytes(request, self.spec.world_size, 0, exchanges)
        return before - self._free_on_gpu(), planned

    def _free_on_gpu(self) -> int:
        """With what torch holds in any rank counted as free."""
        dist.all_reduce(held := torch.tensor(torch.cuda.memory_reserved()))
        free = torch.cuda.mem_get_info()[0]
        dist.barrier()
        return free + int(held)

    def count_loads(self) -> None:
        """From here on, the blocks that this rank's kernels are told to read from the host."""
        engine = self.cache.cache_controller.l2_transfer_engine
        prepare, self._loaded_blocks = engine._prepare, 0

        def counting(slots: list[Any], routes: list[HostIds], stream: torch.Stream) -> Any:
            if stream is engine.host_to_device_stream:
                self._loaded_blocks += sum(int((each[:, 1:] != SKIPPED).sum()) for each in routes)
            return prepare(slots, routes, stream)

        engine._prepare = counting

    def loaded_bytes(self) -> float:
        """By this rank, for each load of `copies`."""
        return self._loaded_blocks * self.cache.full_kv_pool_host.blocks.rows.shape[1] / _ROUNDS

    def copies(self, num_pages: int) -> dict[str, Any]:
        """Scattered pages and one SWA page: out to scattered host pages, and back to others."""
        buffers, controller = self._buffers(), self.cache.cache_controller
        backups, loads, intact = [], [], True
        torch.manual_seed(0)  # ranks that share a copy hold the same bytes
        for _ in range(_ROUNDS):
            self._scatter_host_pages()
            pages = 1 + torch.randperm(self.spec.device_pages, device=self.spec.device)
            swa_pages = 1 + torch.randperm(self.spec.device_swa_pages, device=self.spec.device)
            moves = [(pages[:num_pages], pages[-num_pages:]), (swa_pages[:1], swa_pages[-1:])]
            rows = [
                (b.rows, *move) for held, move in zip(buffers, moves, strict=True) for b in held
            ]
            for buffer, source, target in rows:
                buffer[source], buffer[target] = torch.randint_like(buffer[source], 256), 0
            (source, target), (swa_page, new_swa_page) = (map(_slots, move) for move in moves)

            out = PoolTransfer(name=PoolName.SWA, device_indices=swa_page)
            extra = self._with_sidecars(CacheTransferPhase.BACKUP_HOST, source, out)
            host, timing = self._timed(controller.write, source, extra_pools=extra)
            backups.append(timing)
            back = PoolTransfer(PoolName.SWA, out.host_indices, new_swa_page)
            extra = self._with_sidecars(CacheTransferPhase.LOAD_BACK, host, back)
            loads.append(self._timed(self._load, host, extra, target)[1])
            intact &= all(torch.equal(buffer[old], buffer[new]) for buffer, old, new in rows)
            controller.reset()
        moved = sum(buffer.shape[1] * len(pages) for buffer, pages, _ in rows)
        return {"bytes": moved, "backup": _median(backups), "load": _median(loads), "ok": intact}

    def memcpy(self, size: int) -> dict[str, Any]:
        host = torch.randint(256, (size,), dtype=torch.uint8).pin_memory()
        device = host.cuda()
        return {
            name: _median([self._timed(to.copy_, source, True)[1] for _ in range(_ROUNDS)])
            for name, to, source in (("backup", host, device), ("load", device, host))
        }

    def _buffers(self) -> DeviceBuffers:
        if isinstance(self.cache.full_kv_pool_host, HostPool):
            return self.tier.device_buffers(self.pool, self.drafts)
        return DeviceBuffers.of(self.pool, self.drafts)

    def _load(self, host: torch.Tensor, extra: list[Any], target: torch.Tensor) -> None:
        self.cache.cache_controller.load(host, extra_pools=extra, device_indices=target)
        self.cache.cache_controller.start_loading()

    def _with_sidecars(self, phase: Any, indices: torch.Tensor, swa_page: Any) -> list[Any]:
        pages = PoolTransfer(PoolName.KV, indices, indices)
        swa_pages = {ComponentType.SWA: [swa_page]}
        return [swa_page, *self.cache._build_sidecar_transfers(phase, pages, swa_pages)]

    def _scatter_host_pages(self) -> None:
        group = self.cache.host_pool_group
        group.clear()
        if isinstance(pool := self.cache.full_kv_pool_host, HostPool):  # it sorts what is freed
            pool.blocks._free[:] = torch.randperm(pool.blocks.num_free).numpy()
            return
        taken = group.alloc(group.available_size()).view(-1, LOGICAL_PAGE_TOKENS)
        group.free(taken[torch.randperm(len(taken))].flatten())

    def _timed(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Timing]:
        wait = torch.cuda.synchronize if self.spec.device == "cuda" else lambda: None
        wait()
        began = time.perf_counter()
        result = call(*args, **kwargs)
        returned = time.perf_counter()
        wait()
        return result, Timing((time.perf_counter() - began) * 1e3, (returned - began) * 1e3)

    def _device_bytes(self) -> int:
        return torch.cuda.memory_allocated() if self.spec.device == "cuda" else 0

    def _cache_bytes(self) -> int:
        """What any cache holds on the device, with or without a host tier."""
        allocator = self.cache.token_to_kv_pool_allocator
        tables = (self.cache.req_to_token_pool.req_to_token, allocator.full_to_swa_index_mapping)
        return sum(table.nbytes for table in tables if table.is_cuda)


def _slots(pages: torch.Tensor) -> torch.Tensor:
    offsets = torch.arange(LOGICAL_PAGE_TOKENS, device=pages.device)
    return (pages[:, None] * LOGICAL_PAGE_TOKENS + offsets).flatten()


def _median(timings: list[Timing]) -> tuple[float, ...]:
    return tuple(map(statistics.median, zip(*timings[1:], strict=True)))
