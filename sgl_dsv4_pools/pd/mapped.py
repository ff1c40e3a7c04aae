"""Decode's pools, mapped into prefill, so that a kernel copies from page to page.

A copy has ended when its call returns, so the rule of reuse holds for it as for any chunk that
SGLang still counts as being sent.
"""

import logging
import secrets
import threading
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels import ipc
from sgl_dsv4_pools.pd.liveness import Life, Lifelines
from sgl_dsv4_pools.pd.send.copier import Copier
from sgl_dsv4_pools.pd.send.plan import Entries, PagePairs
from sgl_dsv4_pools.protocol.messages import Address
from sgl_dsv4_pools.protocol.offers import FABRIC, IPC, NONCE_BYTES, Allocation, Offer

logger = logging.getLogger(__name__)

_CANNOT_MAP = (RuntimeError, ValueError, ImportError, OSError)


def offer_pools(
    regions: Sequence[Region], device: torch.device, fabric: bool
) -> tuple[torch.Tensor, Offer | None]:
    """On decode. The tensor is the offer's probe, and must be kept."""
    nonce = secrets.token_bytes(NONCE_BYTES)
    probe = torch.tensor([*nonce, *bytes(NONCE_BYTES)], dtype=torch.uint8, device=device)
    addresses, reason = [probe.data_ptr(), *(region.address for region in regions)], None
    for kind in (FABRIC, IPC) if fabric else (IPC,):
        try:
            spans = sorted(set(map(ipc.allocation_at, addresses)))
            allocations = tuple(Allocation(*span, ipc.export(kind, span[0])) for span in spans)
            return probe, Offer(kind, _machine(), nonce, probe.data_ptr(), allocations)
        except _CANNOT_MAP as error:  # expandable segments, say
            reason = error
    logger.info("dsv4-pools: no prefill can map these pools (%s), so it will gather", reason)
    return probe, None


class _Pool:
    """One decode rank's allocations."""

    def __init__(self, offer: Offer) -> None:
        self.offer, self.mappings = offer, dict[Allocation, ipc.Mapping]()

    def open(self) -> None:
        for allocation in self.offer.allocations:
            mapping = ipc.Mapping(self.offer.kind, allocation.handle, allocation.size)
            self.mappings[allocation] = mapping

    def close(self) -> None:
        while self.mappings:
            self.mappings.popitem()[1].close()

    def locate(self, address: int) -> tuple[int, int]:
        """Where decode's `address` lies here, and how many bytes are mapped from there on."""
        if (allocation := self.offer.find(address)) is None:
            raise ValueError(f"decode did not offer its buffer at {address:#x}")
        mapping, offset = self.mappings[allocation], address - allocation.address
        return mapping.address + offset, mapping.size - offset


class MappedPools:
    """On prefill. One copy runs at a time: it is short, and they share this GPU's links."""

    def __init__(self, device: torch.device, most_pages: int, fabric: bool) -> None:
        self._device, self._fabric = device, fabric
        self._copier, self._lock = Copier(device, most_pages), threading.Lock()
        self._pools: dict[Address, _Pool] = {}

    def accepts(self, offer: Offer) -> bool:
        return self._fabric if offer.kind == FABRIC else offer.machine == _machine()

    def copier_for(
        self, peer: Address, offer: Offer, entries: Entries
    ) -> Callable[[PagePairs], bool] | None:
        if not self.accepts(offer):
            return None
        sources, sizes = entries.sources.tolist(), entries.page_bytes.tolist()
        with self._lock, self._copier.on_stream():
            try:
                if not (pool := self._pool_of(peer, offer)).mappings:
                    return None
                targets, room = zip(*map(pool.locate, entries.targets.tolist()), strict=True)
                table = self._copier.table(sources, sizes, targets)
            except _CANNOT_MAP as error:
                logger.warning("dsv4-pools: not mapping decode rank %s:%s: %s", *peer, error)
                return None
        held = min(left // size for left, size in zip(room, sizes, strict=True))

        def copy(pages: PagePairs) -> bool:
            with self._lock:
                # Past the mapping's end the kernel would fault. The transport can judge those.
                if not pool.mappings or pages.target.max(initial=0) >= held:
                    return False
                if rows := len(pages.source) * len(sizes):
                    self._copier.copy(self._copier.actor(table, *pages), rows)
                return True

        return copy

    def drop_exited(self, lifelines: Lifelines, is_present: Callable[[Address], bool]) -> None:
        """A mapping keeps a dead decode's memory from its successor."""
        for peer, life in lifelines.look(list(self._pools)).items():
            if life is Life.EXITED or not is_present(peer):
                with self._lock, self._copier.on_stream():
                    self._pools.pop(peer).close()

    def _pool_of(self, peer: Address, offer: Offer) -> _Pool:
        """One that could not be opened stays, empty, so that it is tried once."""
        if (known := self._pools.get(peer)) and known.offer == offer:
            return known
        if known:
            known.close()
        pool = self._pools[peer] = _Pool(offer)
        try:
            pool.open()
            self._try_out(pool)
        except BaseException:
            pool.close()
            raise
        logger.info("dsv4-pools: mapped the pools of decode rank %s:%s", *peer)
        return pool

    def _try_out(self, pool: _Pool) -> None:
        """Some machines grant access between GPUs, and then lose the bytes."""
        theirs, room = pool.locate(pool.offer.probe)
        if room < 2 * NONCE_BYTES:
            raise ValueError("its probe is cut short")
        ours = torch.empty(NONCE_BYTES, dtype=torch.uint8, device=self._device)
        for target, pages in ((theirs, (0, 1)), (ours.data_ptr(), (1, 0))):
            table = self._copier.table([theirs], [NONCE_BYTES], [target])
            self._copier.copy(self._copier.actor(table, *np.array(pages)[:, None]), 1)
        if bytes(ours.tolist()) != pool.offer.nonce:
            raise ValueError("what was written through the mapping did not come back")


@cache
def _machine() -> bytes:
    return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).bytes
