"""How much memory this machine allows."""

import platform
import re
from pathlib import Path

import psutil

_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroups, v1 or v2."""
    limits = [psutil.virtual_memory().total - _gpu_node_bytes(root, "MemTotal")]
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # A container mounts its own cgroup as the root, so deeper folders may be absent.
        for folder in (Path(path), *Path(path).parents):
            place = root / "sys/fs/cgroup" / controllers / folder.relative_to("/")
            values = (read_text(place / name) for name in _LIMIT_FILES)
            limits += (int(value) for value in values if value.isdigit())
    return min(limits)


def available_dram_bytes(root: Path = Path("/")) -> int:
    return psutil.virtual_memory().available - _gpu_node_bytes(root, "MemFree")


def _gpu_node_bytes(root: Path, field: str) -> int:
    """On Grace, each GPU's memory is a NUMA node with no CPU, which the kernel counts as RAM."""
    if platform.machine() != "aarch64":
        return 0
    nodes = (root / "sys/devices/system/node").glob("node[0-9]*")
    texts = (read_text(node / "meminfo") for node in nodes if not read_text(node / "cpulist"))
    return sum(int(kib) << 10 for kib in re.findall(rf"{field}: +(\d+)", " ".join(texts)))


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
