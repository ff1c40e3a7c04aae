"""SGLang's Mooncake manager, forwarding to a `PDRank`."""

import logging
import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from sglang.srt.disaggregation.transport.base import Status
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_mooncake_transfer_engine,
)
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import (
    KVArgsRegisterInfo,
    MooncakeTransferInfo,
    StateIds,
)
from sgl_dsv4_pools.pd.backends.mooncake_engine import engine_of, uses_tcp
from sgl_dsv4_pools.pd.backends.mooncake_writes import Transport
from sgl_dsv4_pools.pd.handoff import EntryMatch, checked_pages
from sgl_dsv4_pools.pd.mtp import widened_state
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.rank import PDRank
from sgl_dsv4_pools.pd.release import OpenWrites
from sgl_dsv4_pools.pd.send.costs import Choice
from sgl_dsv4_pools.pd.send.pipeline import Link, send_state
from sgl_dsv4_pools.pd.send.plan import NO_PAGES, CostModel, PagePairs

if TYPE_CHECKING:
    from sgl_dsv4_pools.compat.connectors import MooncakeKVManager
else:
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager

logger = logging.getLogger(__name__)

_GPU_COST = CostModel(write_us=11.0, gather_us=120.0, pack_us_per_mb=2.0)
_GPU_TCP_COST = CostModel(write_us=30.0, gather_us=300.0, pack_us_per_mb=2.0, wire_us_per_mb=500.0)
_CPU_COST = CostModel(write_us=30.0, gather_us=300.0, pack_us_per_mb=150.0, wire_us_per_mb=700.0)
# Writes that Mooncake's TCP transport queues for one peer. Past that it fails the batch.
_TCP_QUEUE_WRITES = 1024
_FAILED = -1
_Send = Callable[..., int]


