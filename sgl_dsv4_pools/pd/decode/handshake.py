"""Decode's side of the handshake: it checks each prefill's description, and sends its own."""

import copy
import dataclasses
import logging
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import requests
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common import conn

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager, PrefillServerInfo, RankRow
from sgl_dsv4_pools.pd.bootstrap import answers, fetch_description
from sgl_dsv4_pools.pd.decode.refusing_prefills import RefusingPrefills
from sgl_dsv4_pools.pd.options import Options, bounds_of
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.description import (
    CHECKS_LENGTHS,
    NO_SHARDS_SENT,
    ON_PROOF,
    Description,
    HandshakeError,
    mismatch,
    speculates_on_decode_only,
)
from sgl_dsv4_pools.protocol.messages import (
    Address,
    Hello,
    PromptLength,
    Refusal,
    encode_hello,
    encode_length,
    encode_refusal,
)
from sgl_dsv4_pools.protocol.offers import Offer
from sgl_dsv4_pools.protocol.ranks import Topology
from sgl_dsv4_pools.protocol.readiness import Peers
from sgl_dsv4_pools.protocol.weights import WeightDigests

logger = logging.getLogger(__name__)

_WHOLE_SERVER = dict.fromkeys(
    ("prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank"), -1
)
# What we note on SGLang's records of a prefill, of one of its ranks, and of a request.
_PEER, _WEIGHTS, _PAGES = "dsv4_pools_peer", "dsv4_pools_weights", "dsv4_pools_pages"
_TOKENS, _IS_LATE = "dsv4_pools_tokens", "dsv4_pools_is_late"  # the second is on a query
_QUERY_WAIT_S = 0.1  # for which the scheduler waits to hear which DP rank has a request
_UNREADABLE = (requests.RequestException, AttributeError, TypeError, ValueError)
# A stock prefill ignores an abort for a request that has not reached it yet.
_ABORT_REPEATS = 5
_FORGET_SILENT_S = 60.0  # a refused prefill that does not answer


class PrefillPeer(NamedTuple):
    description: Description | None = None  # None for a stock server
    refusal: str | None = None
    has_plugin: bool = False
    draftless: bool = False  # we speculate and it does not

    def states(self, field: str) -> bool:
        return bool(self.description and self.description.fields.get(field))

    @property
    def acknowledges_on_proof(self) -> bool:
        return self.states(ON_PROOF)

    def topology(self, info: PrefillServerInfo) -> Topology:
        return Topology(info.attn_cp_size, info.pp_size, self.states("cp_shards"))

    def choose_senders(self, info: PrefillServerInfo) -> None:
        if self.description is not None:  # SGLang would go by our own environment
            topology = self.topology(info)
            senders = topology.senders(info.target_tp_rank, info.target_pp_ranks)
            info.target_cp_ranks = list(topology.sending_cp_ranks)
            info.required_prefill_response_num = len(senders)


def peer_of(receiver: CommonKVReceiver) -> PrefillPeer:
    return getattr(getattr(receiver, "prefill_info", None), _PEER, PrefillPeer())


def address_of(row: RankRow) -> Address:
    return row["rank_ip"], row["rank_port"]


class Receivers:
    """The requests that have reached a prefill, for as long as the scheduler keeps them."""

    def __init__(self) -> None:
        self._by_room = weakref.WeakValueDictionary[int, CommonKVReceiver]()
        self.get = self._by_room.get

    def add(self, receiver: CommonKVReceiver) -> None:
        if getattr(receiver, "bootstrap_infos", None):
            self._by_room[receiver.bootstrap_room] = receiver

    def by_room(self) -> dict[int, CommonKVReceiver]:
        receivers = (reference() for reference in self._by_room.valuerefs())
        return {receiver.bootstrap_room: receiver for receiver in receivers if receiver}

    @staticmethod
    def note_tokens(receiver: CommonKVReceiver, count: int) -> None:
        setattr(receiver, _TOKENS, count)

    @staticmethod
    def note_pages(receiver: CommonKVReceiver, count: int) -> None:
        setattr(receiver, _PAGES, count)

    @staticmethod
    def pages_of(receiver: CommonKVReceiver) -> int:
        return getattr(receiver, _PAGES, 0)


@dataclasses.dataclass
class _Refused:
    info: PrefillServerInfo
    verdict: PrefillPeer  # our own, before SGLang's checks
    answered_at: float
    is_being_asked: bool = False


