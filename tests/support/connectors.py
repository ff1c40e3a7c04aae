"""Prefill and decode processes that hold SGLang's real pools and connectors."""

import itertools
import os
import random
import time
from dataclasses import replace

from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.testing.network import free_port
from sgl_dsv4_pools.testing.rigs.page_maps import in_runs
from sgl_dsv4_pools.testing.rigs.process_object import Peer, PeerSpec, Request, on_all
from sgl_dsv4_pools.testing.weightless.setup import environment
from support import ROOT, SMALL

DEVICE = "cuda" if has_gpu() else "cpu"
RELEASE_TIMEOUT = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT"
WITH_TESTS = {
    "PYTHONPATH": os.pathsep.join([environment(DEVICE)["PYTHONPATH"], str(ROOT / "tests")])
}


class Cluster:
    def __init__(self, backend, folder):
        self.spec = PeerSpec(backend, DEVICE, SMALL, 160, free_port(), staging_mb=4)
        self.folder, self.peers = folder, []
        self.rooms, self.rng = itertools.count(1), random.Random(0)

    def prefill(self, **changes):
        return self.start("support.endpoints:EagerPrefill", **changes)

    def decode(self, **changes):
        return self.start("support.endpoints:ProbedDecode", **{"plugin": False} | changes)

    def request(self, num_pages=60, source_runs=25, target_runs=3, **more):
        source, target = (in_runs(num_pages, n, 159, self.rng) for n in (source_runs, target_runs))
        return Request(next(self.rooms), self.spec.port, source, target, **more)

    def stop(self):
        for peer in self.peers:
            peer.stop()
        self.peers = []

    def start(self, class_path, **changes):
        variables = WITH_TESTS | self.spec.variables | changes.get("variables", {})
        spec = replace(self.spec, **changes | {"variables": variables})
        self.peers.append(Peer(f"peer{next(self.rooms)}", class_path, spec, self.folder))
        return self.peers[-1]


def eventually(condition, within_s=10):
    deadline = time.monotonic() + within_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def hand_over(prefills, decodes, request):
    """Each decode's error, or whether it holds exactly the request's bytes."""
    on_all([*prefills, *decodes], "open", request)
    on_all(prefills, "send", request)
    errors = [error for _, error in on_all(decodes, "wait", request.room)]
    on_all(prefills, "wait", request.room)
    return [
        e or decode.call("verify", [request]) for e, decode in zip(errors, decodes, strict=True)
    ]


def stalled_mid_write(cluster, prefill, decode):
    on_all([prefill, decode], "open", request := cluster.request())
    prefill.call("stall_next_write")
    prefill.call("send", request)
    assert prefill.call("wait_until_stalled")
    return request
