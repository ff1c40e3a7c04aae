"""GPU memory of one process, mapped into another."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from uuid import UUID

import torch

from sgl_dsv4_pools.protocol.offers import HANDLE_BYTES, IPC

_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


def allocation_at(address: int) -> tuple[int, int]:
    """Its start and size. A handle names a whole allocation, of which a tensor may be a part."""
    start, size = call("cuMemGetAddressRange", address)
    return int(start), int(size)


def export(kind: int, start: int) -> bytes:
    if kind == IPC:
        (handle,) = call("cuIpcGetMemHandle", start)
    else:
        (memory,) = call("cuMemRetainAllocationHandle", start)
        try:
            (handle,) = call("cuMemExportToShareableHandle", memory, _fabric(), 0)
        finally:
            call("cuMemRelease", memory)
    return ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


class Mapping:
    """CUDA counts the openers of an IPC handle, so this shares a transport's own mapping."""

    def __init__(self, kind: int, handle: bytes, size: int) -> None:
        """Only a fabric handle needs its `size` given."""
        opened = _driver().CUipcMemHandle() if kind == IPC else _driver().CUmemFabricHandle()
        ctypes.memmove(opened.getPtr(), handle.ljust(HANDLE_BYTES), HANDLE_BYTES)
        with ExitStack() as undo:
            if kind == IPC:
                self.address = int(call("cuIpcOpenMemHandle", opened, _LAZY_PEER_ACCESS)[0])
                undo.callback(_driver().cuIpcCloseMemHandle, self.address)
            else:
                (memory,) = call("cuMemImportFromShareableHandle", opened.getPtr(), _fabric())
                self.address = map_physical(undo, memory, size)
            _, self.size = allocation_at(self.address)
            self.close = undo.pop_all().close


def gpu_of(device: torch.device) -> UUID:
    on_gpu = device.type == "cuda"
    return UUID(str(torch.cuda.get_device_properties(device).uuid)) if on_gpu else UUID(int=0)


def require_nvlink(ours: UUID, theirs: UUID) -> None:
    """Or one GPU. A kernel's stores to another over PCIe are slow, and hold SMs meanwhile."""
    if ours == theirs:
        return
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = (pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu}") for gpu in (ours, theirs))
        status = pynvml.nvmlDeviceGetP2PStatus(*handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError as error:
        raise RuntimeError(f"NVML cannot tell how the GPUs are linked ({error})") from None
    if status != pynvml.NVML_P2P_STATUS_OK:
        raise RuntimeError("the GPUs have no NVLink between them")


def places_of(addresses: Sequence[int]) -> list[tuple[str, int]]:
    """Each as an IPC handle and an offset, for another process."""
    starts = [allocation_at(address)[0] for address in addresses]
    handles = {start: export(IPC, start).hex() for start in set(starts)}
    return [(handles[start], at - start) for start, at in zip(starts, addresses, strict=True)]


def map_places(undo: ExitStack, places: Sequence[tuple[str, int]]) -> list[int]:
    """The addresses here of another process's `places_of`. `undo` unmaps them."""
    starts = {}
    for handle in {handle for handle, _ in places}:
        mapping = Mapping(IPC, bytes.fromhex(handle), 0)
        undo.callback(mapping.close)
        starts[handle] = mapping.address
    return [starts[handle] + offset for handle, offset in places]


def map_physical(undo: ExitStack, memory: object, size: int) -> int:
    """Give a driver's memory handle an address on the current GPU. `undo` releases both."""
    driver = _driver()
    undo.callback(driver.cuMemRelease, memory)
    (address,) = call("cuMemAddressReserve", size, 0, 0, 0)
    undo.callback(driver.cuMemAddressFree, address, size)
    call("cuMemMap", address, size, 0, memory, 0)
    undo.callback(driver.cuMemUnmap, address, size)
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = int(call("cuCtxGetDevice")[0])
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call("cuMemSetAccess", address, size, [access], 1)
    return int(address)


def call(name: str, *arguments: object) -> list[Any]:
    """A function of the CUDA driver, by name. Returns its results, without the status."""
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} gave {status.name}")
    return results


def _fabric() -> Any:
    return _driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC


def _driver() -> Any:
    from cuda.bindings import driver

    return driver
