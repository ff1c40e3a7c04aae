"""The memory behind one host copy: mapped, placed, filled and pinned.

Ranks share it through a memfd. That has no name and no tie to /dev/shm's size, and the
kernel frees it with the last process that holds it, however that process ends.
"""

import ctypes
import fcntl
import mmap
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from sglang.srt.mem_cache.pool_host import common as pinning

from sgl_dsv4_pools.device import numa
from sgl_dsv4_pools.geometry.host_budget import HUGE_PAGE_BYTES
from sgl_dsv4_pools.geometry.pages import ceil_div

NAME = "dsv4-pools-host"
FILL_BYTES = 64 << 20
_FILL_THREADS = 8
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25  # Linux's; Python's mmap module lacks them

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Handle(NamedTuple):
    pid: int
    descriptor: int
    inode: int


def create_file() -> Handle:
    descriptor = os.memfd_create(NAME)
    os.fchmod(descriptor, 0o600)
    return handle_of(descriptor)


def handle_of(descriptor: int) -> Handle:
    return Handle(os.getpid(), descriptor, os.fstat(descriptor).st_ino)


def open_file(handle: Handle) -> int:
    path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
    # In another PID namespace, that path is some other process's file.
    if NAME not in os.readlink(path) or os.stat(path).st_ino != handle.inode:
        raise OSError(f"{path} is not the group's memory")
    return os.open(path, os.O_RDWR)


class HostMemory:
    """`size` is whole huge pages. With no `descriptor`, the memory is this process's own.

    It is bound to the NUMA nodes that have CPUs, where the kernel lets us.
    """

    def __init__(self, size: int, descriptor: int | None = None) -> None:
        self.size, self._shared = size, descriptor is not None
        self.kept_file: int | None = None  # a descriptor, while a file with a name is filled
        self._pinned: list[torch.Tensor] = []
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        # Huge pages need an aligned address, which mmap does not promise.
        self._reserved = _map(None, size + HUGE_PAGE_BYTES, 0, private, -1)
        self._address = ceil_div(self._reserved, HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        if descriptor is None:
            _map(self._address, size, _READ_WRITE, private | _MAP_FIXED, -1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # for as long as it is mapped
            os.ftruncate(descriptor, size)
            _map(self._address, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        try:
            numa.bind(self._address, size, numa.cpu_nodes())
            self.placement = _bound_to(numa.cpu_nodes())
        except OSError as error:  # a container may forbid it
            self.placement = f"by first touch (mbind: {error.strerror})"
            if not self._shared and numa.gpu_nodes():
                # The GPU's driver may move private memory that is not bound. SGLang's is shared.
                self._shared, flags = True, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
                _map(self._address, size, _READ_WRITE, flags | _MAP_FIXED, -1)
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
            _libc.madvise(self._address, size, advice)
        memory = (ctypes.c_uint8 * size).from_address(self._address)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def place(self, nodes: Sequence[int]) -> str:
        """Bind equal stretches to these NUMA nodes, before any is touched. Says how it is bound.

        One binding to several nodes would not balance them.
        """
        num_huge_pages = self.size // HUGE_PAGE_BYTES
        try:
            for at, node in enumerate(nodes):
                start, stop = (num_huge_pages * n // len(nodes) for n in (at, at + 1))
                size = (stop - start) * HUGE_PAGE_BYTES
                numa.bind(self._address + start * HUGE_PAGE_BYTES, size, [node])
        except OSError:
            return self.placement
        return _bound_to(nodes) if nodes else self.placement

    def shares_by_node(self) -> dict[int, float]:
        """Where the pages that this process has touched really are."""
        maps = Path("/proc/self/numa_maps")
        lines = maps.read_text().splitlines() if maps.exists() else []
        end = self._address + self.size
        ours = " ".join(line for line in lines if self._address <= int(line.split()[0], 16) < end)
        pages: Counter[int] = Counter()
        for node, count in re.findall(r"\bN(\d+)=(\d+)", ours):
            pages[int(node)] += int(count)
        return {node: count / pages.total() for node, count in sorted(pages.items())}

    def fill(self, index: int = 0, count: int = 1) -> None:
        """Touch share `index` of `count`, so that the memory is taken now, and in parallel."""
        starts = range(index * FILL_BYTES, self.size, count * FILL_BYTES)
        with ThreadPoolExecutor(_FILL_THREADS) as threads:
            list(threads.map(self.fill_from, starts))

    def pin(self, spans: Sequence[range] = ()) -> None:
        """Without `spans`, all of it."""
        try:
            for span in spans or [range(self.size)]:
                part = self.bytes[span.start : span.stop]
                pinning._cuda_host_register(part, HUGE_PAGE_BYTES)
                self._pinned.append(part)
        except RuntimeError:
            # CUDA keeps the error for the next launch, which must not be the fallback's.
            with suppress(RuntimeError):
                torch.ones(1, device="cuda")
            raise

    def unpin_last(self) -> None:
        if self._pinned:
            pinning._cuda_host_unregister(self._pinned.pop())

    def discard(self) -> None:
        """Give a shared file's memory back, for every process that maps it."""
        _libc.madvise(self._address, self.size, mmap.MADV_REMOVE)

    def close(self) -> None:
        while self._pinned:
            self.unpin_last()
        if self._reserved:
            _libc.munmap(self._reserved, self.size + HUGE_PAGE_BYTES)
        self._reserved = 0

    def fill_from(self, start: int) -> None:
        address, size = self._address + start, min(FILL_BYTES, self.size - start)
        if self._shared:
            # Most machines give shared memory no huge pages, except by collapsing touched ones.
            for at in range(0, size, HUGE_PAGE_BYTES):
                self._touch(start + at, 1)
            _libc.madvise(address, size, _MADV_COLLAPSE)
        self._touch(start, size)

    def _touch(self, start: int, size: int) -> None:
        if self.kept_file is None:
            ctypes.memset(self._address + start, 0, size)
        else:  # It may hold an earlier server's pages. In a full folder a touch would kill us.
            os.posix_fallocate(self.kept_file, start, size)
            self.bytes.numpy()[start : start + size : mmap.PAGESIZE].max()


def _bound_to(nodes: Collection[int]) -> str:
    return f"for NUMA node {','.join(map(str, sorted(set(nodes))))}"


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size:,} B: {os.strerror(code)}")
    return mapped
