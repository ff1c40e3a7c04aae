"""The handoff over Mooncake."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager
from sglang.srt.disaggregation.transport.base import Copy, Status
from sglang.srt.environ import envs

from sgl_dsv4_pools.transfer.handoff import Handoff
from sgl_dsv4_pools.transfer.manager import HandoffManager, Pairing
from sgl_dsv4_pools.transfer.plan import NO_PAGES, CostModel, Pages, direct_writes

logger = logging.getLogger(__name__)

_GPU_COST = CostModel(write_us=11.0, window_us=120.0, pack_us_per_mb=0.6)
_GPU_TCP_COST = CostModel(write_us=30.0, window_us=300.0, pack_us_per_mb=0.6)
_CPU_COST = CostModel(write_us=30.0, window_us=300.0, pack_us_per_mb=150.0)
# Writes that Mooncake's TCP transport queues for one peer. Past that it fails the batch.
_TCP_QUEUE_WRITES = 1024
_FAILED = -1


class MooncakeManager(HandoffManager, MooncakeKVManager):
    _max_batch_writes: int | None = None

    def _send_kvcache_generic(self, mooncake_session_id: str, **call: Any) -> int:
        """SGLang sends KV and each paged state component through here."""
        peer, is_kv = mooncake_session_id, call.get("state_type") is None

        def stock_send(**changes: Any) -> int:
            return super(MooncakeManager, self)._send_kvcache_generic(peer, **call | changes)

        is_hisparse = call.get("dst_device_data_indices") is not None
        if is_hisparse or not call["src_keys"] or (self._posts_entry_by_entry and not is_kv):
            return stock_send()
        link = self._link(peer, call["src_keys"], lambda: self._pair(peer, call))
        source, target = call["prefill_data_indices"], call["dst_data_indices"]
        if link is None or not len(source):
            return stock_send()
        if not is_kv:
            pages = Pages(np.asarray(source, np.int64), np.asarray(target, np.int64))
            copy = link.copy(direct_writes(pages, link.entries))
            return self._transfer_copies(peer, [copy]) if pages.target.min() >= 0 else _FAILED
        try:
            plan = self.handoff.plan(link, self._checked_pages(source, target, None))
        except ValueError as error:  # raising would end this transfer thread for good
            logger.error("dsv4-pools: not sending to %s: %s", peer, error)
            return _FAILED
        if self._posts_entry_by_entry and len(plan.direct.source):
            if stock_send(prefill_data_indices=plan.direct[0], dst_data_indices=plan.direct[1]):
                return _FAILED
            self.handoff.count_direct(link, plan.direct)
            plan = plan._replace(direct=NO_PAGES)
        return self._return_code(peer, self.handoff.send(link, plan, self._post))

    @property
    def _posts_entry_by_entry(self) -> bool:
        """Whether SGLang spreads zero-copy writes over threads here, which we leave to it."""
        return self.enable_custom_mem_pool and self.custom_mem_pool_type != "INTRA_NODE_NVLINK"

    def _transfer_copies(self, mooncake_session_id: str, copies: list[Copy]) -> int:
        handles = self._post(self._peers[mooncake_session_id].remote, copies)
        return self._return_code(mooncake_session_id, handles)

    def _post(self, remote: Any, copies: list[Copy]) -> list[Any]:
        """Write `copies` batch by batch, each to its end, and stop at a failure."""
        count = sum(len(copy.ranges) for copy in copies)
        handles = []
        for batch in bounded_batches(copies, self._max_batch_writes or count):
            handles += self.transport.write_all(remote, batch)
            if self.transport.status(handles[-1]).status is not Status.DONE:
                break
        return handles

    def _return_code(self, peer: str, handles: list[Any]) -> int:
        result = self.transport.status_all(handles)
        if result.status is Status.DONE:
            return 0
        logger.error("dsv4-pools: a write to %s failed: %s", peer, result.reason)
        return _FAILED

    def _build_handoff(self) -> Handoff:
        if _uses_tcp():
            # Each thread has one batch out at a time, and all may be writing to one peer.
            threads = len(self.transfer_queues)
            if self._posts_entry_by_entry:
                threads = sum(executor._max_workers for executor in self.executors)
            queue = os.environ.get("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "")
            capacity = int(queue) if queue.isdecimal() else _TCP_QUEUE_WRITES
            self._max_batch_writes = max(capacity // threads, 1)
        return super()._build_handoff()

    def _cost_model(self, on_gpu: bool) -> CostModel:
        if not on_gpu:
            return _CPU_COST
        return _GPU_TCP_COST if _uses_tcp() else _GPU_COST

    def _pair(self, peer: str, call: dict[str, Any]) -> Pairing | None:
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
        return Pairing([call["dst_keys"][at] for at in theirs], sizes)


def bounded_batches(copies: Sequence[Copy], max_writes: int) -> Iterator[list[Copy]]:
    """The same writes, at most `max_writes` to a batch."""
    batch: list[Copy] = []
    room = max_writes
    for copy in copies:
        ranges = copy.ranges
        while len(ranges):
            taken, ranges = ranges[:room], ranges[room:]
            batch.append(Copy(src=copy.src, dst=copy.dst, ranges=taken))
            room -= len(taken)
            if not room:
                yield batch
                batch, room = [], max_writes
    if batch:
        yield batch


def _uses_tcp() -> bool:
    """Mooncake does not say which transport it chose, so follow its rules for choosing."""
    if "MC_FORCE_TCP" in os.environ or envs.MOONCAKE_PROTOCOL.get().lower() == "tcp":
        return True
    nvlink = "MC_INTRANODE_NVLINK" in os.environ or "MC_FORCE_MNNVL" in os.environ
    return not nvlink and not glob.glob("/dev/infiniband/uverbs*")
