"""Each rank of a shared copy loads only its share, and writes it into every rank's pool."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from uuid import UUID

import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.device.ranks import Ranks, share_memory
from sgl_dsv4_pools.geometry.host_budget import HUGE_PAGE_BYTES
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import Buffer, DeviceBuffers
from sgl_dsv4_pools.kernels.host_copy import MAX_PEERS, PeerBuffer


class BroadcastLoad:
    """The pools of the group's other ranks, mapped into this one."""

    def __init__(self, buffers: DeviceBuffers) -> None:
        self.buffers = buffers  # with their peers, once joined
        self._mappings = ExitStack()
        self.close = self._mappings.close
        self._first_slots: list[torch.Tensor] = []

    def join(self, ranks: Ranks, group: Sequence[int]) -> str | None:
        """Every rank of the server calls it. Says why some rank could not."""
        offer: dict[str, Any] = {}

        def map_others() -> None:
            offers = ranks.exchange(offer)
            self._map(offer, [offers[at] for at in group if at != ranks.index])

        failure = ranks.attempt(lambda: offer.update(self._offer())) or ranks.attempt(map_others)
        if failure:
            self.close()
        return failure

    def publish(self, slots: Sequence[torch.Tensor | None]) -> None:
        """Where this rank wants the next load's pages and windows. Ranks need not agree."""
        for ours, wanted, group in zip(self._first_slots, slots, self.buffers, strict=True):
            if group and wanted is not None:
                firsts = wanted[::LOGICAL_PAGE_TOKENS]
                ours[: len(firsts)].copy_(firsts)

    def _offer(self) -> dict[str, Any]:
        device = self.buffers.device
        # A stage with no compressed layer has no rows for pages, and no use for their slots.
        self._first_slots = [
            torch.zeros(num_rows, dtype=torch.int64, device=device)
            for num_rows in (max((len(b.rows) for b in group), default=1) for group in self.buffers)
        ]
        rows = [buffer.rows for group in self.buffers for buffer in group]
        return {
            "gpu": str(ipc.gpu_of(device)),
            "shapes": [list(each.shape) for each in rows],
            "places": ipc.places_of([tensor.data_ptr() for tensor in (*self._first_slots, *rows)]),
        }

    def _map(self, ours: dict[str, Any], others: Sequence[dict[str, Any]]) -> None:
        if len(others) > MAX_PEERS:
            raise RuntimeError(f"more than {MAX_PEERS + 1} ranks share the copy")
        for theirs in others:
            if theirs["shapes"] != ours["shapes"]:
                raise RuntimeError("the ranks' pools differ in size")
            ipc.require_nvlink(*(UUID(offer["gpu"]) for offer in (ours, theirs)))
            addresses = iter(ipc.map_places(self._mappings, theirs["places"]))
            lists = next(addresses), next(addresses)
            self.buffers = DeviceBuffers(
                *(
                    [_with_peer(buffer, next(addresses), slots_at) for buffer in group]
                    for group, slots_at in zip(self.buffers, lists, strict=True)
                )
            )


def why_no_exchange(ranks: Ranks, group: Sequence[int], device: torch.device) -> str | None:
    """Tried on a few bytes, as the memory budget must know before there are pools."""
    if isinstance(memory := share_memory(ranks, list(group), HUGE_PAGE_BYTES), str):
        return memory
    memory.close()
    trial = [Buffer(0, torch.zeros((1, 16), dtype=torch.uint8, device=device), "trial", False)]
    exchange = BroadcastLoad(DeviceBuffers(trial, trial))
    failure = exchange.join(ranks, group)
    exchange.close()
    ranks.exchange(None)  # no rank frees what another still maps
    return failure


def _with_peer(buffer: Buffer, address: int, slots_at: int) -> Buffer:
    peer = PeerBuffer(address - buffer.rows.data_ptr(), slots_at)
    return buffer._replace(peers=(*buffer.peers, peer))
