"""What this machine allows: its memory, and where a GPU sits."""

from pathlib import Path

import psutil
import torch

_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroups, v1 or v2."""
    limits = [psutil.virtual_memory().total]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # A container mounts its own cgroup as the root, so deeper folders may be absent.
        for folder in (Path(path), *Path(path).parents):
            place = root / "sys/fs/cgroup" / controllers / folder.relative_to("/")
            values = (_read(place / name) for name in _LIMIT_FILES)
            limits += (int(value) for value in values if value.isdigit())
    return min(limits)


def numa_node(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    node = _read(Path("/sys/bus/pci/devices", address, "numa_node"))
    return int(node) if node.isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
