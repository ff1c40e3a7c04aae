"""Runs in the connector processes."""

from prometheus_client import REGISTRY

from sgl_dsv4_pools.bench.endpoint import Prefill
from support.page_strategies import ALWAYS_GATHER


class EagerPrefill(Prefill):
    """Gathers wherever it can: on a CPU the real cost model seldom does."""

    def __init__(self, spec):
        super().__init__(spec)
        if spec.plugin:
            self.manager.handoff = self.manager.handoff._replace(cost=ALWAYS_GATHER)

    def gathered_bytes(self):
        labels = {"rank": "0", "path": "gathered"}
        return REGISTRY.get_sample_value("sglang:dsv4_pools_handoff_bytes_total", labels)

    def free_slots(self):
        return self.manager.handoff.staging.slots.num_free

    def send_all(self, requests):
        for request in requests:
            self.send(request)
