"""Decode judges each prefill, and tells it who we are."""

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import requests
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common import conn

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager, PrefillServerInfo
from sgl_dsv4_pools.pd.bootstrap import fetch_description
from sgl_dsv4_pools.pd.options import Options, bounds_of
from sgl_dsv4_pools.protocol.description import (
    Description,
    HandshakeError,
    mismatch,
    speculates_on_decode_only,
)
from sgl_dsv4_pools.protocol.messages import Address, Hello, Refusal, encode_hello, encode_refusal
from sgl_dsv4_pools.protocol.ranks import Topology

logger = logging.getLogger(__name__)

_WHOLE_SERVER = dict.fromkeys(
    ("prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank"), -1
)
_PEER = "dsv4_pools_peer"  # on SGLang's record of a prefill
# A stock prefill ignores an abort for a request that has not reached it yet.
_ABORT_REPEATS = 5


class PrefillPeer(NamedTuple):
    description: Description | None = None  # None for a stock server
    refusal: str | None = None
    has_plugin: bool = False
    draftless: bool = False  # we speculate and it does not

    def topology(self, info: PrefillServerInfo) -> Topology:
        shards = bool(self.description and self.description.fields.get("cp_shards"))
        return Topology(info.attn_cp_size, info.pp_size, shards)

    def choose_senders(self, info: PrefillServerInfo) -> None:
        if self.description is not None:  # SGLang would go by our own environment
            topology = self.topology(info)
            senders = topology.senders(info.target_tp_rank, info.target_pp_ranks)
            info.target_cp_ranks = list(topology.sending_cp_ranks)
            info.required_prefill_response_num = len(senders)


def peer_of(receiver: CommonKVReceiver) -> PrefillPeer:
    return getattr(getattr(receiver, "prefill_info", None), _PEER, PrefillPeer())


class PrefillPeers:
    def __init__(self, manager: KVManager, options: Options) -> None:
        self._manager, self._options = manager, options
        self.meeting = PrefillPeer()  # the one that SGLang is checking
        self._has_warned = False
        self._aborts_to_repeat: dict[CommonKVReceiver, int] = {}

    def meet(self, address: str, stock_checks: Callable[[str], bool]) -> bool:
        """True also for a prefill that is refused: its requests then fail with the reason."""
        table = self._manager.prefill_info_table
        if address in table:
            return True
        try:
            info = _fetch_info(address)
            peer = self.meeting = self._judge(address, info)
        except (requests.RequestException, AttributeError, TypeError, ValueError) as error:
            logger.error("dsv4-pools: cannot ask prefill %s for its layout: %s", address, error)
            return False
        if peer.refusal is None:
            try:
                if not stock_checks(address):
                    return False
                info = table.get(address, info)
            except (RuntimeError, AssertionError) as error:  # it would end the scheduler
                peer = peer._replace(refusal=str(error))
        if peer.refusal:
            logger.error("dsv4-pools: refusing prefill %s: %s", address, peer.refusal)
        setattr(info, _PEER, peer)
        table[address] = info
        return True

    def admit(self, receiver: CommonKVReceiver, prefill_dp_rank: int) -> bool:
        """Otherwise the request has been failed."""
        # Also the requests queued behind a refusal: each one asks again.
        self._manager.try_ensure_parallel_info(receiver.bootstrap_addr)
        if info := self._manager.prefill_info_table.get(receiver.bootstrap_addr):
            receiver.prefill_info = info
        if reason := peer_of(receiver).refusal:
            self._refuse(receiver, reason, prefill_dp_rank)
        return not reason

    def greet(self, receiver: CommonKVReceiver) -> bool:
        if not peer_of(receiver).has_plugin:
            return True
        hello = Hello(self._address, self._options.description, bounds_of(self._manager.kv_args))
        return tell_prefill(receiver, encode_hello(hello))

    def check(self) -> None:
        for receiver, left in list(self._aborts_to_repeat.items()):
            receiver._send_abort_notification()
            self._aborts_to_repeat[receiver] = left - 1
            if left == 1:
                del self._aborts_to_repeat[receiver]

    @property
    def _address(self) -> Address:
        return self._manager.local_ip, self._manager.rank_port

    def _judge(self, address: str, info: PrefillServerInfo) -> PrefillPeer:
        try:
            theirs = fetch_description(address)
        except HandshakeError as error:
            return PrefillPeer(None, f"decode cannot pair with this prefill: {error}.", True)
        ours = self._options.description
        if theirs is not None:
            draftless = speculates_on_decode_only(theirs, ours)
            return PrefillPeer(theirs, mismatch(theirs, ours), True, draftless)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "dsv4-pools: a prefill peer has no plugin, and publishes little. Its page size, KV "
                "layout and state components are checked, but not its model, indexer format, state "
                "dtype, online c128 or CP sharding"
            )
        if info.transfer_backend is None or info.transfer_backend == self._manager.transfer_backend:
            return PrefillPeer()
        stated = Description({**ours.fields, "backend": info.transfer_backend})
        return PrefillPeer(refusal=mismatch(stated, ours))

    def _refuse(self, receiver: CommonKVReceiver, reason: str, prefill_dp_rank: int) -> None:
        """Fail the request here, and on prefill, which would otherwise wait for us."""
        manager, room = self._manager, receiver.bootstrap_room
        # One rank is enough: a prefill's ranks agree on each request's fate. Every stage
        # polls for itself, though.
        stages = range(receiver.prefill_info.pp_size)
        rows = [
            receiver._get_bootstrap_info_from_server(prefill_dp_rank, 0, 0, pp) for pp in stages
        ]
        receiver.bootstrap_infos = [row for row in rows if row is not None]
        if peer_of(receiver).has_plugin:
            tell_prefill(receiver, encode_refusal(Refusal(self._address, room, reason)))
        else:
            receiver._send_abort_notification()
            self._aborts_to_repeat[receiver] = _ABORT_REPEATS
        receiver.abort_notified = True
        # Not remembered, so a prefill that is restarted with the right flags is served at once.
        manager.prefill_info_table.pop(receiver.bootstrap_addr, None)
        manager.record_failure(room, reason)
        manager.update_status(room, KVPoll.Failed)
        receiver.conclude_state = KVPoll.Failed


def tell_prefill(receiver: CommonKVReceiver, frames: list[bytes]) -> bool:
    return all(
        receiver._send_bootstrap_message(
            bootstrap_info=row, message=frames, operation="_register_kv_args"
        )
        for row in receiver.bootstrap_infos
    )


def _fetch_info(address: str) -> PrefillServerInfo:
    route = requests.get(f"http://{address}/route", _WHOLE_SERVER, timeout=5)
    route.raise_for_status()
    known = {field.name for field in dataclasses.fields(conn.PrefillServerInfo)}
    return conn.PrefillServerInfo(**{k: v for k, v in route.json().items() if k in known})
