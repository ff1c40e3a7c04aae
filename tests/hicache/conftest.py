import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.connectors import eventually
from support.storage import WAITING

from sgl_dsv4_pools.testing.network import free_port


@pytest.fixture
def master(tmp_path):
    """A real `mooncake_master`, and the flags of a rank that lends it memory."""
    program = Path(find_spec("mooncake").submodule_search_locations[0], "mooncake_master")
    port, metrics = free_port(), free_port()
    options = [
        "--rpc_address=127.0.0.1",
        f"--rpc_port={port}",
        f"--metrics_port={metrics}",
        "--metrics_host=127.0.0.1",
    ]
    with (log := tmp_path / "master.log").open("w") as file:
        process = subprocess.Popen([program, *options], stdout=file, stderr=file)
    try:
        assert eventually(lambda: "started on port" in log.read_text(), 30), log.read_text()

        def flags(lent=256 << 20):
            config = {
                "master_server_address": f"127.0.0.1:{port}",
                "local_hostname": "127.0.0.1",
                "metadata_server": "P2PHANDSHAKE",
                "protocol": "tcp",
                "global_segment_size": lent,
            }
            extra = ("--hicache-storage-backend-extra-config", json.dumps(config))
            return ("--hicache-storage-backend", "mooncake", *extra, *WAITING)

        yield process, flags
    finally:
        process.kill()
        process.wait()
