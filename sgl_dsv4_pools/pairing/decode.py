"""Decode's side: check each prefill, learn its transfer ranks, and notice one that has died."""

import dataclasses
import logging
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import requests
import torch
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.disaggregation.common.conn import PrefillServerInfo
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.kernels.memory import page_rows
from sgl_dsv4_pools.pairing.base import WATCH_INTERVAL_S, PairedManager
from sgl_dsv4_pools.pairing.bootstrap import fetch_description
from sgl_dsv4_pools.pairing.liveness import known_dead
from sgl_dsv4_pools.protocol.description import (
    Description,
    HandshakeError,
    mismatch,
    speculates_on_decode_only,
)
from sgl_dsv4_pools.protocol.messages import Address
from sgl_dsv4_pools.protocol.ranks import Topology

logger = logging.getLogger(__name__)

_WHOLE_SERVER = dict.fromkeys(
    ("prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank"), -1
)
# A stock prefill ignores an abort for a request that has not reached it yet.
_ABORT_REPEATS = 5


class PrefillPeer(NamedTuple):
    description: Description | None = None  # None for a stock server
    refusal: str | None = None
    has_plugin: bool = False
    draftless: bool = False  # we speculate and it does not

    def topology(self, info: Any) -> Topology:
        shards = bool(self.description and self.description.fields.get("cp_shards"))
        return Topology(info.attn_cp_size, info.pp_size, shards)


class _Watched(NamedTuple):
    since: float
    bootstrap_address: str
    ranks: dict[Address, int]  # each prefill rank's control port, with its transfer rank
    has_plugin: bool


