"""The NUMA nodes that host memory may lie on, and binding it to them.

On Grace each GPU's memory is a node with no CPU. Under any policy but MPOL_BIND, the kernel
takes pages from there once DRAM is full, if only of page cache.
"""

import ctypes
import errno
import os
import platform
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from sgl_dsv4_pools.device.system_memory import read_text

_MPOL_BIND = 2
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}  # libc has no wrapper, and an image may lack libnuma
_ROOM_FIELDS = r"(?:MemFree|Active\(file\)|Inactive\(file\)): +(\d+)"
_ROOM_SHARE = 0.9  # the rest is for the kernel, and for schedulers that SGLang has bound there
_PROPORTION_STEPS = 64  # stretches of a copy that is spread over the nodes by their room

_libc = ctypes.CDLL(None, use_errno=True)


def node_of(device: torch.device) -> int | None:
    """The CPU node beside a GPU, where the machine says."""
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    node = read_text(Path("/sys/bus/pci/devices", address, "numa_node"))
    return int(node) if node.isdigit() else None


@cache
def cpu_nodes(root: Path = Path("/")) -> frozenset[int]:
    """Those with CPUs and memory that this process's cpuset allows."""
    return _listed(root, "has_cpu") & _allowed_nodes(root)


def gpu_nodes(root: Path = Path("/")) -> frozenset[int]:
    """On x86, a node with no CPU is a memory expander."""
    if platform.machine() != "aarch64":
        return frozenset()
    return _listed(root, "has_memory") - _listed(root, "has_cpu")


def room_bytes(root: Path = Path("/")) -> dict[int, int]:
    """For each node that we may use, what we may take of its free memory and its page cache."""
    rooms = {}
    for node in sorted(_allowed_nodes(root) - gpu_nodes(root)):
        text = read_text(root / f"sys/devices/system/node/node{node}/meminfo")
        kibs = sum(map(int, re.findall(_ROOM_FIELDS, text)))
        rooms[node] = int(_ROOM_SHARE * (kibs << 10))
    return rooms


def stretch_nodes(
    ours: Sequence[int | None],
    everyones: Sequence[int | None],
    rank_bytes: int,
    rooms: Mapping[int, int],
    with_cpus: Collection[int],
) -> list[int]:
    """A node for each of a copy's equal stretches. No node means all that have CPUs.

    `ours` are the nodes of the sharing ranks' GPUs, and `everyones` those of all the machine's.
    A binding never spills, so it would end in the OOM killer on a node that lacks room.
    """
    near = [node for node in ours if node is not None and node in with_cpus]
    if len(near) == len(ours) and all(
        everyones.count(node) * rank_bytes <= rooms.get(node, 0) for node in near
    ):
        return near
    total = sum(rooms.values())
    if not total or len(everyones) * rank_bytes <= sum(rooms.get(node, 0) for node in with_cpus):
        return []
    steps = {node: round(_PROPORTION_STEPS * room / total) for node, room in rooms.items()}
    return [node for node, count in steps.items() for _ in range(count)]


def bind(address: int, size: int, nodes: Collection[int]) -> None:
    """Pages that are touched from now on come from these nodes, the nearest first."""
    if not nodes or platform.machine() not in _SYS_MBIND:
        raise OSError(errno.ENOSYS, "no NUMA nodes are known")
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in set(nodes)).to_bytes(8 * words, "little")
    number, start, length, mode, mask_bits, flags = map(
        ctypes.c_ulong,
        (_SYS_MBIND[platform.machine()], address, size, _MPOL_BIND, 64 * words + 1, 0),
    )
    if _libc.syscall(number, start, length, mode, mask, mask_bits, flags):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def _allowed_nodes(root: Path) -> frozenset[int]:
    cpuset = re.search(r"Mems_allowed_list:\s*(\S+)", read_text(root / "proc/self/status"))
    with_memory = _listed(root, "has_memory")
    return with_memory & _parsed(cpuset[1]) if cpuset else with_memory


def _listed(root: Path, name: str) -> frozenset[int]:
    return _parsed(read_text(root / "sys/devices/system/node" / name))


def _parsed(text: str) -> frozenset[int]:
    """From the kernel's notation, such as "0-1,4"."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(at for first, last in runs for at in range(int(first), int(last or first) + 1))
