"""The peers' GPU memory, mapped into this process by CUDA IPC."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from sgl_dsv4_pools.kernels import barrier, ipc
from sgl_dsv4_pools.protocol.offers import IPC
from sgl_dsv4_pools.sharding.group import PeerError, ShardGroup


class NoPeerAccess(RuntimeError):
    """Raised on every rank if any cannot map a peer."""


class PeerMemory:
    """`addresses[rank][i]` is where that rank's `tensors[i]` starts, as seen from here."""

    def __init__(
        self, group: ShardGroup, device: torch.device, tensors: Sequence[torch.Tensor]
    ) -> None:
        self._group = group
        self._mapped: list[ipc.Mapping] = []
        self._state = torch.zeros(barrier.FLAGS + group.shards.world, dtype=torch.int64).to(device)
        self.fault_address = self._state[barrier.FAULT].data_ptr()
        tensors = [*tensors, self._state]
        offers = self._on_all(self._offer, tensors)
        self.addresses: list[list[int]] = []
        self._on_all(self._map_all, offers, tensors)
        self._states = torch.tensor([theirs.pop() for theirs in self.addresses], device=device)

    def meet(self, tag: int) -> None:
        barrier.meet(self._state, self._states, self._group.rank, tag, self._group.timeout_s)

    def copy(self, target: torch.Tensor, address: int) -> None:
        if target.nbytes:
            stream = torch.cuda.current_stream(target.device).cuda_stream
            ipc.call("cuMemcpyAsync", target.data_ptr(), address, target.nbytes, stream)

    def check(self) -> None:
        fault, limit_s = int(self._state[barrier.FAULT]), self._group.timeout_s
        if fault:
            what = f"did not arrive within {limit_s:g} s" if fault > 0 else "fetched another layer"
            raise self._group.fail(f"rank {abs(fault) - 1} {what}")

    def close(self) -> None:
        torch.cuda.synchronize(self._state.device)
        self._unmap()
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
                self._unmap()
                raise NoPeerAccess(f"rank {rank} cannot use CUDA IPC ({theirs['error']})")
        return [theirs["value"] for theirs in every]

    def _offer(self, tensors: Sequence[torch.Tensor]) -> list[tuple[str, int]]:
        """A handle names a whole allocation, of which torch's tensor may be a part."""
        if not self._state.is_cuda:
            raise RuntimeError("its records are not on a GPU")
        torch.cuda.synchronize(self._state.device)
        handles: dict[int, str] = {}
        offer = []
        for tensor in tensors:
            base, _ = ipc.allocation_at(tensor.data_ptr())
            if base not in handles:
                handles[base] = ipc.export(IPC, base).hex()
            offer.append((handles[base], tensor.data_ptr() - base))
        return offer

    def _map_all(self, offers: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        for rank, offer in enumerate(offers):
            if rank == self._group.rank:
                self.addresses.append([tensor.data_ptr() for tensor in tensors])
            else:
                bases = {name: self._map(name) for name in {name for name, _ in offer}}
                self.addresses.append([bases[name] + offset for name, offset in offer])

    def _map(self, name: str) -> int:
        self._mapped.append(ipc.Mapping(IPC, bytes.fromhex(name), 0))
        return self._mapped[-1].address

    def _unmap(self) -> None:
        while self._mapped:
            self._mapped.pop().close()