class Manager(MooncakeKVManager):
    options: ClassVar[Options]  # SGLang calls the constructor

    transport: Transport

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        sees_ends = engine_of(get_mooncake_transfer_engine()) is not None
        self.dsv4_pools = rank = PDRank(self, self.options, sees_ends)
        super().__init__(*args, **kwargs)
        if rank.hands_off and rank.is_prefill and uses_tcp():
            self._keep_within_tcp_queue()
        on_gpu = _GPU_TCP_COST if uses_tcp() else _GPU_COST
        rank.start(on_gpu if get_device().device == "cuda" else _CPU_COST)

    def register_buffer_to_engine(self) -> None:
        """The first use of the transport that SGLang's constructor has made."""
        if self.dsv4_pools.is_prefill and not isinstance(self.transport, Transport):
            self.transport = Transport(engine=self.engine)
        super().register_buffer_to_engine()

    def _validate_peer_state_layout(self, info: KVArgsRegisterInfo) -> tuple[bool, str | None]:
        if self.dsv4_pools.decodes.has_wider_rings(info):
            return True, None
        return super()._validate_peer_state_layout(info)

    def add_transfer_request(self, *args: Any, **kwargs: Any) -> None:
        self.dsv4_pools.note_chunk(*args, **kwargs)
        super().add_transfer_request(*args, **kwargs)

    def transfer_worker(self, queue: object, executor: Any, *rest: object) -> None:  # type: ignore[override]
        OpenWrites.of_this_thread()  # so that the threads which write for this one share its list
        helpers = SimpleNamespace(submit=lambda *call: executor.submit(copy_context().run, *call))
        self.dsv4_pools.run_vital(partial(super().transfer_worker, queue, helpers, *rest))

    def _send_kvcache_generic(self, mooncake_session_id: str, **call: Any) -> int:  # type: ignore[override]
        """SGLang sends KV and each paged state component through here."""
        peer, is_kv = mooncake_session_id, call.get("state_type") is None
        stock_send = partial(super()._send_kvcache_generic, peer, **call)
        source, target = call["prefill_data_indices"], call["dst_data_indices"]
        is_ours = self.dsv4_pools.hands_off and call["src_keys"] and len(source)
        if not is_ours or call.get("dst_device_data_indices") is not None:  # HiSparse
            return stock_send()
        match = partial(self._match, peer, call)
        if not (link := self.dsv4_pools.handoff.link(peer, call["src_keys"], match)):
            return stock_send()
        send = self._send_kv if is_kv else self._send_state
        try:
            pages = checked_pages(link, source, target)
            limit = self.max_transfer_batch_indices  # SGLang's bound on the pages in one batch
            step = limit if limit > 0 else len(source)
            for first in range(0, len(source), step):
                send(link, PagePairs(*(ids[first : first + step] for ids in pages)), stock_send)
        except (ValueError, RuntimeError) as error:  # it would end this transfer thread for good
            logger.error("dsv4-pools: could not send to %s: %s", peer, error)
            return _FAILED
        return 0

    def _send_kv(self, link: Link, pages: PagePairs, stock_send: _Send) -> None:
        sender = self.dsv4_pools.handoff.sender_of(pages.source)
        if sender.copy(link, pages):
            return
        choice = sender.choose(link, pages)
        if self._posts_entry_by_entry and len((direct := choice.plan.direct).source):
            _through_sglang(direct, stock_send)
            sender.count_direct(link, direct)
            choice = Choice(choice.plan._replace(direct=NO_PAGES))
        self._require_done(sender.send(link, choice))

    def _send_state(self, link: Link, pages: PagePairs, stock_send: _Send) -> None:
        if not self._posts_entry_by_entry:
            self._require_done(send_state(link, pages))
        elif not link.copy(pages):
            _through_sglang(pages, stock_send)

    def _require_done(self, handles: Sequence[object]) -> None:
        if (result := self.transport.status_all(handles)).status is not Status.DONE:
            raise RuntimeError(result.reason)

    def maybe_send_extra(self, req: MooncakeTransferInfo, ours: StateIds, *rest: object) -> int:
        if not self.dsv4_pools.decodes.has_wider_rings(req):
            return super().maybe_send_extra(req, ours, *rest)
        peer = req.mooncake_session_id
        return self._transfer_copies(peer, widened_state(self, peer, ours, req.dst_state_indices))

    @property
    def _posts_entry_by_entry(self) -> bool:
        """Whether SGLang spreads zero-copy writes over threads here, which we leave to it."""
        return self.enable_custom_mem_pool and self.custom_mem_pool_type != "INTRA_NODE_NVLINK"

    def _keep_within_tcp_queue(self) -> None:
        # Each thread has one batch out at a time, and all may be writing to one peer.
        threads = len(self.transfer_queues)
        if self._posts_entry_by_entry:
            threads = sum(executor._max_workers for executor in self.executors)
        queue = os.environ.get("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "")
        capacity = int(queue) if queue.isdecimal() else _TCP_QUEUE_WRITES
        self.transport.max_writes = max(capacity // threads, 1)

    def _match(self, peer: str, call: dict[str, Any]) -> EntryMatch | None:
        sizes, state_type = call["item_lens"], call.get("state_type")
        their_sizes = call.get("dst_item_lens")
        if state_type is None:
            their_sizes = self.decode_kv_args_table[peer].dst_kv_item_lens
        pairs = self._generic_entry_pairs(
            num_src_entries=len(sizes),
            num_dst_entries=len(call["dst_keys"]),
            item_lens=sizes,
            dst_item_lens=None,
            state_type=state_type,
            force_flat=call.get("force_flat", False),
            src_layer_ids=call.get("src_layer_ids"),
            dst_layer_ids=call.get("dst_layer_ids"),
        )
        theirs = [at for _, at, _ in pairs or ()]
        if not their_sizes or [their_sizes[at] for at in theirs] != list(sizes):
            return None
        return EntryMatch([call["dst_keys"][at] for at in theirs], sizes)


def _through_sglang(pages: PagePairs, stock_send: _Send) -> None:
    if stock_send(prefill_data_indices=pages.source, dst_data_indices=pages.target):
        raise RuntimeError("a write failed")
