"""In place of CUDA's handles on a CPU: tensors in memory files, which another process can map."""

import ctypes
import mmap
import os

import torch
from torch.overrides import TorchFunctionMode

from sgl_dsv4_pools.device import ipc

_FILES = {}  # by address: descriptor and size


class SharedTensors(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        made = function(*args, **kwargs or {})
        if function.__name__ not in ("zeros", "empty", "tensor") or not made.nbytes:
            return made
        os.ftruncate(file := os.memfd_create("pool"), made.nbytes)
        shared = torch.frombuffer(mmap.mmap(file, made.nbytes), dtype=torch.uint8)
        _FILES[shared.data_ptr()] = (file, made.nbytes)
        return shared.view(made.dtype).view(made.shape).copy_(made)


def share_only(tensors):
    """Move these tensors into memory files, and forget all earlier ones."""
    _FILES.clear()
    for tensor in tensors:
        storage = tensor.untyped_storage()
        file_and_size = storage._share_fd_cpu_()  # which changes its address
        _FILES[storage.data_ptr()] = file_and_size


class Mapping:
    def __init__(self, kind, handle, size):
        with open(handle.rstrip(b"\0"), "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.size, self.close = len(memory), memory.close


def install():
    ipc.Mapping = Mapping
    ipc.export = lambda kind, start: f"/proc/{os.getpid()}/fd/{_FILES[start][0]}".encode()
    ipc.allocation_at = lambda address: next(
        (start, size) for start, (_, size) in _FILES.items() if 0 <= address - start < size
    )
