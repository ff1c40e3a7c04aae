import ctypes
import errno
import re
from collections import Counter
from pathlib import Path

import pytest

from sgl_dsv4_pools.device import numa
from sgl_dsv4_pools.device.host_memory import HostMemory
from sgl_dsv4_pools.device.ranks import Ranks, share_memory
from sgl_dsv4_pools.hicache.shared_region import checked_placement

MIB = 1 << 20


def line_of(memory, file):
    """What /proc/self/`file` says of the memory's mapping."""
    pattern = rf"^{memory.bytes.data_ptr():x}\b\S* (.*)"
    return re.search(pattern, Path("/proc/self", file).read_text(), re.M)[1]


@pytest.fixture
def memory_of(cleanup):
    def make(size):
        memory = HostMemory(size)
        cleanup.callback(memory.close)
        return memory

    return make


@pytest.mark.parametrize(("machine", "gpus"), [("aarch64", {2, 10}), ("x86_64", set())])
def test_a_machines_nodes_are_read(tmp_path, monkeypatch, machine, gpus):
    fields = ("MemTotal", "MemFree", "Active(file)", "Inactive(file)", "Shmem")
    files = {f"node{n}/meminfo": "".join(f"Node {n} {f}:  10 kB\n" for f in fields) for n in (0, 2)}
    files |= {"has_cpu": "0-1,3", "has_memory": "0-2,10"}
    files = {f"sys/devices/system/node/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/status": "Mems_allowed_list:\t0,2-3"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert (numa.cpu_nodes(tmp_path), numa.gpu_nodes(tmp_path)) == ({0}, gpus)
    assert numa.room_bytes(tmp_path) == dict.fromkeys({0, 2} - gpus, 27 << 10)


@pytest.mark.parametrize(
    ("ours", "everyones", "rank_bytes", "wanted"),
    [
        pytest.param([0, 0, 1, 1], [0, 0, 1, 1], 50, [0, 0, 1, 1], id="tp"),
        pytest.param([1], [0, 0, 1, 1], 50, [1], id="dp"),
        pytest.param([None], [None], 50, [], id="unknown"),
        pytest.param([2], [2], 50, [], id="a node with no cpu"),
        pytest.param([0], [0, 0, 0], 50, [], id="the node is too small"),
        pytest.param([0], [0], 300, [0] * 16 + [1] * 16 + [2] * 32, id="it needs an expander"),
    ],
)
def test_stretches_lie_beside_their_gpus_if_they_fit(ours, everyones, rank_bytes, wanted):
    rooms = {0: 100, 1: 100, 2: 200}
    assert numa.stretch_nodes(ours, everyones, rank_bytes, rooms, {0, 1}) == wanted


@pytest.mark.parametrize("is_near_a_gpu", [False, True])
def test_the_kernel_has_it_bound(cleanup, is_near_a_gpu):
    nodes = sorted(numa.cpu_nodes())[:is_near_a_gpu]
    memory = share_memory(Ranks(), [0], 4 * MIB, nodes)
    cleanup.callback(memory.close)
    if "mbind" in memory.placement:
        pytest.skip(memory.placement)
    assert line_of(memory, "numa_maps").startswith("bind:")
    assert set(memory.shares_by_node()) <= numa.cpu_nodes()
    assert sum(memory.shares_by_node().values()) == pytest.approx(1)


def test_each_stretch_is_bound_to_one_node(memory_of, monkeypatch):
    memory, calls = memory_of(14 * MIB), []
    monkeypatch.setattr(numa, "bind", lambda *call: calls.append(call))
    assert memory.place([0, 0, 1]) == "for NUMA node 0,1"
    at, sizes = memory.bytes.data_ptr(), Counter()
    for address, size, (node,) in calls:
        assert address == at
        at, sizes[node] = at + size, sizes[node] + size
    assert sizes == {0: 8 * MIB, 1: 6 * MIB}


def test_where_mbind_is_forbidden_it_starts_and_says_where_it_lies(memory_of, monkeypatch, caplog):
    def forbidden(*_):
        ctypes.set_errno(errno.EPERM)
        return -1

    monkeypatch.setattr(numa._libc, "syscall", forbidden)
    monkeypatch.setattr(numa, "cpu_nodes", lambda: {0})
    monkeypatch.setattr(numa, "gpu_nodes", lambda: {2})
    memory = memory_of(4 * MIB)
    assert memory.place([0]) == "by first touch (mbind: Operation not permitted)"
    memory.fill()
    assert line_of(memory, "maps").startswith("rw-s")  # which the GPU's driver leaves in place
    monkeypatch.setattr(memory, "shares_by_node", lambda: {0: 0.75, 2: 0.25})
    assert checked_placement(memory).endswith("75% on node 0, 25% on node 2")
    assert "25.0% of the host tier lies in GPU memory" in caplog.text
