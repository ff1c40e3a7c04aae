"""The relay's way to copy rows: our kernel on a stream of its own, or on a CPU plain memcpy."""

import ctypes
from array import array
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from sgl_dsv4_pools.kernels import gather
from sgl_dsv4_pools.pd.transfer import relay

_DRIVER_CALLS = ("cuCtxSetCurrent", "cuLaunchKernel", "cuEventRecord", "cuEventQuery")


class Copier:
    """For one thread at a time."""

    def __init__(self, device: torch.device, max_pages: int) -> None:
        """`max_pages` is of all the copies that are under way at once."""
        self._device, on_gpu = device, device.type == "cuda"
        # The kernel reads the ids from pinned memory, which saves a copy call a request.
        self._ids = torch.zeros(2 * max_pages, dtype=torch.int64, pin_memory=on_gpu).numpy()
        self._ids_at, self._id_bytes = self._ids.ctypes.data, self._ids.data.cast("B")
        # High priority: a pack is microseconds of work, and must not queue behind a prefill.
        self._stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None
        calls = relay.library()
        pack = (calls.cuda_pack, calls.cuda_packed) if on_gpu else (calls.host_pack, calls.at_once)
        self.actor = relay.Actor(*pack)
        self._launch = relay.Words(*self._build_kernel()).words[:] if on_gpu else []

    def table(
        self, sources: Sequence[int], page_bytes: Sequence[int], targets: Sequence[int] = ()
    ) -> torch.Tensor:
        with self.on_stream():
            return gather.row_table(sources, page_bytes, targets).to(self._device)

    def on_stream(self) -> Any:
        """Also gives a transfer thread the GPU's context, which the driver's calls need."""
        if not self._stream:
            return nullcontext()
        self._driver.cuCtxSetCurrent(self._context)
        return torch.cuda.stream(self._stream)

    def context(
        self, table: torch.Tensor, pages: list[int], targets: Sequence[int] = (), beside: int = 0
    ) -> relay.Words:
        """For a step. `beside` counts the pages of earlier contexts that are still in use."""
        ids, offset = array("q", [*pages, *targets]).tobytes(), 2 * beside * self._ids.itemsize
        self._id_bytes[offset : offset + len(ids)] = ids
        return relay.Words(table.data_ptr(), self._ids_at + offset, len(pages), *self._launch)

    def copy(self, context: relay.Words, rows: int, out: int = 0) -> None:
        """Returns once the first `rows` rows lie at `out`, or without it in their targets."""
        steps = relay.table_of([relay.Step(copier=context.address, rows=rows, out=out)])
        if relay.run(steps, self.actor, relay.NO_ACTOR, float("inf")) == 0:
            raise RuntimeError(relay.why_failed(steps[0]))

    def wait(self) -> None:
        """For packs that nobody wants any more: they still read the ids."""
        if self._stream:
            self._stream.synchronize()

    def _build_kernel(self) -> tuple[Any, ...]:
        self._driver, self._context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), self._device.index)
        self._events = [torch.cuda.Event() for _ in range(2)]
        with self.on_stream():
            page = torch.zeros(gather.ALIGNMENT_BYTES, dtype=torch.uint8, device=self._device)
            table = self.table([page.data_ptr()], [len(page)], [page.data_ptr()])
            kernel = gather.copy_rows[(1,)](table.data_ptr(), self._ids_at, 0, 1, 0)
            for event in self._events:
                event.record()
            self.wait()
            stream = torch.cuda.current_stream().cuda_stream
        self._kernel = kernel  # Triton may unload one that nobody holds
        return (
            *(self._driver[name] for name in _DRIVER_CALLS),
            self._context,
            kernel.function,
            kernel.metadata.num_warps * 32,
            kernel.metadata.shared,
            stream,
            *(event.cuda_event for event in self._events),
        )
