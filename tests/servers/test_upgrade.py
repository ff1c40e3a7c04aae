"""The upgrade and the rollback of docs/operations.md, under traffic.

DSV4_EARLIER names a checkout of the earlier release.
"""

import itertools
import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.connectors import eventually
from support.servers import ON, routed, start_router

from sgl_dsv4_pools.testing.pair import Pair
from sgl_dsv4_pools.testing.server import ON_CPU, wait_until_ready

EARLIER = os.environ.get("DSV4_EARLIER")
pytestmark = [
    pytest.mark.servers,
    pytest.mark.slow,
    pytest.mark.skipif(not EARLIER, reason="DSV4_EARLIER names no earlier checkout"),
]


class Earlier:
    flags = staticmethod(ON_CPU.flags)

    @staticmethod
    def variables(backend):
        site = str(folder := next(Path(EARLIER).rglob("weightless/site")))
        package = ".".join(folder.with_name("models").relative_to(EARLIER).parts)
        ours = ON_CPU.variables(backend) | {"SGLANG_EXTERNAL_MODEL_PACKAGE": package}
        return ours | {"PYTHONPATH": os.pathsep.join((site, EARLIER)), "PYTHONSAFEPATH": "1"}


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
def test_no_answer_is_wrong_or_lost(cleanup, folder, cold):
    old = Pair(cleanup, folder, "mooncake", [ON], [ON], Earlier, "old-")
    decode = [ON, "--disaggregation-decode-enable-radix-cache"]
    new = Pair(cleanup, folder, "mooncake", [ON], decode)
    wait_until_ready(old.prefill, old.decode, new.prefill, new.decode)
    assert "retraction" in new.decode.log
    assert "retraction (" not in old.decode.log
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
