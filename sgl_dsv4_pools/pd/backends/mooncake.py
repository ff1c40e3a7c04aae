"""SGLang's Mooncake manager, forwarding to a `PDRank`."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sglang.srt.disaggregation.transport.base import Copy, Status
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import (
    Handle,
    KVArgsRegisterInfo,
    MooncakeTransferInfo,
    StateIds,
)
from sgl_dsv4_pools.pd.handoff import EntryMatch
from sgl_dsv4_pools.pd.mtp import widened_state
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.rank import PDRank
from sgl_dsv4_pools.pd.send.plan import NO_PAGES, CostModel, PagePairs, direct_writes

if TYPE_CHECKING:
    from sgl_dsv4_pools.compat.connectors import MooncakeKVManager
else:
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager

logger = logging.getLogger(__name__)

_GPU_COST = CostModel(write_us=11.0, batch_us=120.0, pack_us_per_mb=0.6)
_GPU_TCP_COST = CostModel(write_us=30.0, batch_us=300.0, pack_us_per_mb=0.6)
_CPU_COST = CostModel(write_us=30.0, batch_us=300.0, pack_us_per_mb=150.0)
# Writes that Mooncake's TCP transport queues for one peer. Past that it fails the batch.
_TCP_QUEUE_WRITES = 1024
_FAILED = -1


class Manager(MooncakeKVManager):
    options: ClassVar[Options]  # SGLang calls the constructor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.dsv4_pools = rank = PDRank(self, self.options)
        super().__init__(*args, **kwargs)
        if rank.hands_off and rank.is_prefill and _uses_tcp():
            self._keep_within_tcp_queue()
        on_gpu = _GPU_TCP_COST if _uses_tcp() else _GPU_COST
        rank.start(on_gpu if get_device().device == "cuda" else _CPU_COST)

    def _validate_peer_state_layout(self, info: KVArgsRegisterInfo) -> tuple[bool, str | None]:
        if self.dsv4_pools.decodes.has_wider_rings(info):
            return True, None
        return super()._validate_peer_state_layout(info)

    def add_transfer_request(self, *args: Any, **kwargs: Any) -> None:
        self.dsv4_pools.note_chunk(*args, **kwargs)
        super().add_transfer_request(*args, **kwargs)

    def transfer_worker(self, queue: object, *rest: object) -> None:
        self.dsv4_pools.run_vital(partial(super().transfer_worker, queue, *rest))

    def _send_kvcache_generic(self, mooncake_session_id: str, **call: Any) -> int:  # type: ignore[override]
        """SGLang sends KV and each paged state component through here."""
        peer, is_kv = mooncake_session_id, call.get("state_type") is None
        stock_send = partial(super()._send_kvcache_generic, peer, **call)
        source, target = call["prefill_data_indices"], call["dst_data_indices"]
        if (
            not (self.dsv4_pools.hands_off and call["src_keys"] and len(source))
            or call.get("dst_device_data_indices") is not None  # HiSparse
            or (self._posts_entry_by_entry and not is_kv)
        ):
            return stock_send()
        handoff = self.dsv4_pools.handoff
        link = handoff.link(peer, call["src_keys"], partial(self._match, peer, call))
        if link is None:
            return stock_send()
        if not is_kv:
            pages = PagePairs(np.asarray(source, np.int64), np.asarray(target, np.int64))
            copy = link.copy(direct_writes(pages, link.entries))
            return self._transfer_copies(peer, [copy]) if pages.target.min() >= 0 else _FAILED
        try:
            plan = handoff.sender.plan(link, handoff.checked_pages(source, target, None))
        except ValueError as error:  # raising would end this transfer thread for good
            logger.error("dsv4-pools: not sending to %s: %s", peer, error)
            return _FAILED
        if self._posts_entry_by_entry and len(plan.direct.source):
            if stock_send(prefill_data_indices=plan.direct[0], dst_data_indices=plan.direct[1]):
                return _FAILED
            handoff.sender.count_direct(link, plan.direct)
            plan = plan._replace(direct=NO_PAGES)
        result = self.transport.status_all(handoff.sender.send(link, plan))
        if result.status is Status.DONE:
            return 0
        logger.error("dsv4-pools: a write to %s failed: %s", peer, result.reason)
        return _FAILED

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
        max_writes = max((int(queue) if queue.isdecimal() else _TCP_QUEUE_WRITES) // threads, 1)
        transport, write_all = self.transport, self.transport.write_all

        def write_in_turn(remote: object, copies: Sequence[Copy]) -> list[Handle]:
            handles = []
            for batch in bounded_batches(copies, max_writes):
                handles += write_all(remote, batch)
                if transport.status(handles[-1]).status is not Status.DONE:
                    break
            return handles

        transport.write_all = write_in_turn  # type: ignore[method-assign]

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
