"""Sending a prefix that is being loaded from the host tier, beside the forward pass.

SGLang sends a cached prefix early, except in a batch that loads: the pages may not have arrived.
Here the transfer thread waits for them instead.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sgl_dsv4_pools.compat.seams import Hook
from sgl_dsv4_pools.compat.server import Req, SendingScheduler


class _Events(NamedTuple):
    events: tuple[Any, ...]

    def synchronize(self) -> None:
        for event in filter(None, self.events):
            event.synchronize()


class EarlySend:
    def __init__(self) -> None:
        self._loaded: Any = None

    def hooks(self) -> Iterator[Hook]:
        yield SendingScheduler.maybe_send_cached_prefix, "AROUND", self._send_prefix
        yield SendingScheduler.send_kv, "BEFORE", self._await_load

    def _send_prefix(
        self,
        stock: Callable[[SendingScheduler, Req, bool], None],
        scheduler: SendingScheduler,
        req: Req,
        allow_send: bool = True,
    ) -> None:
        controller = getattr(scheduler.tree_cache, "cache_controller", None)
        if allow_send or controller is None:
            return stock(scheduler, req, allow_send)
        self._loaded = scheduler.device_module.Event()
        self._loaded.record(controller.l2_transfer_engine.host_to_device_stream)
        from_host, req.host_hit_length = req.host_hit_length, 0  # SGLang would leave those out
        try:
            return stock(scheduler, req, True)
        finally:
            req.host_hit_length, self._loaded = from_host, None

    def _await_load(self, _: SendingScheduler, req: Req, *__: object, **___: object) -> None:
        if self._loaded is not None:
            sender = req.disagg_kv_sender
            sender._next_send_wait_event = _Events((sender._next_send_wait_event, self._loaded))
