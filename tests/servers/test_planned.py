"""A real server, started from the command that `plan` printed."""

import json
import shlex

import pytest
from support.commands import run

from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = pytest.mark.servers

COMPOSE = """\
services:
  server:
    environment: [SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16]
    command: >
      sglang serve --model-path ${MODEL} --max-running-requests 4 --swa-full-tokens-ratio 0.3
      --chunked-prefill-size 1024 --cuda-graph-max-bs 4 --enable-hierarchical-cache
"""


def test_the_pools_have_the_planned_sizes(cleanup, folder):
    (path := folder / "compose.yaml").write_text(COMPOSE)
    words = (
        "plan",
        path,
        "--env",
        f"MODEL={folder / 'model'}",
        "--gpu-kv-gb",
        "90MB",
        "--host-gb",
        1,
    )
    plan, printed = run(*words, "--json").json, run(*words).out.splitlines()[-1]
    command = shlex.split(printed.replace("python -m sglang.launch_server", ""))
    server = cleanup.enter_context(Server("single", folder, command))
    wait_until_ready(server)

    assert (
        json.loads(server.request("GET", "/server_info"))["max_total_num_tokens"]
        == plan["device_tokens"]
    )
    for size in (
        f"pool sizes: full={plan['device_tokens']}, swa={plan['device_windows'] * 256},",
        f"{plan['page_bytes']:,} B a page",
        f"{plan['pages_per_entry']} pages an entry; {plan['device_bytes'] / 2**30:.2f} GiB",
        f"{plan['host_tokens']:,} tokens",
        f"the device's), {plan['host_windows']:,} windows",
    ):
        assert size in server.log
