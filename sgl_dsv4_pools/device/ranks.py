"""A server's ranks, agreeing on one plan and sharing memory."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch.distributed as dist
from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat import sglang_0_5
from sgl_dsv4_pools.device import system_memory
from sgl_dsv4_pools.device.collectives import exchange_json
from sgl_dsv4_pools.device.host_memory import Handle, HostMemory, create_file, open_file
from sgl_dsv4_pools.geometry.host_budget import (
    HostPlan,
    HostRank,
    HostRequest,
    plan_host,
    usable_bytes,
)


@dataclass(frozen=True)
class Ranks:
    """This rank's place in its server. Every rank calls these methods in the same order."""

    world: Any = None  # a gloo group of all the server's ranks; None for a lone one
    node: int = 0
    twins: int = 0  # equal on the ranks whose cache holds the same bytes
    replicas: int = 1

    @property
    def index(self) -> int:
        return 0 if self.world is None else dist.get_rank(self.world)

    def exchange(self, value: Any) -> list[Any]:
        return exchange_json(self.world, value)

    def attempt(self, step: Callable[[], object]) -> str | None:
        """Run a step on every rank. All learn of the first failure, so that none waits alone."""
        failure = None
        try:
            step()
        except (OSError, RuntimeError, ImportError) as error:
            failure = f"rank {self.index}: {ascii(str(error))[1:-1][:200]}"
        return self.first_of(failure)

    def first_of(self, reason: str | None) -> str | None:
        return next(filter(None, self.exchange(reason)), None)

    def groups(self) -> tuple[list[int], bool]:
        """This rank's twins on its node, itself included, and whether any rank has another."""
        places = [tuple(place) for place in self.exchange([self.node, self.twins])]
        twins = [at for at, place in enumerate(places) if place == (self.node, self.twins)]
        return twins, len(set(places)) < len(places)

    def agree(self, request: HostRequest, sizes: HostRank) -> HostPlan:
        limits = {"limit_bytes": system_memory.memory_limit_bytes(), "free_bytes": free_bytes()}
        mine = replace(sizes, node=self.node, replicas=self.replicas, **limits)
        return plan_host(request, [HostRank(**facts) for facts in self.exchange(asdict(mine))])


def this_rank() -> Ranks:
    parallel = get_parallel()
    world = parallel.world_group
    return Ranks(
        world=world.cpu_group if world.world_size > 1 else None,
        node=parallel.node_rank,
        twins=parallel.attn_tp_group.ranks[0],
        replicas=sglang_0_5.num_dp_ranks(parallel) // parallel.attn_dp_size,
    )


def free_bytes() -> int:
    dram = min(sglang_0_5.available_host_bytes(), system_memory.available_dram_bytes())
    return usable_bytes(dram, system_memory.memory_limit_bytes())


def share_memory(
    ranks: Ranks,
    group: list[int],
    size: int,
    nodes: Sequence[int] = (),
    pinned: Sequence[range] = (),
) -> HostMemory | str:
    """One region for the ranks of `group`, or why some rank could not have its own."""
    share = group.index(ranks.index)
    handle: Handle | None = None
    descriptor: int | None = None
    memory: Any = None

    def create() -> None:
        nonlocal handle, descriptor
        if len(group) > 1 and share == 0:
            handle = create_file()
            descriptor = handle.descriptor

    def join() -> None:
        nonlocal descriptor, memory
        leader = ranks.exchange(handle)[group[0]]
        if share:
            descriptor = open_file(Handle(*leader))
        memory = HostMemory(size, descriptor)
        memory.placement = memory.place(nodes)

    failure = (
        ranks.attempt(create)
        or ranks.attempt(join)
        or ranks.attempt(lambda: memory.fill(share, len(group)))
        or ranks.attempt(lambda: pinned and memory.pin(pinned))
    )
    if descriptor is not None:
        os.close(descriptor)  # the mappings hold the memory, and nobody else can open it now
    if failure is None:
        return memory
    if memory is not None:
        memory.close()
    ranks.exchange(None)  # all have given their memory back before any measures what is free
    return failure