class DecodeSide(PairedManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._meeting = PrefillPeer()
        self._watched: dict[int, _Watched] = {}
        self._held_since: dict[int, float] = {}
        self._aborts_to_repeat: dict[Any, int] = {}
        self._draft_windows: dict[int, list[torch.Tensor]] | None = None
        super().__init__(*args, **kwargs)

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        """True also for a prefill that is refused: its receivers then fail with the reason."""
        if bootstrap_addr in self.prefill_info_table:
            return True
        try:
            route = requests.get(f"http://{bootstrap_addr}/route", _WHOLE_SERVER, timeout=5)
            route.raise_for_status()
            known = {field.name for field in dataclasses.fields(PrefillServerInfo)}
            info = PrefillServerInfo(**{k: v for k, v in route.json().items() if k in known})
            peer = self._meeting = self._judge_prefill(bootstrap_addr, info)
        except (requests.RequestException, AttributeError, TypeError, ValueError) as error:
            logger.error(
                "dsv4-pools: cannot ask prefill %s for its layout: %s", bootstrap_addr, error
            )
            return False
        if peer.refusal is None:
            try:
                if not super().try_ensure_parallel_info(bootstrap_addr):
                    return False
                info = self.prefill_info_table.get(bootstrap_addr, info)
            except (RuntimeError, AssertionError) as error:  # it would end the scheduler
                peer = peer._replace(refusal=str(error))
        if peer.refusal:
            logger.error("dsv4-pools: refusing prefill %s: %s", bootstrap_addr, peer.refusal)
        info.dsv4_pools_peer = peer
        self.prefill_info_table[bootstrap_addr] = info
        return True

    def _judge_prefill(self, bootstrap_addr: str, info: Any) -> PrefillPeer:
        try:
            theirs = fetch_description(bootstrap_addr)
        except HandshakeError as error:
            return PrefillPeer(None, f"decode cannot pair with this prefill: {error}.", True)
        ours = self.pairing.description
        if theirs is not None:
            return PrefillPeer(
                theirs, mismatch(theirs, ours), True, speculates_on_decode_only(theirs, ours)
            )
        self.say_once(
            logging.WARNING,
            "a prefill peer has no plugin, and publishes little. Its page size, KV layout and "
            "state components are checked, but not its model, indexer format, state dtype, "
            "online c128 or CP sharding",
        )
        if info.transfer_backend in (None, self.transfer_backend):
            return PrefillPeer()
        stated = Description({**ours.fields, "backend": info.transfer_backend})
        return PrefillPeer(refusal=mismatch(stated, ours))

    def _check_prefill_state_entries(self, info: Any) -> None:
        if not self._meeting.draftless:  # else our draft's component rightly has no partner
            super()._check_prefill_state_entries(info)

    def _resolve_rank_mapping(self, info: Any) -> None:
        super()._resolve_rank_mapping(info)
        if self._meeting.description is not None:  # SGLang would go by our own environment
            topology = self._meeting.topology(info)
            senders = topology.senders(info.target_tp_rank, info.target_pp_ranks)
            info.target_cp_ranks = list(topology.sending_cp_ranks)
            info.required_prefill_response_num = len(senders)

    def watch_room(
        self, room: int, bootstrap_address: str, ranks: dict[Address, int], has_plugin: bool
    ) -> None:
        self._watched[room] = _Watched(time.monotonic(), bootstrap_address, ranks, has_plugin)

    def repeat_abort(self, receiver: Any) -> None:
        self._aborts_to_repeat[receiver] = _ABORT_REPEATS

    def clear_draft_window(self, state_indices: Any) -> None:
        """Nothing is sent for these pages, and they hold an earlier request's records."""
        if self._draft_windows is None:
            args, device = self.kv_args, torch.device(get_device().device)
            windows = [at for at, kind in enumerate(args.state_types) if kind == StateType.SWA]
            infos = (args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
            self._draft_windows = {
                at: [page_rows(region, device) for region in map(Region, *(i[at] for i in infos))]
                for at in windows[1:]
            }
        for at, buffers in self._draft_windows.items():
            for buffer in buffers:
                for page in state_indices[at]:
                    buffer[int(page)].zero_()

    def _check_peers(self) -> None:
        super()._check_peers()
        if self.is_prefill:
            return
        for receiver, left in list(self._aborts_to_repeat.items()):
            receiver._send_abort_notification()
            self._aborts_to_repeat[receiver] = left - 1
            if left == 1:
                del self._aborts_to_repeat[receiver]
        waiting = {}
        for room, watched in list(self._watched.items()):
            if room not in self.request_status and room not in self._deferred_abort_ack_tracker:
                del self._watched[room]
            elif time.monotonic() > watched.since + WATCH_INTERVAL_S:
                waiting[room] = watched
        dead = known_dead(address for watched in waiting.values() for address in watched.ranks)
        for room, watched in waiting.items():
            for address in dead.intersection(watched.ranks):
                self._on_dead_rank(room, watched, address)
        self._give_up_on_stock_prefills(waiting)

    def _give_up_on_stock_prefills(self, waiting: dict[int, _Watched]) -> None:
        """One may never acknowledge, so its rooms are held for SGLang's short time only."""
        now, limit_s = (
            time.monotonic(),
            envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.get(),
        )
        self._held_since = {
            room: self._held_since.get(room, now)
            for room, watched in waiting.items()
            if not watched.has_plugin and room in self._deferred_abort_ack_tracker
        }
        for room, since in self._held_since.items():
            if now >= since + limit_s:
                self._count_as_acknowledged(room, waiting[room].ranks.values())

    def _count_as_acknowledged(self, room: int, ranks: Iterable[int]) -> None:
        if held := self._deferred_abort_ack_tracker.get(room):
            for rank in ranks:
                self.note_abort_ack(room, rank, held.generation)

    def _on_dead_rank(self, room: int, watched: _Watched, address: Address) -> None:
        rank = watched.ranks[address]
        # A rank that has gone writes no more, which is all that its acknowledgement would say.
        self._count_as_acknowledged(room, [rank])
        reported = self.prefill_response_tracker.get(room, ())
        if rank not in reported and self._is_open(room):
            reason = "prefill rank {}:{} of {} has exited".format(
                *address, watched.bootstrap_address
            )
            self.apply_prefill_status(
                bootstrap_room=room, status=KVPoll.Failed, prefill_rank=rank, failure_reason=reason
            )
            self.addr_to_rooms_tracker[watched.bootstrap_address].discard(room)  # keep that reason
        self._forget_prefill(watched.bootstrap_address, address)

    def _forget_prefill(self, bootstrap_address: str, address: Address) -> None:
        """A server cannot go on without a rank. Drop it, unless it has been met anew since."""
        with self.connection_lock:
            keys = [key for key in self.connection_pool if key.startswith(f"{bootstrap_address}_")]
            ranks = [rank for key in keys for rank in self.connection_pool[key]]
        if any((rank["rank_ip"], rank["rank_port"]) == address for rank in ranks):
            self._handle_node_failure(bootstrap_address)
