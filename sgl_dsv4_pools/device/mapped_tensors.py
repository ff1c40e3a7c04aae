"""The GPU tensors of a group's other ranks, mapped into this process by CUDA IPC."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypedDict
from uuid import UUID

import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.device.collectives import RankGroup


class _Exported(TypedDict, total=False):
    places: list[tuple[str, int]]  # each tensor's IPC handle and offset
    gpu: str  # its UUID, if the link is to be checked


class MappedTensors:
    """Once connected, `addresses[rank][i]` is where that peer's i-th tensor starts here.

    `needs_nvlink` is for kernels that store whole pages to their peers.
    """

    def __init__(self, *, needs_nvlink: bool) -> None:
        self.addresses: dict[int, list[int]] = {}
        self._needs_nvlink = needs_nvlink
        self._exported: _Exported = {}
        self._mappings = ExitStack()

    def connect(
        self, group: RankGroup, peers: Sequence[int], tensors: Sequence[torch.Tensor]
    ) -> str | None:
        """Export `tensors`, and map those of the ranks in `peers`.

        Every rank of the group calls it. If one fails, all get its reason and keep nothing mapped.
        """
        if failure := group.attempt(lambda: self._export(tensors)):
            return failure
        by_rank = group.all_gather_json(self._exported)
        if failure := group.attempt(lambda: self._map(peers, by_rank)):
            self.close()
        return failure

    def close(self) -> None:
        self._mappings.close()

    def _export(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._needs_nvlink:
            self._exported["gpu"] = str(ipc.gpu_of(tensors[0].device))
        self._exported["places"] = ipc.places_of([tensor.data_ptr() for tensor in tensors])

    def _map(self, peers: Sequence[int], by_rank: Sequence[_Exported]) -> None:
        for rank in peers:
            theirs = by_rank[rank]
            if self._needs_nvlink:
                ipc.require_nvlink(UUID(self._exported["gpu"]), UUID(theirs["gpu"]))
            self.addresses[rank] = ipc.map_places(self._mappings, theirs["places"])
