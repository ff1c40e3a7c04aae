import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.testing.network import enter_new_namespace
from sgl_dsv4_pools.testing.weightless import adaptations

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# All of this must come before the first thread, and before torch or SGLang is imported.
if reason := enter_new_namespace():
    print(f"no private network namespace ({reason}): some ports will be open", file=sys.stderr)
if not has_gpu():
    os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "TRITON_INTERPRET": "1"}
adaptations.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _forked_starts():
    from support.forking import forked_starts

    with forked_starts():
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public configs, traces and page maps are not beside this checkout")
    return folder


@pytest.fixture(params=["nixl", "mooncake"])
def cluster(request, tmp_path):
    from support.connectors import Cluster

    started = Cluster(request.param, tmp_path)
    yield started
    started.stop()


@pytest.fixture
def host_dir():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack
