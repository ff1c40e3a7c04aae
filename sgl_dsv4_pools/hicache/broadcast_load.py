"""Each rank of a shared copy loads only its share, and writes it into every rank's pool."""

from collections.abc import Sequence

import torch

from sgl_dsv4_pools.device.mapped_tensors import MappedTensors
from sgl_dsv4_pools.device.ranks import Ranks, share_memory
from sgl_dsv4_pools.geometry.host_budget import HUGE_PAGE_BYTES
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import Buffer, DeviceBuffers
from sgl_dsv4_pools.kernels.gather import ALIGNMENT_BYTES
from sgl_dsv4_pools.kernels.host_copy import MAX_PEERS, PeerBuffer


class BroadcastLoad:
    """The pools of the group's other ranks, mapped into this one."""

    def __init__(self, buffers: DeviceBuffers) -> None:
        self.buffers = buffers  # with their peers, once joined
        self._mapped = MappedTensors(needs_nvlink=True)
        # For KV pages and for SWA pages: the first token slot of each page of the next load.
        self._first_slots: list[torch.Tensor] = []

    def join(self, ranks: Ranks, group: Sequence[int]) -> str | None:
        """Every rank of the server calls it. Says why some rank could not."""
        peers = [rank for rank in group if rank != ranks.index]
        pools = [buffer.rows for kind in self.buffers for buffer in kind]
        shapes = ranks.all_gather_json([list(pool.shape) for pool in pools])

        def prepare() -> None:
            if len(peers) > MAX_PEERS:
                raise RuntimeError(f"more than {MAX_PEERS + 1} ranks share the copy")
            if any(shapes[rank] != shapes[ranks.index] for rank in peers):
                raise RuntimeError("the ranks' pools differ in size")
            self._first_slots = [self._slots_for(kind) for kind in self.buffers]

        if failure := ranks.attempt(prepare):
            return failure
        if failure := self._mapped.connect(ranks, peers, [*self._first_slots, *pools]):
            return failure
        for rank in peers:
            self._add_peer(self._mapped.addresses[rank])
        return None

    def publish(self, slots: Sequence[torch.Tensor | None]) -> None:
        """Where this rank wants the next load's KV pages and SWA pages. Ranks need not agree."""
        for ours, wanted, kind in zip(self._first_slots, slots, self.buffers, strict=True):
            if kind and wanted is not None:
                firsts = wanted[::LOGICAL_PAGE_TOKENS]
                ours[: len(firsts)].copy_(firsts)

    def close(self) -> None:
        self._mapped.close()

    def _slots_for(self, kind: Sequence[Buffer]) -> torch.Tensor:
        # A stage with no compressed layer has no KV pages, but an empty tensor has no handle.
        num_pages = max((len(buffer.rows) for buffer in kind), default=1)
        return torch.zeros(num_pages, dtype=torch.int64, device=self.buffers.device)

    def _add_peer(self, addresses: Sequence[int]) -> None:
        """`addresses` are in the order in which `join` exports the tensors."""
        kv_slots_at, swa_slots_at, *pools_at = addresses
        kv_buffers, swa_buffers = self.buffers
        self.buffers = DeviceBuffers(
            _with_peer(kv_buffers, pools_at[: len(kv_buffers)], kv_slots_at),
            _with_peer(swa_buffers, pools_at[len(kv_buffers) :], swa_slots_at),
        )


def why_no_exchange(ranks: Ranks, group: Sequence[int], device: torch.device) -> str | None:
    """Tried on a few bytes, as the memory budget must know before there are pools."""
    if isinstance(memory := share_memory(ranks, list(group), HUGE_PAGE_BYTES), str):
        return memory
    memory.close()
    page = torch.zeros((1, ALIGNMENT_BYTES), dtype=torch.uint8, device=device)
    buffers = [Buffer(0, page, "trial", False)]
    trial = BroadcastLoad(DeviceBuffers(buffers, buffers))
    failure = trial.join(ranks, group)
    trial.close()
    ranks.wait_for_all()  # no rank frees what another still maps
    return failure


def _with_peer(buffers: Sequence[Buffer], addresses: Sequence[int], slots_at: int) -> list[Buffer]:
    extended = []
    for buffer, address in zip(buffers, addresses, strict=True):
        peer = PeerBuffer(address - buffer.rows.data_ptr(), slots_at)
        extended.append(buffer._replace(peers=(*buffer.peers, peer)))
    return extended
