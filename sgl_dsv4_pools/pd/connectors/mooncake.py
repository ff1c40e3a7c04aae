"""SGLang's Mooncake manager, forwarding to the state of its role."""

import logging
import os
from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_mooncake_transfer_engine,
)
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import (
    ChunkQueue,
    KVArgsRegisterInfo,
    MooncakeTransferInfo,
    StateIds,
)
from sgl_dsv4_pools.pd.connectors.roles import make_rank
from sgl_dsv4_pools.pd.deferred_release import OpenWrites
from sgl_dsv4_pools.pd.mtp import widened_state
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.prefill.rank import PrefillRank, prefill_rank
from sgl_dsv4_pools.pd.prefill.sender import EntryMatch, checked_pages
from sgl_dsv4_pools.pd.transfer.mooncake import ObservedMooncakeTransport
from sgl_dsv4_pools.pd.transfer.mooncake_engine import engine_of, uses_tcp
from sgl_dsv4_pools.pd.transfer.pipeline import PageGroup
from sgl_dsv4_pools.pd.transfer.plan import CostModel, PagePairs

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


class Manager(MooncakeKVManager):
    options: ClassVar[Options]  # SGLang calls the constructor

    transport: ObservedMooncakeTransport

    def __init__(self, args: Any, disaggregation_mode: object, *rest: Any, **kwargs: Any) -> None:
        sees_ends = engine_of(get_mooncake_transfer_engine()) is not None
        # The synchronous write may report success while its first try still reads the staging.
        options = self.options if sees_ends else replace(self.options, staging_bytes=0)
        self.dsv4_pools = rank = make_rank(self, options, disaggregation_mode, sees_ends)
        super().__init__(args, disaggregation_mode, *rest, **kwargs)
        if isinstance(rank, PrefillRank):
            if rank.sends and uses_tcp():
                self._keep_within_tcp_queue()
            on_gpu = _GPU_TCP_COST if uses_tcp() else _GPU_COST
            rank.first_costs = on_gpu if get_device().device == "cuda" else _CPU_COST
        rank.start()

    def register_buffer_to_engine(self) -> None:
        """The first use of the transport that SGLang's constructor has made."""
        if isinstance(self.dsv4_pools, PrefillRank) and not isinstance(
            self.transport, ObservedMooncakeTransport
        ):
            self.transport = ObservedMooncakeTransport(engine=self.engine)
        super().register_buffer_to_engine()

    def _validate_peer_state_layout(self, info: KVArgsRegisterInfo) -> tuple[bool, str | None]:
        if prefill_rank(self).decodes.has_wider_rings(info):
            return True, None
        return super()._validate_peer_state_layout(info)

    def add_transfer_request(self, *args: Any, **kwargs: Any) -> None:
        prefill_rank(self).note_chunk(*args, **kwargs)
        super().add_transfer_request(*args, **kwargs)

    def transfer_worker(self, queue: ChunkQueue, executor: Any, *rest: object) -> None:  # type: ignore[override]
        OpenWrites.of_this_thread()  # so that the threads which write for this one share its list
        helpers = SimpleNamespace(submit=lambda *call: executor.submit(copy_context().run, *call))
        queue = prefill_rank(self).sender.watched(queue)
        self.dsv4_pools.run_vital(partial(super().transfer_worker, queue, helpers, *rest))

    def _send_kvcache_generic(self, mooncake_session_id: str, **call: Any) -> int:  # type: ignore[override]
        """SGLang sends KV and each paged state component through here."""
        peer, is_kv = mooncake_session_id, call.get("state_type") is None
        stock_send = partial(super()._send_kvcache_generic, peer, **call)
        source, target = call["prefill_data_indices"], call["dst_data_indices"]
        is_ours = prefill_rank(self).sends and call["src_keys"] and len(source)
        if not is_ours or call.get("dst_device_data_indices") is not None:  # HiSparse
            return stock_send()
        sender, match = prefill_rank(self).sender, partial(self._match, peer, call)
        if self._posts_entry_by_entry and not (is_kv and sender.is_split(peer)):
            return stock_send()
        try:
            if is_kv:
                parts = sender.kv_parts(peer, match, source, target)
            else:
                link = sender.link(peer, call["src_keys"], match)
                parts = link and [PageGroup(link, checked_pages(link, source, target))]
        except ValueError as error:
            return _failed(peer, error)
        if parts is None:
            return stock_send()
        limit = self.max_transfer_batch_indices  # SGLang's bound on the pages in one batch
        waits, step = (limit <= 0 and self._ends_with_metadata(peer)), max(limit, 0) or len(source)
        for first in range(0, len(source), step):
            for part in parts:
                some = PagePairs(*(ids[first : first + step] for ids in part.pages))
                batch = sender.batch_for(peer, part.link)
                batch.parts.append(part._replace(pages=some))
            if not waits and self._send_batch(peer):
                return _FAILED
        return 0

    def _transfer_copies(self, mooncake_session_id: str, copies: Sequence[Any]) -> int:
        batch = prefill_rank(self).sender.current.batches.get(mooncake_session_id)
        if not batch:
            return super()._transfer_copies(mooncake_session_id, copies)
        batch.copies += copies
        return 0

    def send_aux(self, req: MooncakeTransferInfo, *rest: object) -> int:
        return super().send_aux(req, *rest) or self._send_batch(req.mooncake_session_id)

    def _ends_with_metadata(self, peer: str) -> bool:
        """Whether SGLang will call `send_aux` for this chunk, so that all can go in one job."""
        chunk, info = prefill_rank(self).sender.current.chunk, self.decode_kv_args_table[peer]
        return (
            chunk.is_last_chunk
            and chunk.prefill_aux_index is not None
            and not self._posts_entry_by_entry
            and self._is_aux_writer(
                dst_tp_rank=info.dst_tp_rank, dst_attn_tp_size=info.dst_attn_tp_size
            )
        )

    def _send_batch(self, peer: str) -> int:
        try:
            unfinished = prefill_rank(self).sender.send_batch(peer)
        except (ValueError, RuntimeError) as error:
            return _failed(peer, error)
        return _failed(peer, self.transport.status_all(unfinished).reason) if unfinished else 0

    def maybe_send_extra(self, req: MooncakeTransferInfo, ours: StateIds, *rest: object) -> int:
        if not prefill_rank(self).decodes.has_wider_rings(req):
            return super().maybe_send_extra(req, ours, *rest)
        peer = req.mooncake_session_id
        return self._transfer_copies(peer, widened_state(self, peer, ours, req.dst_state_indices))

    @property
    def _posts_entry_by_entry(self) -> bool:
        """Whether we leave the writes to SGLang, which spreads a custom pool's over threads.

        The tested releases of Mooncake queue a batch's NVLink copies, and so need no threads.
        """
        has_pool = self.enable_custom_mem_pool and self.custom_mem_pool_type != "INTRA_NODE_NVLINK"
        return has_pool and not self.transport.seen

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


def _failed(peer: str, why: object) -> int:
    """An exception would end the transfer thread for good."""
    logger.error("dsv4-pools: could not send to %s: %s", peer, why)
    return _FAILED
