"""Refusing a mismatched prefill on the releases whose connectors lack what pairing hooks.

Prefill publishes its description, and decode checks it. No message passes between their ranks.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.connectors import LayoutCheckManager, LayoutCheckReceiver
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.compat.server import SchedulerState
from sgl_dsv4_pools.pd import bootstrap
from sgl_dsv4_pools.pd.decode.handshake import PrefillPeers
from sgl_dsv4_pools.pd.failure_detector import watch
from sgl_dsv4_pools.pd.options import Options, add_description, options_of

Stock = Callable[..., Any]


class LayoutCheck(Feature):
    _prefills: PrefillPeers | None = None

    def hooks(self) -> Iterator[Hook]:
        yield LayoutCheckManager._register_topology_row, "AROUND", self._publish
        yield LayoutCheckManager.try_ensure_parallel_info, "AROUND", self._meet
        yield LayoutCheckReceiver.init, "AROUND", self._open_room
        yield SchedulerState.get_internal_state, "AFTER", partial(add_description, self.context)

    @cached_property
    def _options(self) -> Options:
        return options_of(self.context)

    def _publish(self, stock: Stock, prefill: object, url: str, payload: object) -> None:
        bootstrap.publish(lambda *put: stock(prefill, *put), url, self._options.description)
        stock(prefill, url, payload)

    def _meet(self, stock: Stock, decode: Any, bootstrap_addr: str) -> bool:
        if self._prefills is None:
            self._prefills = prefills = PrefillPeers(decode, self._options, sends_hello=False)
            health = self._options.health
            health.follow(prefills.peers, self._options.description, self._options.weights)
            watch([prefills.check, health.check], has_stopped=lambda: False, on_stop=lambda: None)
        return self._prefills.meet(bootstrap_addr, lambda address: stock(decode, address))

    def _open_room(self, stock: Stock, receiver: Any, prefill_dp_rank: int) -> None:
        if self._prefills is None or self._prefills.admit(receiver, prefill_dp_rank):
            stock(receiver, prefill_dp_rank)
