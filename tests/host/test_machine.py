import psutil
import pytest

from sgl_dsv4_pools.host.machine import memory_limit_bytes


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
