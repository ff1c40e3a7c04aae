"""Refusing a mismatched prefill on the releases whose connectors lack the seams of pairing.

Prefill publishes its description, and decode judges it. No message passes between their ranks.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from sgl_dsv4_pools.compat.connectors import OlderManager, OlderReceiver
from sgl_dsv4_pools.compat.seams import Hook
from sgl_dsv4_pools.pd import bootstrap
from sgl_dsv4_pools.pd.admit_on_decode import PrefillPeers
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.watch import watch

Stock = Callable[..., Any]


class LayoutCheck:
    def __init__(self, options: Callable[[], Options]) -> None:
        self._make_options = options
        self._prefills: PrefillPeers | None = None

    def hooks(self) -> Iterator[Hook]:
        yield OlderManager._register_topology_row, "AROUND", self._publish
        yield OlderManager.try_ensure_parallel_info, "AROUND", self._meet
        yield OlderReceiver.init, "AROUND", self._open_room

    @cached_property
    def _options(self) -> Options:
        return self._make_options()

    def _publish(self, stock: Stock, prefill: object, url: str, payload: object) -> None:
        bootstrap.publish(lambda *put: stock(prefill, *put), url, self._options.description)
        stock(prefill, url, payload)

    def _meet(self, stock: Stock, decode: Any, bootstrap_addr: str) -> bool:
        if self._prefills is None:
            self._prefills = prefills = PrefillPeers(decode, self._options, greets=False)
            watch(lambda: [prefills.check], lambda: False)
        return self._prefills.meet(bootstrap_addr, lambda address: stock(decode, address))

    def _open_room(self, stock: Stock, receiver: Any, prefill_dp_rank: int) -> None:
        if self._prefills is None or self._prefills.admit(receiver, prefill_dp_rank):
            stock(receiver, prefill_dp_rank)
