"""Decode's pools, mapped into prefill, so that a kernel copies from page to page.

A copy has ended when its job returns, so the rule of reuse holds for it as for any chunk that
SGLang still counts as being sent.
"""

import logging
import secrets
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.failure_detector import PeerState, Probes
from sgl_dsv4_pools.pd.transfer.copier import Copier
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs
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
            gpu = ipc.gpu_of(device).bytes
            return probe, Offer(kind, _machine(), gpu, nonce, probe.data_ptr(), allocations)
        except _CANNOT_MAP as error:  # expandable segments, say
            reason = error
    logger.info("dsv4-pools: no prefill can map these pools (%s), so it will gather", reason)
    return probe, None


class _Pool:
    """One decode rank's allocations."""

    def __init__(self, offer: Offer) -> None:
        self.offer, self.mappings = offer, dict[Allocation, ipc.Mapping]()
        self.users = 0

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


class _Mapping(NamedTuple):
    """Of one link's entries."""

    pool: _Pool
    table: torch.Tensor
    held_pages: int
    lend: Callable[[_Pool], AbstractContextManager[Copier | None]]

    def covers(self, pages: PagePairs) -> bool:
        """Past its end the kernel would fault. The transport checks those pages."""
        return max(pages.target, default=0) < self.held_pages

    def borrow(self) -> AbstractContextManager[Copier | None]:
        return self.lend(self.pool)


class MappedPools:
    """On prefill."""

    def __init__(self, device: torch.device, copiers: list[Copier], fabric: bool) -> None:
        """With a copier for each transfer thread."""
        self._device, self._fabric, self._lock = device, fabric, threading.Lock()
        self._idle, self._on_stream = copiers, copiers[0].on_stream
        self._pools: dict[Address, _Pool] = {}
        self._dropped: list[_Pool] = []  # and not yet closed

    def mapping(self, peer: Address, offer: Offer, entries: Entries) -> _Mapping | None:
        if not (self._fabric if offer.kind == FABRIC else offer.machine == _machine()):
            return None
        with self._lock, (copier := self._idle[-1]).on_stream():
            try:
                if not (pool := self._pool_of(peer, offer, copier)).mappings:
                    return None
                targets, room = zip(*map(pool.locate, entries.targets), strict=True)
                table = copier.table(entries.sources, entries.page_bytes, targets)
            except _CANNOT_MAP as error:
                logger.warning("dsv4-pools: not mapping decode rank %s:%s: %s", *peer, error)
                return None
        held = min(left // size for left, size in zip(room, entries.page_bytes, strict=True))
        return _Mapping(pool, table, held, self._lend)

    def drop_exited(self, probes: Probes, is_present: Callable[[Address], bool]) -> None:
        """A mapping keeps a dead decode's memory from its successor."""
        states = probes.look(list(self._pools))
        gone = [
            peer
            for peer, state in states.items()
            if state is PeerState.EXITED or not is_present(peer)
        ]
        if gone or self._dropped:
            with self._lock, self._on_stream():
                self._dropped += map(self._pools.pop, gone)
                self._close_unused()

    @contextmanager
    def _lend(self, pool: _Pool) -> Iterator[Copier | None]:
        """The pool stays mapped meanwhile. None if it is no longer."""
        with self._lock:
            copier = self._idle.pop()
            pool.users += 1
        try:
            yield copier if pool.mappings else None
        finally:
            with self._lock:
                self._idle.append(copier)
                pool.users -= 1

    def _close_unused(self) -> None:
        for pool in [pool for pool in self._dropped if not pool.users]:
            self._dropped.remove(pool)
            pool.close()

    def _pool_of(self, peer: Address, offer: Offer, copier: Copier) -> _Pool:
        """One that could not be opened stays, empty, so that it is tried once."""
        if (known := self._pools.get(peer)) and known.offer == offer:
            return known
        if known:
            self._dropped.append(known)
            self._close_unused()
        pool = self._pools[peer] = _Pool(offer)
        try:
            if offer.kind == IPC:
                ipc.require_nvlink(ipc.gpu_of(self._device), uuid.UUID(bytes=offer.gpu))
            pool.open()
            self._try_out(pool, copier)
        except BaseException:
            pool.close()
            raise
        logger.info("dsv4-pools: mapped the pools of decode rank %s:%s", *peer)
        return pool

    def _try_out(self, pool: _Pool, copier: Copier) -> None:
        """Some machines grant access between GPUs, and then lose the bytes."""
        theirs, room = pool.locate(pool.offer.probe)
        if room < 2 * NONCE_BYTES:
            raise ValueError("its probe is cut short")
        ours = torch.empty(NONCE_BYTES, dtype=torch.uint8, device=self._device)
        for target, pages in ((theirs, ([0], [1])), (ours.data_ptr(), ([1], [0]))):
            table = copier.table([theirs], [NONCE_BYTES], [target])
            copier.start(copier.select(table, *pages), range(1))
            copier.wait()
        if bytes(ours.tolist()) != pool.offer.nonce:
            raise ValueError("what was written through the mapping did not come back")


@cache
def _machine() -> bytes:
    return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).bytes
