"""The gather kernel alone on a GPU: its speed, and what it takes from a matmul beside it."""

import statistics
import threading
import time
from collections.abc import Callable

import torch

from sgl_dsv4_pools.bench.results import BenchReport, Case
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels.gather import gather_rows_reference
from sgl_dsv4_pools.pd.transfer.staging import Staging
from sgl_dsv4_pools.testing.rigs.process_object import PeerSpec

_LINK_GB_PER_S = 50  # a 400 Gb/s NIC
_MATMULS = 100


class PackBench:
    """Runs in a child process."""

    def __init__(self, spec: PeerSpec) -> None:
        layout, device = Layout(spec.shape), torch.device("cuda", 0)
        self._entries = [
            torch.randint(256, (spec.num_pages, entry.page_bytes), dtype=torch.uint8, device=device)
            for entry in layout.kv_entries
        ]
        regions = [Region(e.data_ptr(), e.nbytes, e.shape[1]) for e in self._entries]
        self._staging = Staging(regions, spec.staging_mb << 20, device)
        sources, _, sizes = zip(*regions, strict=True)
        self._table = self._staging.copier.table(sources, sizes)
        # Each batch takes new pages of every entry, so that the cache cannot serve them.
        count = self._staging.size_bytes // layout.page_bytes
        self._batches = torch.randperm(spec.num_pages).split(count)[:-1]
        self._rows = range(count * len(self._entries))
        self._batch_bytes = count * layout.page_bytes
        torch.cuda.synchronize()

    def run(self) -> BenchReport:
        expected = torch.empty(self._batch_bytes, dtype=torch.uint8, device="cuda")

        def reference(pages: torch.Tensor) -> None:
            gather_rows_reference(self._entries, pages.cuda(), self._rows, expected)

        rates = self._rate(reference), self._rate(self._pack)
        same = torch.equal(self._staging.buffer[: self._batch_bytes], expected)
        cases = [Case("pack", "GB/s", *rates, same)]
        for name, gb_per_s in (("400g", _LINK_GB_PER_S), ("flat-out", float("inf"))):
            pairs = [(self._matmul_ms(0), self._matmul_ms(gb_per_s)) for _ in range(7)]
            alone, beside = map(statistics.median, zip(*pairs, strict=True))
            cases.append(Case(f"matmul/{name}", "ms", alone, beside, same))
        return BenchReport(torch.cuda.get_device_name(), cases)

    def _pack(self, pages: torch.Tensor) -> None:
        copier, table = self._staging.copier, self._table
        selection = copier.select(table, pages.tolist())
        copier.start(selection, self._rows, self._staging.address)
        copier.wait()

    def _rate(self, pack: Callable[[torch.Tensor], None]) -> float:
        pack(self._batches[0])
        torch.cuda.synchronize()
        began = time.perf_counter()
        for pages in self._batches:
            pack(pages)
        torch.cuda.synchronize()
        return len(self._batches) * self._batch_bytes / (time.perf_counter() - began) / 1e9

    def _matmul_ms(self, pack_gb_per_s: float) -> float:
        """One 8,192-cube bf16 product, while a second thread packs at the given rate."""
        done = threading.Event()
        packer = threading.Thread(target=self._pack_until, args=(done, pack_gb_per_s))
        left, right = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        packer.start()
        start.record()
        for _ in range(_MATMULS):
            left @ right
        end.record()
        end.synchronize()
        done.set()
        packer.join()
        return start.elapsed_time(end) / _MATMULS

    def _pack_until(self, done: threading.Event, gb_per_s: float) -> None:
        began, packed = time.perf_counter(), 0
        while gb_per_s and not done.is_set():
            self._pack(self._batches[packed % len(self._batches)])
            packed += 1
            done.wait(began + packed * self._batch_bytes / gb_per_s / 1e9 - time.perf_counter())
