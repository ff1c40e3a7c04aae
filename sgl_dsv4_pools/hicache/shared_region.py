"""A rank's host copy: shared by TP replicas where it can be, and pinned in part or in whole."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple, Protocol

from sgl_dsv4_pools.device import numa
from sgl_dsv4_pools.device.host_memory import HostMemory
from sgl_dsv4_pools.device.ranks import Ranks, share_memory
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import HostPlan, HostRank, HostRequest
from sgl_dsv4_pools.hicache.broadcast_load import BroadcastLoad
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers

logger = logging.getLogger(__name__)


class HostCopy(NamedTuple):
    plan: HostPlan
    sizes: HostRank
    memory: HostMemory
    share: int  # this rank's place among the `sizes.sharers`
    placement: str
    seconds: float
    unshared_because: str | None = None
    exchange: BroadcastLoad | None = None
    no_exchange_because: str | None = None


class CopyFiles(Protocol):
    """Puts a copy in a file that others can open."""

    def reclaimable_bytes(self) -> int: ...
    def open_pages(
        self, ranks: Ranks, share: int, plan: HostPlan, sizes: HostRank, buffers: DeviceBuffers
    ) -> int | None: ...
    def give_up_folder(self, why: str) -> bool: ...


def map_host_copy(
    ranks: Ranks,
    request: HostRequest,
    sizes: HostRank,
    buffers: DeviceBuffers,
    unshared_because: str | None,
    no_exchange_because: str | None,
    files: CopyFiles | None = None,
) -> HostCopy:
    """One copy for a node's TP replicas, or one a rank where that cannot be."""
    device = buffers.device
    if files:
        ranks = replace(ranks, reclaimable_bytes=files.reclaimable_bytes())
    tp_replicas, anyone_shares = ranks.groups()
    rooms = numa.room_bytes()  # before the exchange, as no rank fills its copy until after it
    machines, numa_nodes = zip(
        *ranks.all_gather_json([ranks.node, numa.node_of(device)]), strict=True
    )
    here = [node for node, at in zip(numa_nodes, machines, strict=True) if at == ranks.node]

    def mapped(group: list[int], pins_all: bool) -> HostCopy | str:
        """The copy, or why some rank could not have it."""
        ours, share = replace(sizes, sharers=len(group)), group.index(ranks.index)
        plan, started = ranks.agree(request, ours), time.perf_counter()
        size = ours.region_bytes(plan)
        pinned = []
        if device.type == "cuda":
            pinned = [range(size)] if pins_all else ours.share_of(plan, share)
        # Replicas' GPUs are not known here, and may be beside the same nodes.
        near, everyones = [numa_nodes[at] for at in group], here * ranks.replicas
        nodes = numa.stretch_nodes(near, everyones, size // len(group), rooms, numa.cpu_nodes())
        file = files.open_pages(ranks, share, plan, ours, buffers) if files else None
        memory = share_memory(ranks, group, size, nodes, pinned, file)
        if isinstance(memory, str):
            return mapped(group, pins_all) if files and files.give_up_folder(memory) else memory
        if files:
            memory.bytes[: ours.progress_bytes] = 0  # it may have an earlier server's counts
            ranks.wait_for_all()
        placement = checked_placement(memory)
        return HostCopy(plan, ours, memory, share, placement, time.perf_counter() - started)

    if anyone_shares and unshared_because is None:
        exchange = BroadcastLoad(buffers)
        why = no_exchange_because
        if why is None and (why := exchange.join(ranks, tp_replicas)):
            logger.warning("dsv4-pools: the GPUs cannot exchange host pages (%s)", why)
        if isinstance(copy := mapped(tp_replicas, bool(why)), HostCopy):
            exchanges = not why and len(tp_replicas) > 1
            return copy._replace(exchange=exchange if exchanges else None, no_exchange_because=why)
        exchange.close()
        unshared_because = copy
        logger.warning("dsv4-pools: the ranks cannot share one host copy (%s)", copy)
    if isinstance(copy := mapped([ranks.index], True), str):
        raise ConfigError(
            f"cannot allocate the host tier ({copy}). Lower --hicache-size or --hicache-ratio, "
            "or raise the limit on locked memory."
        )
    return copy._replace(unshared_because=unshared_because if len(tp_replicas) > 1 else None)


def checked_placement(memory: HostMemory) -> str:
    """Where the pages that this rank filled really lie.

    Only memory that could not be bound can be in a GPU's. Stock's could too, and it would start.
    """
    shares = memory.shares_by_node()
    if on_gpus := sum(shares.get(node, 0) for node in numa.gpu_nodes()):
        logger.warning(
            "dsv4-pools: %.1f%% of the host tier lies in GPU memory, as it was placed %s. "
            "Allow mbind (in Docker, --cap-add SYS_NICE), or drop the page cache before starting.",
            100 * on_gpus,
            memory.placement,
        )
    return memory.placement + "".join(f", {part:.0%} on node {at}" for at, part in shares.items())
