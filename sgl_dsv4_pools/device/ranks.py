"""A server's ranks, agreeing on one plan and sharing memory."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat import sglang_0_5
from sgl_dsv4_pools.device import system_memory
from sgl_dsv4_pools.device.collectives import GlooGroup
from sgl_dsv4_pools.device.host_memory import Handle, HostMemory, create_file, handle_of, open_file
from sgl_dsv4_pools.geometry.host_budget import (
    HostPlan,
    HostRank,
    HostRequest,
    plan_host,
    usable_bytes,
)


@dataclass(frozen=True)
class Ranks(GlooGroup):
    """All the ranks of a server, and this one's place among them."""

    node: int = 0
    tp_group: int = 0  # equal on TP replicas, whose caches hold the same bytes
    replicas: int = 1  # data-parallel copies of the whole server
    reclaimable_bytes: int = 0  # in the files of tiers whose servers have ended

    def groups(self) -> tuple[list[int], bool]:
        """This rank's TP replicas on its node, itself included, and whether any rank has one."""
        ours = (self.node, self.tp_group)
        places = [tuple(place) for place in self.all_gather_json(ours)]
        tp_replicas = [rank for rank, place in enumerate(places) if place == ours]
        return tp_replicas, len(set(places)) < len(places)

    def agree(self, request: HostRequest, sizes: HostRank) -> HostPlan:
        """The one plan of the host tier that fits every rank."""
        free = free_bytes(self.reclaimable_bytes)
        limits = {"limit_bytes": system_memory.memory_limit_bytes(), "free_bytes": free}
        ours = replace(sizes, node=self.node, replicas=self.replicas, **limits)
        every = [HostRank(**facts) for facts in self.all_gather_json(asdict(ours))]
        return plan_host(request, every)


def this_rank() -> Ranks:
    parallel = get_parallel()
    world = parallel.world_group
    return Ranks(
        world=world.cpu_group if world.world_size > 1 else None,
        node=parallel.node_rank,
        tp_group=parallel.attn_tp_group.ranks[0],
        replicas=sglang_0_5.num_dp_ranks(parallel) // parallel.attn_dp_size,
    )


def free_bytes(reclaimable_bytes: int = 0) -> int:
    dram = min(sglang_0_5.available_host_bytes(), system_memory.available_dram_bytes())
    return usable_bytes(dram + reclaimable_bytes, system_memory.memory_limit_bytes())


def share_memory(
    ranks: Ranks,
    group: list[int],
    size: int,
    nodes: Sequence[int] = (),
    pinned: Sequence[range] = (),
    given_file: int | None = None,
) -> HostMemory | str:
    """One region for the ranks of `group`, or why some rank could not have its own.

    The first of them may give the descriptor of a file for it. A named file keeps its contents.
    """
    share = group.index(ranks.index)
    handle: Handle | None = None
    descriptor: int | None = None
    memory: Any = None

    def create() -> None:
        nonlocal handle, descriptor
        if given_file is not None:
            handle = handle_of(os.dup(given_file))
        elif len(group) > 1 and share == 0:
            handle = create_file()
        descriptor = handle and handle.descriptor

    def join() -> None:
        nonlocal descriptor, memory
        leader = ranks.all_gather_json(handle)[group[0]]
        if share > 0:
            descriptor = open_file(Handle(*leader))
        memory = HostMemory(size, descriptor)
        if descriptor is not None and os.fstat(descriptor).st_nlink:
            memory.kept_file = descriptor
        memory.placement = memory.place(nodes)

    def pin() -> None:
        if pinned:
            memory.pin(pinned)

    failure = (
        ranks.attempt(create)
        or ranks.attempt(join)
        or ranks.attempt(lambda: memory.fill(share, len(group)))
        or ranks.attempt(pin)
    )
    if descriptor is not None:
        os.close(descriptor)  # the mappings hold the memory
    if failure is None:
        return memory
    if memory is not None:
        memory.close()
    ranks.wait_for_all()  # all have given their memory back before any measures what is free
    return failure
