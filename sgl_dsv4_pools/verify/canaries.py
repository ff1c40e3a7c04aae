"""What each rank saw of the requests of `dsv4-pools verify`, kept for its `/server_info`."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.checksum import VerifyScheduler
from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.device.collectives import GlooGroup
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, pages_before_window
from sgl_dsv4_pools.hicache.radix_cache import HostCache
from sgl_dsv4_pools.pd.prefill.rank import prefill_rank
from sgl_dsv4_pools.protocol.canary import DELTA, DIRECT, HOST_PROOF, Canary, Record
from sgl_dsv4_pools.protocol.description import STATE_KEY
from sgl_dsv4_pools.verify.digests import Items, digests, include_draft, request_items
from sgl_dsv4_pools.verify.host_round_trip import prove_canary

_MOST_RECORDS, _KEEP_S = 32, 120.0


def items_of(scheduler: VerifyScheduler, req: Any, tokens: int, prefix_tokens: int) -> Items:
    pool, row = scheduler.token_to_kv_pool_allocator.get_kvcache(), req.kv.req_pool_idx
    slots = scheduler.req_to_token_pool.req_to_token[row, :tokens]
    return request_items(pool, slots, row, prefix_tokens // LOGICAL_PAGE_TOKENS)


class Canaries(Feature):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._records: OrderedDict[str, tuple[float, Record, object]] = OrderedDict()

    def hooks(self) -> Iterator[Hook]:
        yield VerifyScheduler._send_kv, "BEFORE", self._sending
        yield VerifyScheduler._verify_kv_checksums, "BEFORE", self._received
        yield VerifyScheduler.get_internal_state, "AFTER", self._report

    def start(self) -> None:
        include_draft(self.context.scheduler)
        if isinstance(cache := self.context.scheduler.tree_cache, HostCache):
            cache.on_prefilled = prove_canary

    def _sending(
        self,
        scheduler: VerifyScheduler,
        req: Any,
        end_idx: int,
        *_: object,
        **__: object,
    ) -> None:
        if end_idx != len(req.origin_input_ids) or not (canary := Canary.of(req.origin_input_ids)):
            return
        rank, paths = prefill_rank(scheduler.disagg_prefill_bootstrap_queue.kv_manager), [DIRECT]
        if rank.sends:
            wanted = DIRECT if canary.path == DELTA else canary.path
            paths = rank.sender.steer(req.bootstrap_room, wanted)
        self._note(canary, req, req.disagg_decode_prefix_len, paths)

    def _received(self, _: VerifyScheduler, batch: Any) -> None:
        for req in batch.reqs:
            if (canary := Canary.of(req.origin_input_ids)) and not req.retracted_stain:
                self._note(canary, req, req.kv.cache_protected_len, [])

    def _note(self, canary: Canary, req: Any, prefix: int, paths: list[str]) -> None:
        scheduler: VerifyScheduler = self.context.scheduler
        pool, tokens = scheduler.token_to_kv_pool_allocator.get_kvcache(), len(req.origin_input_ids)
        sent = digests(pool, items_of(scheduler, req, tokens, prefix))
        kept = {"kv": items_of(scheduler, req, tokens, 0)["kv"][: pages_before_window(tokens)]}
        record = Record(sent, digests(pool, kept), prefix // LOGICAL_PAGE_TOKENS, paths, None)
        self._records[canary.name] = (time.monotonic(), record, req)
        while len(self._records) > _MOST_RECORDS:
            self._records.popitem(last=False)

    def _report(self, reply: Any, *_: object, **__: object) -> None:
        """Every rank gets this request, and the first of each attention-TP group answers."""
        group, since = get_parallel().attn_tp_group, time.monotonic() - _KEEP_S
        mine = {
            # The host tier may see a request only after it has been sent.
            name: record._replace(host_changed=getattr(req, HOST_PROOF, None))._asdict()
            for name, (at, record, req) in self._records.items()
            if at > since
        }
        cpu_group = group.cpu_group if group.world_size > 1 else None
        reply.internal_state[STATE_KEY]["canaries"] = GlooGroup(cpu_group).all_gather_json(mine)
