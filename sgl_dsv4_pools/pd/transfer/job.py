"""The steps of one call of the relay."""

from array import array
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from sgl_dsv4_pools.pd.transfer import relay
from sgl_dsv4_pools.pd.transfer.copier import Copier
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs, batch_cuts
from sgl_dsv4_pools.pd.transfer.relay import Step
from sgl_dsv4_pools.pd.transfer.staging import Staging

Writes = npt.NDArray[np.int64]  # [n, 3]: source address, target address, bytes
Devices = tuple[int, int]  # of the source and the target, as the backend numbers them


class TransferJob:
    def __init__(self, max_writes: int | None = None) -> None:
        """`max_writes` is for one step."""
        self._max_writes = max_writes
        self._steps: list[Step] = []
        self._contexts: list[relay.Words] = []
        self._copiers: set[Copier] = set()
        self._copied_pages = 0
        self.pack = relay.NO_ACTOR
        self.batches: dict[int, tuple[Writes, Devices]] = {}  # by step
        self.size_bytes = self.num_writes = 0  # on the wire

    @cached_property
    def steps(self) -> relay.Steps:
        """Nothing can be added from here on."""
        return relay.table_of(self._steps)

    def add_copy(self, copier: Copier, table: torch.Tensor, pages: PagePairs) -> None:
        """Page to page."""
        context = self._keep(copier, copier.context(table, *pages, beside=self._copied_pages))
        self._copied_pages += len(pages.source)
        self._steps.append(Step(copier=context, rows=len(pages.source) * len(table)))

    def add_rows(self, rows: list[list[int]], devices: Devices) -> None:
        self.size_bytes += sum(row[2] for row in rows)
        self._add_writes(np.array(rows, np.int64), devices, Step())

    def add_direct(self, entries: Entries, pages: PagePairs, devices: Devices) -> None:
        rows = len(pages.source) * len(entries.page_bytes)
        self._add_writes(_lay_out(self._stream(entries, pages), 0, rows, 0), devices, Step())

    def add_gathered(
        self,
        entries: Entries,
        table: torch.Tensor,
        pages: PagePairs,
        devices: Devices,
        staging: Staging,
    ) -> None:
        """Its batches take turns in the two slots."""
        copier, stream, last_readers = staging.copier, self._stream(entries, pages), [-1, -1]
        context = self._keep(copier, copier.context(table, pages.source))
        cuts = batch_cuts(entries.page_bytes, len(pages.source), staging.slot_bytes)
        for number, (first, stop) in enumerate(pairwise(cuts)):
            out = staging.slots[slot := number % 2]
            step = Step(0, 0, last_readers[slot], context, first, stop - first, out, slot)
            self._add_writes(_lay_out(stream, first, stop, out), devices, step)
            last_readers[slot] = len(self._steps) - 1

    def writes_of(self, step: Any) -> Writes:
        return next(w for w, _ in self.batches.values() if w.ctypes.data == step["writes"])

    def await_packs(self) -> None:
        """Of a job that stopped early."""
        for copier in self._copiers:
            copier.wait()

    def _keep(self, copier: Copier, context: relay.Words) -> int:
        self.pack = copier.actor
        self._copiers.add(copier)
        self._contexts.append(context)
        return context.address

    def _stream(self, entries: Entries, pages: PagePairs) -> relay.Words:
        self.size_bytes += len(pages.source) * sum(entries.page_bytes)
        return relay.Words(*(array("q", ints) for ints in (*entries, *pages)), len(pages.source))

    def _add_writes(self, writes: Writes, devices: Devices, step: Step) -> None:
        most = self._max_writes or max(len(writes), 1)
        for first in range(0, len(writes), most):
            batch = writes[first : first + most]
            self.batches[len(self._steps)] = batch, devices
            self._steps.append(step._replace(writes=batch.ctypes.data, num_writes=len(batch)))
            step = Step()  # the first has packed for all
        self.num_writes += len(writes)


def _lay_out(stream: relay.Words, first_row: int, stop: int, out: int) -> Writes:
    room = np.empty((stop - first_row, 3), np.int64)
    return room[: relay.library().lay_out(stream.address, first_row, stop, out, room.ctypes.data)]
