"""Copying rows of pages: on a GPU by our kernel on a stream of its own, and on a CPU by torch."""

import threading
import time
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.device.launch import DirectLaunch
from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels import gather

# For so long a wait keeps the GIL, which could take longer to come back. It covers a whole pack.
SPIN_S = 300e-6
_CPU = torch.device("cpu")


class Selection(NamedTuple):
    """Some pages of each entry of a table. `kernels.gather` numbers their rows."""

    table: torch.Tensor
    first_id: int  # where the copier keeps their page ids, with the targets' after them
    num_pages: int

    @property
    def rows(self) -> range:
        return range(self.num_pages * len(self.table))


class Copier:
    """For one thread at a time. On a CPU a copy has ended when `start` returns."""

    def __init__(self, device: torch.device, max_pages: int) -> None:
        """`max_pages` is of all the selections that are in use at once."""
        self._device = device
        # The kernel reads the ids from pinned memory, which saves a copy call a request.
        self._ids = torch.zeros(2 * max_pages, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._id_words = self._ids.numpy().data.cast("B").cast("q")

    def table(
        self, sources: Sequence[int], page_bytes: Sequence[int], targets: Sequence[int] = ()
    ) -> torch.Tensor:
        with self.on_stream():
            return gather.row_table(sources, page_bytes, targets).to(self._device)

    def on_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def select(
        self, table: torch.Tensor, pages: list[int], targets: Sequence[int] = (), beside: int = 0
    ) -> Selection:
        """`beside` counts the pages of earlier selections that are still in use."""
        ids, first = array("q", [*pages, *targets]), 2 * beside
        self._id_words[first : first + len(ids)] = ids
        return Selection(table, first, len(pages))

    def start(self, selection: Selection, rows: range, out: int = 0) -> None:
        """Pack `rows` at the address `out`, or without it copy all rows to their targets."""
        table, first, count = selection
        sources, words, _, targets = table.T.tolist()
        page_bytes = [gather.WORD_BYTES * each for each in words]

        def entries(addresses: list[int], pages: torch.Tensor) -> list[torch.Tensor]:
            held, both = int(pages.max()) + 1, zip(addresses, page_bytes, strict=True)
            return [page_rows(Region(at, held * size, size), _CPU) for at, size in both]

        pages = self._ids[first : first + count]
        if out:
            size = sum(page_bytes[row // count] for row in rows)
            (packed,) = page_rows(Region(out, size, size), _CPU)
            gather.gather_rows_reference(entries(sources, pages), pages, rows, packed)
        else:
            theirs = self._ids[first + count : first + 2 * count]
            sides = entries(sources, pages), pages, entries(targets, theirs), theirs
            gather.copy_rows_reference(*sides)

    def wait(self) -> None:
        """Until all that was started has ended."""


class CudaCopier(Copier):
    def __init__(self, device: torch.device, max_pages: int) -> None:
        super().__init__(device, max_pages)
        # High priority: a pack is microseconds of work, and must not queue behind a prefill.
        self._stream = torch.cuda.Stream(device, priority=-1)
        (self._context,) = ipc.call("cuDevicePrimaryCtxRetain", device.index)
        self._thread = threading.local()
        self._launch = DirectLaunch(gather.copy_rows)
        with self.on_stream():  # Build the kernel now, not in the first request.
            page = torch.zeros(gather.ALIGNMENT_BYTES, dtype=torch.uint8, device=device)
            table = self.table([page.data_ptr()], [len(page)], [page.data_ptr()])
            self.start(self.select(table, [0], [0]), range(1))
            self.wait()

    def on_stream(self) -> AbstractContextManager[object]:
        self._enter_context()
        return torch.cuda.stream(self._stream)

    def start(self, selection: Selection, rows: range, out: int = 0) -> None:
        self._enter_context()
        table, first, count = selection
        ids_at = self._ids.data_ptr() + first * self._ids.itemsize
        stream = self._stream.cuda_stream
        self._launch(len(rows), stream, table.data_ptr(), ids_at, out, count, rows.start)

    def wait(self) -> None:
        """A look at a stream keeps the GIL, where an event gives it up several times."""
        deadline = time.monotonic() + SPIN_S
        while not self._stream.query():
            if time.monotonic() > deadline:
                return self._stream.synchronize()

    def _enter_context(self) -> None:
        """A transfer thread starts without the GPU's context. Setting it gives up the GIL."""
        if not hasattr(self._thread, "has_context"):
            ipc.call("cuCtxSetCurrent", self._context)
            self._thread.has_context = True


def copier_for(device: torch.device, max_pages: int) -> Copier:
    return (CudaCopier if device.type == "cuda" else Copier)(device, max_pages)