class PrefillPeers:
    """The scheduler's thread makes HTTP calls only to a prefill that has just answered one."""

    def __init__(self, manager: KVManager, options: Options, sends_hello: bool = True) -> None:
        self._manager, self._options, self._sends_hello = manager, options, sends_hello
        self.being_checked = PrefillPeer()  # the one that SGLang is checking
        self.offer: Offer | None = None
        self._has_warned = False
        self._refused: dict[str, _Refused] = {}
        self._aborts_to_repeat: dict[CommonKVReceiver, int] = {}
        self._background = ThreadPoolExecutor(
            32, "dsv4-pools-errand"
        )  # a frozen peer keeps one 5 s
        self._pings: dict[str, Future[bool]] = {}
        self.is_paused = False
        self.refusing = RefusingPrefills(manager, self._restate_weights, self._background)

    def peers(self) -> Peers:
        mismatches = self.refusing.reasons()
        for address, refused in list(self._refused.items()):
            mismatches[address] = getattr(refused.info, _PEER).refusal
        matching = set(self._manager.prefill_info_table.copy()) - set(mismatches)
        return Peers(len(matching), list(mismatches.values()))

    def may_ask(self, address: str, rank_queries: dict[str, Any]) -> bool:
        """SGLang would wait 5 s for a frozen prefill, again and again, and all requests with it."""
        if address not in self._manager.prefill_info_table and address not in self._refused:
            if address not in self._pings:
                self._pings[address] = self._background.submit(answers, address)
            return self._pings[address].done()
        if address not in rank_queries:
            return True
        _, query = rank_queries[address]
        if not hasattr(query, _IS_LATE):
            setattr(query, _IS_LATE, bool(wait([query], _QUERY_WAIT_S).not_done))
        if getattr(query, _IS_LATE) and query.done() and not query.result():
            del rank_queries[address]  # it timed out, so the next round asks again
            return False
        return query.done()

    def meet(self, address: str, stock_checks: Callable[[str], bool]) -> bool:
        """True also for a prefill that is refused: its requests then fail with the reason."""
        table = self._manager.prefill_info_table
        if address in table:
            return True
        if refused := self._refused.get(address):  # SGLang's heartbeat has dropped it
            table[address] = refused.info
            return True
        if (ping := self._pings.pop(address, None)) and not ping.result():
            logger.error("dsv4-pools: prefill %s does not answer", address)
            return False
        try:
            info = _fetch_info(address)
            peer = self.being_checked = self._check_peer(address, info)
        except _UNREADABLE as error:
            logger.error("dsv4-pools: cannot ask prefill %s for its layout: %s", address, error)
            return False
        if peer.refusal is None:
            try:
                if not stock_checks(address):
                    return False
                info = table.get(address, info)
            except (RuntimeError, AssertionError) as error:  # it would end the scheduler
                peer = peer._replace(refusal=str(error))
        setattr(info, _PEER, peer)
        table[address] = info
        if peer.refusal:
            logger.error("dsv4-pools: refusing prefill %s: %s", address, peer.refusal)
            self._options.health.refused_peer(peer.refusal)
            self._refused[address] = _Refused(info, self.being_checked, time.monotonic())
        return True

    def admit(self, receiver: CommonKVReceiver, prefill_dp_rank: int) -> bool:
        """Otherwise the request has been failed."""
        if info := self._manager.prefill_info_table.get(receiver.bootstrap_addr):
            receiver.prefill_info = info
        if reason := peer_of(receiver).refusal:
            self._refuse(receiver, reason, prefill_dp_rank)
        return not reason

    def send_hello(self, receiver: CommonKVReceiver) -> bool:
        if not peer_of(receiver).has_plugin:
            return True
        options, weights = self._options, self._weights()
        bounds = bounds_of(self._manager.kv_args)
        if options.shard.world > 1:
            bounds = bounds._replace(kv_pages=options.addressed_pages)
        hello = Hello(
            self._address, options.description, bounds, weights, self.offer, options.shard
        )
        if not tell_prefill(receiver, encode_hello(hello)):
            return False
        for row in receiver.bootstrap_infos:
            row[_WEIGHTS] = weights
        return True

    def send_hello_if_weights_changed(self, receiver: CommonKVReceiver) -> None:
        weights = self._weights()
        if any(row.get(_WEIGHTS, weights) != weights for row in receiver.bootstrap_infos or ()):
            self.send_hello(receiver)

    def _restate_weights(self, receiver: CommonKVReceiver) -> WeightDigests:
        self.send_hello(receiver)
        return self._weights()

    def announce_length(self, receiver: CommonKVReceiver) -> None:
        tokens = getattr(receiver, _TOKENS, None)
        if tokens and receiver.bootstrap_infos and peer_of(receiver).states(CHECKS_LENGTHS):
            length = PromptLength(self._address, receiver.bootstrap_room, tokens)
            tell_prefill(receiver, encode_length(length))

    def _weights(self) -> WeightDigests:
        """A paused server states none, as it may be about to load others."""
        return {} if self.is_paused else self._options.weights()

    def check(self) -> None:
        self.refusing.check()
        for receiver, left in list(self._aborts_to_repeat.items()):
            self._background.submit(receiver._send_abort_notification)
            self._aborts_to_repeat[receiver] = left - 1
            if left == 1:
                del self._aborts_to_repeat[receiver]
        for address, refused in list(self._refused.items()):
            if time.monotonic() > refused.answered_at + _FORGET_SILENT_S:
                self._forget_refusal(address)
            elif not refused.is_being_asked:
                refused.is_being_asked = True
                self._background.submit(self._ask_again, address, refused)

    def _ask_again(self, address: str, refused: _Refused) -> None:
        """So that a prefill which is restarted with the right flags is served at once."""
        try:
            info = _fetch_info(address)
            is_same = self._check_peer(address, info) == refused.verdict and info == refused.info
            refused.answered_at = time.monotonic()
        except _UNREADABLE as error:
            is_same = isinstance(error, requests.Timeout)
        refused.is_being_asked = False
        if not is_same:
            self._forget_refusal(address)

    def _forget_refusal(self, address: str) -> None:
        if self._refused.pop(address, None):
            self._manager.prefill_info_table.pop(address, None)

    @property
    def _address(self) -> Address:
        return self._manager.local_ip, self._manager.rank_port

    def _check_peer(self, address: str, info: PrefillServerInfo) -> PrefillPeer:
        try:
            theirs = fetch_description(address)
        except HandshakeError as error:
            return PrefillPeer(
                None, f"decode cannot pair with this prefill: {error}.", self._sends_hello
            )
        ours = self._options.description
        if theirs is not None:
            draftless = speculates_on_decode_only(theirs, ours)
            return PrefillPeer(theirs, mismatch(theirs, ours), self._sends_hello, draftless)
        if self._options.shard.world > 1:
            return PrefillPeer(refusal=NO_SHARDS_SENT)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "dsv4-pools: a prefill peer has no plugin, and publishes little. Its page size, KV "
                "layout and state components are checked, but not its model, indexer format, state "
                "dtype, online c128 or CP sharding"
            )
        if not self._sends_hello or info.transfer_backend in (None, self._manager.transfer_backend):
            return PrefillPeer()
        stated = Description({**ours.fields, "backend": str(info.transfer_backend)})
        return PrefillPeer(refusal=mismatch(stated, ours))

    def _refuse(self, receiver: CommonKVReceiver, reason: str, prefill_dp_rank: int) -> None:
        receiver.abort_notified = True
        self._background.submit(self._tell_of_refusal, copy.copy(receiver), reason, prefill_dp_rank)
        self._manager.record_failure(receiver.bootstrap_room, Cause.LAYOUT.reason(reason))
        self._manager.update_status(receiver.bootstrap_room, KVPoll.Failed)
        receiver.conclude_state = KVPoll.Failed

    def _tell_of_refusal(
        self, receiver: CommonKVReceiver, reason: str, prefill_dp_rank: int
    ) -> None:
        """Prefill would otherwise wait for us.

        One rank is enough, as they agree on each request's fate. Every stage polls for itself.
        """
        stages = range(receiver.prefill_info.pp_size)
        rows = [
            receiver._get_bootstrap_info_from_server(prefill_dp_rank, 0, 0, pp) for pp in stages
        ]
        receiver.bootstrap_infos = [row for row in rows if row is not None]
        if peer_of(receiver).has_plugin:
            refusal = Refusal(self._address, receiver.bootstrap_room, reason)
            tell_prefill(receiver, encode_refusal(refusal))
        else:
            receiver._send_abort_notification()
            self._aborts_to_repeat[receiver] = _ABORT_REPEATS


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
