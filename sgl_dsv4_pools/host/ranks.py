"""A server's ranks, agreeing on one plan and mapping their host copies."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sgl_dsv4_pools.compat.older import available_host_bytes
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host import HostPlan, HostRank, HostRequest, plan_host, usable_bytes
from sgl_dsv4_pools.host import machine
from sgl_dsv4_pools.host.memory import Handle, HostMemory, create_file, open_file
from sgl_dsv4_pools.pools.exchange import exchange_json

logger = logging.getLogger(__name__)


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
        except (OSError, RuntimeError) as error:
            failure = f"rank {self.index}: {ascii(str(error))[1:-1][:200]}"
        return self.first_of(failure)

    def first_of(self, reason: str | None) -> str | None:
        return next(filter(None, self.exchange(reason)), None)

    def agree(self, request: HostRequest, sizes: HostRank) -> HostPlan:
        limits = {"limit_bytes": machine.memory_limit_bytes(), "free_bytes": free_bytes()}
        mine = replace(sizes, node=self.node, replicas=self.replicas, **limits)
        return plan_host(request, [HostRank(**facts) for facts in self.exchange(asdict(mine))])


class HostCopy(NamedTuple):
    plan: HostPlan
    sizes: HostRank
    memory: HostMemory
    share: int  # this rank's place among the `sizes.sharers`
    placement: str
    unshared_because: str | None
    seconds: float


def map_host_copy(
    ranks: Ranks,
    request: HostRequest,
    sizes: HostRank,
    device: torch.device,
    unshared_because: str | None = None,
) -> HostCopy:
    """One copy for a node's twins, or one a rank where that cannot be."""
    places = ranks.exchange([ranks.node, ranks.twins, machine.numa_node(device)])
    twins = [at for at, place in enumerate(places) if place[:2] == [ranks.node, ranks.twins]]
    anyone_shares = len({(node, twin) for node, twin, _ in places}) < len(places)

    def mapped(group: list[int]) -> HostCopy | str:
        nodes = [places[at][2] for at in group if places[at][2] is not None]
        return _map(ranks, request, replace(sizes, sharers=len(group)), device, group, nodes)

    if anyone_shares and unshared_because is None:
        if isinstance(copy := mapped(twins), HostCopy):
            return copy
        unshared_because = copy
        logger.warning("dsv4-pools: the ranks cannot share one host copy (%s)", copy)
    if isinstance(copy := mapped([ranks.index]), str):
        raise ConfigError(
            f"cannot allocate the host tier ({copy}). Lower --hicache-size or --hicache-ratio, "
            "or raise the limit on locked memory."
        )
    return copy._replace(unshared_because=unshared_because if len(twins) > 1 else None)


def _map(
    ranks: Ranks,
    request: HostRequest,
    sizes: HostRank,
    device: torch.device,
    group: list[int],
    nodes: list[int],
) -> HostCopy | str:
    """The copy, or why some rank could not have it."""
    plan, started = ranks.agree(request, sizes), time.perf_counter()
    memory = share_memory(ranks, group, sizes.region_bytes(plan), nodes, device.type == "cuda")
    if isinstance(memory, str):
        return memory
    shares = memory.shares_by_node().items()
    placement = memory.placement + "".join(f", {part:.0%} on node {node}" for node, part in shares)
    seconds = time.perf_counter() - started
    return HostCopy(plan, sizes, memory, group.index(ranks.index), placement, None, seconds)


def free_bytes() -> int:
    dram = min(available_host_bytes(), machine.available_dram_bytes())
    return usable_bytes(dram, machine.memory_limit_bytes())


def share_memory(
    ranks: Ranks, group: list[int], size: int, nodes: Sequence[int] = (), pins: bool = False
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
        or ranks.attempt(lambda: pins and memory.pin())
    )
    if descriptor is not None:
        os.close(descriptor)  # the mappings hold the memory, and nobody else can open it now
    if failure is None:
        return memory
    if memory is not None:
        memory.close()
    ranks.exchange(None)  # all have given their memory back before any measures what is free
    return failure
