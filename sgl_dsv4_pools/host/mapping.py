"""A rank's host copy: shared with its twins where it can be, and pinned in part or in whole."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host import HostPlan, HostRank, HostRequest
from sgl_dsv4_pools.host import machine
from sgl_dsv4_pools.host.exchange import Exchange
from sgl_dsv4_pools.host.memory import HostMemory
from sgl_dsv4_pools.host.pools import DeviceBuffers
from sgl_dsv4_pools.host.ranks import Ranks, share_memory

logger = logging.getLogger(__name__)


class HostCopy(NamedTuple):
    plan: HostPlan
    sizes: HostRank
    memory: HostMemory
    share: int  # this rank's place among the `sizes.sharers`
    placement: str
    seconds: float
    unshared_because: str | None = None
    exchange: Exchange | None = None
    no_exchange_because: str | None = None


def map_host_copy(
    ranks: Ranks,
    request: HostRequest,
    sizes: HostRank,
    buffers: DeviceBuffers,
    unshared_because: str | None,
    no_exchange_because: str | None,
) -> HostCopy:
    """One copy for a node's twins, or one a rank where that cannot be."""
    device = buffers.pages[0].rows.device
    twins, anyone_shares = ranks.groups()
    numa_nodes = ranks.exchange(machine.numa_node(device))

    def mapped(group: list[int], pins_all: bool) -> HostCopy | str:
        """The copy, or why some rank could not have it."""
        ours, share = replace(sizes, sharers=len(group)), group.index(ranks.index)
        plan, started = ranks.agree(request, ours), time.perf_counter()
        size = ours.region_bytes(plan)
        pinned = [range(size)] if pins_all else ours.share_of(plan, share)
        nodes = [numa_nodes[at] for at in group if numa_nodes[at] is not None]
        memory = share_memory(ranks, group, size, nodes, pinned * (device.type == "cuda"))
        if isinstance(memory, str):
            return memory
        parts = (f", {part:.0%} on node {at}" for at, part in memory.shares_by_node().items())
        placement = memory.placement + "".join(parts)
        return HostCopy(plan, ours, memory, share, placement, time.perf_counter() - started)

    if anyone_shares and unshared_because is None:
        exchange = Exchange(buffers)
        if failure := no_exchange_because is None and exchange.join(ranks, twins):
            logger.warning("dsv4-pools: the GPUs cannot exchange host pages (%s)", failure)
        why = no_exchange_because or failure or None
        if isinstance(copy := mapped(twins, bool(why)), HostCopy):
            exchanges = not why and len(twins) > 1
            return copy._replace(exchange=exchange if exchanges else None, no_exchange_because=why)
        exchange.close()
        unshared_because = copy
        logger.warning("dsv4-pools: the ranks cannot share one host copy (%s)", copy)
    if isinstance(copy := mapped([ranks.index], True), str):
        raise ConfigError(
            f"cannot allocate the host tier ({copy}). Lower --hicache-size or --hicache-ratio, "
            "or raise the limit on locked memory."
        )
    return copy._replace(unshared_because=unshared_because if len(twins) > 1 else None)
