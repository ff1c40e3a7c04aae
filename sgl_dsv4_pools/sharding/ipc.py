"""The peers' GPU memory, mapped into this process by CUDA IPC."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.kernels import barrier
from sgl_dsv4_pools.sharding.group import PeerError, ShardGroup, is_capturing


class NoPeerAccess(RuntimeError):
    """Raised on every rank if any cannot map a peer."""


class PeerMemory:
    """`addresses[rank][i]` is where that rank's `tensors[i]` starts, as seen from here."""

    def __init__(
        self,
        group: ShardGroup,
        device: torch.device,
        tensors: Sequence[torch.Tensor],
        alarm: torch.Tensor | None = None,
    ) -> None:
        self._group, self._alarm = group, alarm
        self._mapped = ExitStack()
        self._state = torch.zeros(barrier.FLAGS + group.shards.world, dtype=torch.int64).to(device)
        self.fault_address = self._state[barrier.FAULT].data_ptr()
        self.be_patient_for(group.timeout_s)
        self.meetings_at = self._state.data_ptr()
        tensors = [*tensors, self._state]
        offers = self._on_all(self._offer, tensors)
        self.addresses: list[list[int]] = []
        self._on_all(self._map_all, offers, tensors)
        self._states = torch.tensor([theirs.pop() for theirs in self.addresses], device=device)

    def be_patient_for(self, seconds: float) -> None:
        """Also in graphs that have been captured."""
        self._patience_s = self._group.timeout_s = seconds
        self._state[barrier.PATIENCE].fill_(int(seconds * 1000))

    def meet(self, tag: int) -> None:
        if self._group.timeout_s != self._patience_s and not is_capturing(self._state):
            self.be_patient_for(self._group.timeout_s)
        barrier.meet(self._state, self._states, self._group.rank, tag, self._alarm)

    def copy(self, target: torch.Tensor, address: int) -> None:
        if target.nbytes:
            stream = torch.cuda.current_stream(target.device).cuda_stream
            ipc.call("cuMemcpyAsync", target.data_ptr(), address, target.nbytes, stream)

    def check(self) -> None:
        if fault := int(self._state[barrier.FAULT]):
            raise self._group.fail(self.cause_of(fault))

    def cause_of(self, fault: int) -> str:
        late = f"did not arrive within {self._patience_s:g} s"
        return f"rank {abs(fault) - 1} {late if fault > 0 else 'fetched another layer'}"

    def close(self) -> None:
        torch.cuda.synchronize(self._state.device)
        self._mapped.close()
        with suppress(PeerError):  # no peer may still have what we are about to free
            self._group.gather_json(None)

    def _on_all(self, step: Any, *arguments: Any) -> list[Any]:
        try:
            ours = {"value": step(*arguments)}
        except (RuntimeError, ImportError) as error:
            ours = {"error": str(error)}
        every = self._group.gather_json(ours)
        for rank, theirs in enumerate(every):
            if "error" in theirs:
                self._mapped.close()
                raise NoPeerAccess(f"rank {rank} cannot use CUDA IPC ({theirs['error']})")
        return [theirs["value"] for theirs in every]

    def _offer(self, tensors: Sequence[torch.Tensor]) -> list[tuple[str, int]]:
        if not self._state.is_cuda:
            raise RuntimeError("its records are not on a GPU")
        torch.cuda.synchronize(self._state.device)
        return ipc.places_of([tensor.data_ptr() for tensor in tensors])

    def _map_all(self, offers: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        for rank, offer in enumerate(offers):
            if rank == self._group.rank:
                self.addresses.append([tensor.data_ptr() for tensor in tensors])
            else:
                self.addresses.append(ipc.map_places(self._mapped, offer))
