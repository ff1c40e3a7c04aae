"""One chunk's copies, packs and writes, and the loop that runs them.

A transfer thread shares the GIL with the scheduler, and may wait for it after each call that gave
it up. So a job posts few and large batches: each pack fills the whole staging buffer. Two halves
would hide the packing behind the writes, but lose more than that to a busy scheduler.
"""

import time
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from sgl_dsv4_pools.pd.transfer.copier import Copier, Selection
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs, batch_cuts, runs_of
from sgl_dsv4_pools.pd.transfer.staging import Staging
from sgl_dsv4_pools.pd.transfer.writes import Devices, PackedStream, Writes, direct_writes

Handle = Any  # of a batch. Each backend has its own kind.


class RangeCopy(Protocol):
    """Byte ranges between two registered buffers, which `src` and `dst` are the keys of."""

    src: object
    dst: object
    ranges: npt.NDArray[np.uint64]


class WriteFailed(Exception):
    pass


class PeerTransport(Protocol):
    """A backend's way to one decode rank. `source` and `target` are keys of buffers."""

    @property
    def max_writes(self) -> int | None:
        """In a batch. With a limit, one batch at a time is on the transport."""

    def devices(self, source: object, target: object) -> Devices: ...
    def addresses(self, source: object, target: object) -> tuple[int, int]: ...

    def post(self, writes: Writes, devices: Devices, job_bytes: int) -> Handle:
        """Start a batch. A failure shows in `is_done`."""

    def is_done(self, handle: Handle) -> bool:
        """Raises `WriteFailed` for a batch that never will be."""

    def keep_waiting(self, waited_s: float) -> bool:
        """Called between two looks at a batch that has not ended. It may sleep."""

    def give_up(self, handles: list[Handle], reason: str) -> Sequence[Handle]:
        """Note that these may still be running, and return failed handles for SGLang."""


class _Gather(NamedTuple):
    staging: Staging
    selection: Selection
    stream: PackedStream
    packs: list[range]  # the rows of each, which fit the staging buffer
    devices: Devices


class TransferJob:
    def __init__(self, transport: PeerTransport) -> None:
        self._transport = transport
        self._copies: list[tuple[Copier, Selection]] = []
        self._direct: dict[Devices, Writes] = {}
        self._gather: _Gather | None = None
        self._posted: list[Handle] = []  # and not ended
        self.size_bytes = self.num_writes = 0  # on the transport; a gather's writes count once run

    def add_copy(self, copier: Copier, table: torch.Tensor, pages: PagePairs) -> None:
        """Page to page."""
        beside = sum(selection.num_pages for _, selection in self._copies)
        self._copies.append((copier, copier.select(table, *pages, beside=beside)))

    def add_sglang_copies(self, copies: Iterable[RangeCopy]) -> None:
        for copy in copies:
            ours, theirs = self._transport.addresses(copy.src, copy.dst)
            sources, targets, lengths = copy.ranges.T.tolist()
            writes = Writes([ours + at for at in sources], [theirs + at for at in targets], lengths)
            self._add_writes(writes, self._transport.devices(copy.src, copy.dst))

    def add_direct(self, entries: Entries, pages: PagePairs, devices: Devices) -> None:
        self._add_writes(direct_writes(entries, runs_of(pages)), devices)

    def add_gathered(
        self,
        entries: Entries,
        table: torch.Tensor,
        pages: PagePairs,
        devices: Devices,
        staging: Staging,
    ) -> None:
        """Once for a job."""
        cuts = batch_cuts(entries.page_bytes, len(pages.source), staging.size_bytes)
        packs = [range(first, stop) for first, stop in pairwise(cuts)]
        selection = staging.copier.select(table, pages.source)
        stream = PackedStream(entries, pages.target)
        self._gather = _Gather(staging, selection, stream, packs, devices)
        self.size_bytes += len(pages.source) * sum(entries.page_bytes)

    def run(self) -> Sequence[Handle]:
        """Returns nothing once all has landed. At a failure it stops, and returns failed handles
        for whatever may still be running. It raises only if nothing is.
        """
        try:
            self._send()
            return []
        except WriteFailed as failure:
            return self._transport.give_up(self._posted, str(failure))
        except Exception as error:
            if not self._posted:
                raise
            return self._transport.give_up(self._posted, repr(error))
        finally:
            # Copies that nobody wants any more still read their page ids, and write.
            for copier, _ in self._copies:
                copier.wait()
            if self._gather:
                self._gather.staging.copier.wait()

    def _add_writes(self, writes: Writes, devices: Devices) -> None:
        self._direct.setdefault(devices, Writes.none()).extend(writes)
        self.size_bytes += sum(writes.lengths)
        self.num_writes += len(writes.lengths)

    def _send(self) -> None:
        for copier, selection in self._copies:
            copier.start(selection, selection.rows)
        if self._gather:
            self._send_packs(self._gather)
        for devices, writes in self._direct.items():
            self._post(writes, devices)
        self._wait()

    def _send_packs(self, gather: _Gather) -> None:
        staging = gather.staging
        for rows in gather.packs:
            self._wait()  # for the writes that read the last pack
            staging.copier.start(gather.selection, rows, staging.address)
            writes = gather.stream.writes(rows, staging.address)
            self.num_writes += len(writes.lengths)
            if direct := self._direct.pop(gather.devices, None):  # which saves a post
                writes.extend(direct)
            staging.copier.wait()
            self._post(writes, gather.devices)

    def _post(self, writes: Writes, devices: Devices) -> None:
        transport = self._transport
        for batch in writes.in_batches(transport.max_writes):
            if transport.max_writes:
                self._wait()
            self._posted.append(transport.post(batch, devices, self.size_bytes))

    def _wait(self) -> None:
        """Until all that is posted has landed."""
        began = time.monotonic()
        while self._posted:
            for handle in self._posted.copy():
                if self._transport.is_done(handle):
                    self._posted.remove(handle)
            if self._posted and not self._transport.keep_waiting(time.monotonic() - began):
                raise WriteFailed("its request has failed")
