"""The handoff over Mooncake."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager
from sglang.srt.disaggregation.transport.base import Copy, Status
from sglang.srt.environ import envs

from sgl_dsv4_pools.transfer.handoff import Handoff
from sgl_dsv4_pools.transfer.manager import HandoffManager
from sgl_dsv4_pools.transfer.plan import CostModel, Pages

logger = logging.getLogger(__name__)

_GPU_COST = CostModel(write_us=8.0, window_us=150.0, pack_us_per_mb=0.6)
_GPU_TCP_COST = CostModel(write_us=30.0, window_us=300.0, pack_us_per_mb=0.6)
_CPU_COST = CostModel(write_us=30.0, window_us=300.0, pack_us_per_mb=150.0)
# Writes that Mooncake's TCP transport queues for one peer. Past that it fails the batch.
_TCP_QUEUE_WRITES = 1024
_FAILED = -1


class MooncakeManager(HandoffManager, MooncakeKVManager):
    _max_batch_writes: int | None = None

    def send_kvcache(
        self,
        mooncake_session_id: str,
        prefill_kv_indices: Any,
        dst_kv_ptrs: list[int],
        dst_kv_indices: Any,
        executor: Any,
        **kwargs: Any,
    ) -> int:
        def stock_send(source: Any, target: Any) -> int:
            return super(MooncakeManager, self).send_kvcache(
                mooncake_session_id, source, dst_kv_ptrs, target, executor, **kwargs
            )

        hisparse = kwargs.get("dst_device_kv_indices") is not None
        link = None if hisparse else self._link(mooncake_session_id)
        if link is None:
            return stock_send(prefill_kv_indices, dst_kv_indices)
        try:
            pages = self._checked_pages(prefill_kv_indices, dst_kv_indices, None)
        except ValueError as error:  # raising would end this transfer thread for good
            logger.error("dsv4-pools: not sending to %s: %s", mooncake_session_id, error)
            return _FAILED
        plan = self.handoff.plan(link, pages)
        if self._posts_entry_by_entry and len(plan.direct.source):
            if stock_send(*plan.direct) != 0:
                return _FAILED
            self.handoff.count_direct(link, plan.direct)
            plan = plan._replace(direct=Pages(plan.direct.source[:0], plan.direct.target[:0]))
        return self._return_code(mooncake_session_id, self.handoff.send(link, plan, self._post))

    @property
    def _posts_entry_by_entry(self) -> bool:
        """Whether SGLang spreads zero-copy writes over threads here, which we leave to it."""
        return self.enable_custom_mem_pool and self.custom_mem_pool_type != "INTRA_NODE_NVLINK"

    def _transfer_copies(self, mooncake_session_id: str, copies: list[Copy]) -> int:
        for batch in bounded_batches(copies, self._max_batch_writes):
            if code := super()._transfer_copies(mooncake_session_id, batch):
                return code
        return 0

    def _post(self, remote: Any, copies: list[Copy]) -> list[Any]:
        handles = []
        for batch in bounded_batches(copies, self._max_batch_writes):
            handles += self.transport.write_all(remote, batch)  # blocks until the batch ends
            if self.transport.status(handles[-1]).status is not Status.DONE:
                break
        return handles

    def _return_code(self, peer: str, handles: list[Any]) -> int:
        result = self.transport.status_all(handles)
        if result.status is Status.DONE:
            return 0
        logger.error("dsv4-pools: a KV write to %s failed: %s", peer, result.reason)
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

    def _paired_entries(self, peer: str) -> list[int] | None:
        info, args = self.decode_kv_args_table[peer], self.kv_args
        pairs = self._generic_entry_pairs(
            num_src_entries=len(args.kv_data_ptrs),
            num_dst_entries=len(info.dst_kv_ptrs),
            item_lens=args.kv_item_lens,
            dst_item_lens=None,
            state_type=None,
            force_flat=False,
            src_layer_ids=args.kv_layer_ids,
            dst_layer_ids=info.dst_kv_layer_ids,
        )
        return [theirs for _, theirs, _ in pairs or ()]


def bounded_batches(copies: Sequence[Copy], max_writes: int | None) -> Iterator[list[Copy]]:
    """The same writes, at most `max_writes` to a batch."""
    if max_writes is None:
        yield list(copies)
        return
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
