"""Two sends that need not wait as long as SGLang has them wait."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.compat.server import EarlySendScheduler, Req
from sgl_dsv4_pools.pd.prefill.rank import prefill_rank
from sgl_dsv4_pools.protocol.canary import Canary

_HEAD_START_S = 0.005  # a last chunk takes about 3 ms


class EarlySend(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield from HostHitSend().hooks()
        yield from SendBeforeCaching().hooks()


class _Events(NamedTuple):
    events: tuple[Any, ...]

    def synchronize(self) -> None:
        for event in filter(None, self.events):
            event.synchronize()


class HostHitSend:
    """A prefix that is being loaded from the host tier goes beside the forward pass.

    SGLang sends a cached prefix early, except in a batch that loads: the pages may not have
    arrived. Here the transfer thread waits for them instead.
    """

    def __init__(self) -> None:
        self._loaded: Any = None

    def hooks(self) -> Iterator[Hook]:
        yield EarlySendScheduler.maybe_send_cached_prefix, "AROUND", self._send_prefix
        yield EarlySendScheduler.send_kv, "BEFORE", self._await_load

    def _send_prefix(
        self,
        stock: Callable[[EarlySendScheduler, Req, bool], None],
        scheduler: EarlySendScheduler,
        req: Req,
        allow_send: bool = True,
    ) -> None:
        controller = getattr(scheduler.tree_cache, "cache_controller", None)
        # The last chunks of a pass that is in flight would queue behind the whole prefix.
        if allow_send or controller is None or scheduler.inflight_steps:
            return stock(scheduler, req, allow_send)
        self._loaded = scheduler.device_module.Event()
        self._loaded.record(controller.l2_transfer_engine.host_to_device_stream)
        from_host, req.host_hit_length = req.host_hit_length, 0  # SGLang would leave those out
        try:
            return stock(scheduler, req, True)
        finally:
            req.host_hit_length, self._loaded = from_host, None

    def _await_load(self, _: EarlySendScheduler, req: Req, *__: object, **___: object) -> None:
        if self._loaded is not None:
            sender = req.disagg_kv_sender
            before = getattr(sender, "_next_send_wait_event", None)  # a fake sender has none
            sender._next_send_wait_event = _Events((before, self._loaded))


class SendBeforeCaching:
    """A prompt's last chunk goes before the prompt enters the radix tree, which takes longer."""

    def __init__(self) -> None:
        self._put_off: list[Req] | None = None

    def hooks(self) -> Iterator[Hook]:
        yield EarlySendScheduler.process_batch_result_disagg_prefill, "AROUND", self._process
        yield EarlySendScheduler.checkpoint_disagg_prefill, "AROUND", self._cache

    def _process(
        self, stock: Callable[..., None], scheduler: EarlySendScheduler, batch: Any, result: Any
    ) -> None:
        put_off = self._put_off = [] if _may_send_first(scheduler, batch) else None
        try:
            stock(scheduler, batch, result)
        finally:
            self._put_off = None
        req: Any
        for req in put_off or ():
            if not req.finished():
                _give_head_start(scheduler, req)
                scheduler.checkpoint_disagg_prefill(req)

    def _cache(self, stock: Callable[..., None], scheduler: EarlySendScheduler, req: Req) -> None:
        if self._put_off is None:
            return stock(scheduler, req)
        self._put_off.append(req)


def _give_head_start(scheduler: EarlySendScheduler, req: Req) -> None:
    """Caching keeps the GIL from the transfer thread. Only a rank with no other work waits."""
    if not (scheduler.waiting_queue or scheduler.inflight_steps or scheduler.chunked_req):
        sender = prefill_rank(scheduler.disagg_prefill_bootstrap_queue.kv_manager).sender
        sender.await_conclusion(req.bootstrap_room, _HEAD_START_S)


def _may_send_first(scheduler: EarlySendScheduler, batch: Any) -> bool:
    """Caching frees the pages of which the tree has a copy, so it must have none of the new ones.

    Two requests of a batch could be each other's copy. Every rank decides alike.
    """
    if len(batch.reqs) != 1:
        return False
    req, cache = batch.reqs[0], scheduler.tree_cache
    if req is batch.chunked_req or req.pending_bootstrap:
        return False
    if get_parallel().pp_size > 1 or cache.disable or not hasattr(cache, "tree_core"):
        return False
    if req.session is not None or Canary.of(req.origin_input_ids):  # its check uses spare pages
        return False
    tokens, tree = req.full_untruncated_fill_ids[: req.extend_end], cache.tree_core
    key = RadixKey.from_req(req, tokens, is_bigram=tree.is_eagle)
    return bool(tree.match_full_device_prefix(key)[0] <= req.kv.cache_protected_len)
