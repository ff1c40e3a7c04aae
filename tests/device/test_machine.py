import psutil
import pytest

from sgl_dsv4_pools.device.system_memory import available_dram_bytes, memory_limit_bytes


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.high": "5000", "memory.max": "9000"}, 5000),
        ("0::/outside/the/container", {"memory.max": "7000"}, 7000),
        ("4:memory:/a\n3:cpu:/", {"memory/a/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_the_tightest_limit_holds(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit_bytes(tmp_path) == limit


@pytest.mark.parametrize(("machine", "gpu_bytes"), [("aarch64", 2 << 30), ("x86_64", 0)])
def test_on_grace_the_gpus_memory_is_not_dram(tmp_path, monkeypatch, machine, gpu_bytes):
    for node, cpus in enumerate(("0-71", "", "")):
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
        sizes = (f"Node {node} {name}:   {1 << 20} kB\n" for name in ("MemTotal", "MemFree"))
        (folder / "meminfo").write_text("".join(sizes))
    monkeypatch.setattr("platform.machine", lambda: machine)
    memory = psutil.virtual_memory()
    assert memory_limit_bytes(tmp_path) == memory.total - gpu_bytes
    assert available_dram_bytes(tmp_path) == pytest.approx(memory.available - gpu_bytes, abs=5e8)
