"""The shards' GPU memory, mapped into each other's processes, and the barrier that orders it."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.device.mapped_tensors import MappedTensors
from sgl_dsv4_pools.kernels import barrier
from sgl_dsv4_pools.sharding.group import PeerError, ShardGroup, is_capturing


class NoPeerAccess(RuntimeError):
    """Raised on every rank if any cannot map a peer."""


class PeerMemory:
    """`addresses[rank][i]` is where that rank's `tensors[i]` starts, as seen from here.

    `alarm` is that of `barrier.wait`.
    """

    def __init__(
        self,
        group: ShardGroup,
        device: torch.device,
        tensors: Sequence[torch.Tensor],
        alarm: torch.Tensor | None = None,
    ) -> None:
        self._group, self._alarm = group, alarm
        self._state = torch.zeros(barrier.FLAGS + group.shards.world, dtype=torch.int64).to(device)
        self.barrier_count_at = self._state.data_ptr()
        self.fault_at = self._state[barrier.FAULT].data_ptr()
        self.set_timeout(group.timeout_s)
        # Shards only read each other's records, which they may do over PCIe too.
        self._mapped = MappedTensors(needs_nvlink=False)
        by_rank = self._connect([*tensors, self._state])
        self.addresses = [addresses[:-1] for addresses in by_rank]
        self._states = torch.tensor([addresses[-1] for addresses in by_rank], device=device)

    def set_timeout(self, seconds: float) -> None:
        """Also in graphs that have been captured."""
        self._timeout_s = self._group.timeout_s = seconds
        self._state[barrier.TIMEOUT_MS].fill_(int(seconds * 1000))

    def barrier(self, layer: int) -> None:
        """Hold the current stream until every rank has come here for this layer."""
        if self._group.timeout_s != self._timeout_s and not is_capturing(self._state):
            self.set_timeout(self._group.timeout_s)
        barrier.wait(self._state, self._states, self._group.rank, layer, self._alarm)

    def copy(self, target: torch.Tensor, address: int) -> None:
        if target.nbytes:
            stream = torch.cuda.current_stream(target.device).cuda_stream
            ipc.call("cuMemcpyAsync", target.data_ptr(), address, target.nbytes, stream)

    def check(self) -> None:
        if fault := int(self._state[barrier.FAULT]):
            raise self._group.fail(self.cause_of(fault))

    def cause_of(self, fault: int) -> str:
        rank = abs(fault) - 1
        if fault > 0:
            return f"rank {rank} did not arrive within {self._timeout_s:g} s"
        return f"rank {rank} fetched another layer"

    def close(self) -> None:
        self._synchronize()
        self._mapped.close()
        with suppress(PeerError):  # no peer may still have what we are about to free
            self._group.wait_for_all()

    def _connect(self, tensors: Sequence[torch.Tensor]) -> list[list[int]]:
        group, ranks = self._group, range(self._group.shards.world)
        peers = [rank for rank in ranks if rank != group.rank]
        # The barrier's state must be written before a peer can set a flag in it.
        failure = group.attempt(self._synchronize) or self._mapped.connect(group, peers, tensors)
        if failure:
            raise NoPeerAccess(f"the ranks cannot use CUDA IPC ({failure})")
        ours = [tensor.data_ptr() for tensor in tensors]
        return [ours if rank == group.rank else self._mapped.addresses[rank] for rank in ranks]

    def _synchronize(self) -> None:
        if not self._state.is_cuda:
            raise RuntimeError("its records are not on a GPU")
        torch.cuda.synchronize(self._state.device)
