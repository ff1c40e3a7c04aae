"""The upgrade and the rollback of docs/operations.md, under traffic."""

import itertools
import json
import os
import random
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import cache_from_source
from pathlib import Path
from typing import NamedTuple

import pytest
from support import ROOT
from support.connectors import eventually
from support.servers import DP2, ON, RETRACTING, assert_conversations_return, routed, start_router

from sgl_dsv4_pools.testing.pair import Pair, generate_body, random_tokens
from sgl_dsv4_pools.testing.server import ON_CPU, wait_until_ready

pytestmark = pytest.mark.servers
# The commits of earlier releases. Each release adds its predecessor, and marks the others slow.
RELEASES = ["63ef5d8", pytest.param("1f9b20a", marks=pytest.mark.slow)]
PACKAGE = "sgl_dsv4_pools"


class EarlierRelease(NamedTuple):
    """The weightless model and the plugin, both from the package in `root`."""

    root: Path

    def flags(self, folder):
        return ON_CPU.flags(folder)

    def variables(self, backend):
        site = next(self.root.rglob("weightless/site"))
        models = site.with_name("models").relative_to(self.root)
        return ON_CPU.variables(backend) | {
            "SGLANG_EXTERNAL_MODEL_PACKAGE": ".".join(models.parts),
            "PYTHONPATH": os.pathsep.join((str(site), str(self.root))),
            "PYTHONSAFEPATH": "1",  # or the working directory's package would come first
        }

    def has_been_loaded(self):
        return Path(cache_from_source(self.root / PACKAGE / "plugin/entry.py")).exists()


@pytest.fixture(scope="module", params=RELEASES)
def earlier(request, tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", request.param, PACKAGE]
    try:
        archive = subprocess.run(command, check=True, capture_output=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"git cannot find {request.param}; this needs a clone with its history")
    root = tmp_path_factory.mktemp(request.param)
    subprocess.run(["tar", "-xC", root], input=archive, check=True)
    return EarlierRelease(root)


def workers(router):
    return {w["url"]: w for w in json.loads(router.request("GET", "/workers"))["workers"]}


def swap(router, role, leaving, coming):
    old, new = (f"http://127.0.0.1:{getattr(pair, role).port}" for pair in (leaving, coming))
    worker = {"url": new, "worker_type": role, "bootstrap_port": coming.bootstrap_port}
    router.request("POST", "/workers", json.dumps(worker))
    assert eventually(lambda: workers(router).get(new, {}).get("is_healthy"), 60)
    router.request("DELETE", f"/workers/{workers(router)[old]['id']}")
    assert eventually(lambda: old not in workers(router), 60)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("backend", ["mooncake", pytest.param("nixl", marks=pytest.mark.slow)])
def test_no_answer_is_wrong_or_lost(cleanup, folder, cold, earlier, backend):
    old = Pair(cleanup, folder, backend, [ON], [ON], earlier, "old-")
    decode = [ON, "--disaggregation-decode-enable-radix-cache"]
    new = Pair(cleanup, folder, backend, [ON], decode)
    wait_until_ready(old.prefill, old.decode, new.prefill, new.decode)
    assert earlier.has_been_loaded()
    for server in (old.prefill, old.decode, new.prefill, new.decode):
        assert re.search("active: pools, [^;]*pairing", server.log)
    router, outcomes, is_over = start_router(cleanup, folder, old), Counter(), False
    assert eventually(lambda: routed(router, [5] * 9), 90)

    def client(first):
        for prompt, answer in itertools.cycle(cold[0][first::2]):
            if is_over:
                return
            outcomes[routed(router, prompt) == answer] += 1

    steps = [
        ("prefill", old, new),
        ("decode", old, new),
        ("decode", new, old),
        ("prefill", new, old),
    ]
    # Also in the order that the page does not advise, as a rollout may take it.
    steps += [("decode", old, new)]
    with ThreadPoolExecutor(2) as clients:
        running = [clients.submit(client, first) for first in range(2)]
        try:
            for step in steps:
                swap(router, *step)
                wanted = outcomes.total() + 30
                while outcomes.total() < wanted and not any(each.done() for each in running):
                    time.sleep(0.2)
        finally:
            is_over = True
    assert outcomes[True] == outcomes.total() >= 30 * len(steps)
    assert new.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0


@pytest.mark.slow
def test_an_earlier_decode_finds_a_prefill_that_routes_by_prefix(cleanup, folder, earlier):
    # As a variable, since the first release has no such flag.
    decode = [ON, "SGLANG_DSV4_POOLS_RETRACTION_MB=0", *RETRACTING]
    old = Pair(cleanup, folder, "mooncake", [ON], decode, earlier, "old-")
    pair = Pair(cleanup, folder, "mooncake", [ON, *DP2], [ON])
    old.prefill.stop()
    pair.decode.stop()
    pair.decode = old.decode
    wait_until_ready(pair.prefill, pair.decode)
    rng = random.Random(0)
    assert_conversations_return(pair, rng)
    running = [pair.submit(generate_body(random_tokens(200, rng), new_tokens=30)) for _ in range(2)]
    assert sum(reply.result()["meta_info"]["num_retractions"] for _, reply in running) > 0
