"""Prefill's side of the handshake: it checks each decode rank, and each request's page ids."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.network import NetworkAddress

from sgl_dsv4_pools.compat.connectors import (
    KVArgsRegisterInfo,
    KVManager,
    PageIds,
    StateIds,
    TransferInfo,
)
from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.sharding import WHOLE, PageShard
from sgl_dsv4_pools.pd import bootstrap
from sgl_dsv4_pools.pd.deferred_release import ALIVE, ENDED, Holds, retransmission_limit_s, silent
from sgl_dsv4_pools.pd.failure_detector import PeerState, Probes
from sgl_dsv4_pools.pd.fence import SilentDecodes
from sgl_dsv4_pools.pd.health import RECENT_REFUSAL_S
from sgl_dsv4_pools.pd.options import Options, bounds_of
from sgl_dsv4_pools.pd.prefill.request_checks import RequestChecks
from sgl_dsv4_pools.protocol import messages
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.checks import draft_mismatch, items_held, out_of_bounds, size_mismatch
from sgl_dsv4_pools.protocol.description import (
    CHECKS_LENGTHS,
    NO_SHARDS_TAKEN,
    ON_PROOF,
    Description,
    mismatch,
    speculates_on_decode_only,
)
from sgl_dsv4_pools.protocol.messages import (
    UNKNOWN_DECODE,
    Address,
    Bounds,
    Hello,
    PromptLength,
    Refusal,
)
from sgl_dsv4_pools.protocol.offers import Offer
from sgl_dsv4_pools.protocol.readiness import Peers
from sgl_dsv4_pools.protocol.weights import WeightDigests, weights_mismatch

logger = logging.getLogger(__name__)

_STATE_COMPONENTS = {StateType.SWA: "window", StateType.DSV4_REQUEST_STATE: "request"}
_PROBE_EVERY_S = 30.0
_TRIES_TO_CONNECT = 4  # that Mooncake makes over TCP before it drops its queued writes
_FORGET_SILENT_S = 600.0
_VERDICT = "dsv4_pools_verdict"
_RECENT_ROOMS = 1 << 14


class DecodePeer(NamedTuple):
    refusal: str | None = None
    bounds: Bounds = Bounds()
    wider_rings: bool = False  # it speculates and we do not
    weights: WeightDigests = MappingProxyType({})
    offer: Offer | None = None
    shard: PageShard = WHOLE


class DecodePeers:
    def __init__(self, manager: KVManager, options: Options, probes: Probes) -> None:
        self._manager, self._options, self._probes = manager, options, probes
        self._hellos: dict[Address, Hello | Refusal] = {}
        self._peers: dict[Address, DecodePeer] = {}
        self._present: Holds[Address, None] = Holds()
        self._next_probe = 0.0
        self._silent = SilentDecodes(
            lambda address: NetworkAddress(*address).to_tcp() in manager._socket_cache
        )
        self._refused_at: dict[int, float] = {}
        # Whether each decode rank's latest rooms came with their pages, or as an abort first.
        self._recent: OrderedDict[tuple[Address, int], bool] = OrderedDict()
        self._has_warned = False
        self._refused_by: dict[Address, str] = {}  # such a decode never registers
        # Those refused for their weights, with when each last stated them.
        self._had_other_weights: dict[Address, float] = {}
        self._unreachable: set[Address] = set()  # of those that do not match
        self._route_url: str | None = None
        self._published_weights: WeightDigests = {}
        self.requests = RequestChecks(manager, self._check_weights, self._refuse_room)

    def peers(self) -> Peers:
        mismatches = self._mismatches()
        present = [why for address, why in mismatches.items() if address not in self._unreachable]
        return Peers(len(self._peers.copy().keys() - mismatches.keys()), present)

    def _mismatches(self) -> dict[Address, str]:
        # A decode states new weights with its next request, so only a refusal shows a mismatch.
        # A refused decode goes on stating them. If it stops, we no longer know.
        since = time.monotonic() - RECENT_REFUSAL_S
        stating = [at for at, when in self._had_other_weights.copy().items() if when > since]
        reasons = {at: self._weights_differ(at) for at in stating}
        reasons |= {at: peer.refusal for at, peer in self._peers.copy().items() if peer.refusal}
        return {at: reason for at, reason in reasons.items() if reason} | self._refused_by

    def publish(self, put: Callable[[str, object], None], route_url: str, proves: bool) -> None:
        self._route_url = route_url
        stated = {**self._options.description.fields, ON_PROOF: proves, CHECKS_LENGTHS: True}
        bootstrap.publish(put, route_url, Description(stated))

    def reject(self, room: int, why: str) -> None:
        """Every rank hears of it. Where decode must ask which has the room, the first answers."""
        self.requests.reject(room, why)
        ranks, manager = get_parallel(), self._manager
        if (
            self._route_url
            and ranks.num_dp_ranks > 1
            and manager.prefill_dp_rank == manager._prefill_unique_rank() == 0
        ):
            bootstrap.claim_room(self._route_url, room, manager.prefill_dp_rank)

    def parse(self, stock: Callable[[list[bytes]], object], frames: list[bytes]) -> object:
        return messages.decode(frames) if frames[0] == messages.TAG else stock(frames)

    def handle(self, stock: Callable[[object], None], body: Any) -> None:
        if isinstance(body, Refusal) and body.room is not None:
            self.note_present(body.sender)
            self._refused_by[body.sender] = body.reason
            self._refuse_room(body.room, Cause.LAYOUT.reason(body.reason))
        elif isinstance(body, Hello | Refusal):
            self._take_hello(body)
        elif isinstance(body, PromptLength):
            self.requests.announce(body)
        elif hasattr(body, "dst_kv_ptrs"):
            self._register(stock, body)
        elif hasattr(body, "dst_kv_indices") and (reason := self._objection(body)):
            self._refuse_room(body.room, reason, (body.endpoint, body.dst_port))
        elif hasattr(body, "dst_kv_indices"):
            self.requests.take_pages(body, stock)
        else:
            if getattr(body, "generation", None) is not None:  # an abort that awaits our answer
                self._came_with_pages((body.decode_ip, body.decode_port), body.room, False)
            stock(body)

    def is_present(self, address: Address) -> bool:
        """Until it has exited, or has long been silent."""
        return address in self._present

    def has_left(self, address: Address) -> bool:
        """For a write that is waiting to know: the next round looks again."""
        self._next_probe = 0.0
        return not self.is_present(address)

    def has_wider_rings(self, info: KVArgsRegisterInfo | TransferInfo) -> bool:
        return self._peers.get((info.endpoint, info.dst_port), DecodePeer()).wider_rings

    def shard_of(self, address: Address) -> PageShard:
        return (self._recall(address) or DecodePeer()).shard

    def offer_of(self, address: Address) -> Offer | None:
        return self._peers.get(address, DecodePeer()).offer

    def check_own_ids(
        self, room: int, pages: PageIds, state: StateIds | None, aux: int | None
    ) -> None:
        if reason := out_of_bounds("prefill", self._own_bounds, pages, state or (), aux):
            reason = Cause.BAD_PAGES.reason(reason)
            self._manager.conclude_failure(bootstrap_room=room, failure_reason=reason)

    def check(self) -> None:
        manager, now = self._manager, time.monotonic()
        # A refused room whose request never reached this server has no sender to clear it.
        for room, since in list(self._refused_at.items()):
            if manager.request_status.get(room) != KVPoll.Failed:
                del self._refused_at[room]
            elif now > since + manager.bootstrap_timeout:
                manager.request_status.pop(room, None)
                manager.failure_records.pop(room, None)
        if now >= self._next_probe:
            self._next_probe = now + min(_PROBE_EVERY_S, retransmission_limit_s())
            self._probe_all(now)
        states = self._probes.look(self._mismatches())
        self._unreachable = {at for at, state in states.items() if state is not PeerState.ALIVE}
        weights = self._options.weights()
        if self._route_url and self._had_other_weights and weights != self._published_weights:
            bootstrap.publish_weights(self._route_url, weights)  # for the refused to compare
            self._published_weights = weights

    def _probe_all(self, now: float) -> None:
        observations = {
            PeerState.ALIVE: ALIVE,
            PeerState.EXITED: ENDED,
            PeerState.SILENT: silent(_FORGET_SILENT_S),
        }
        states = self._probes.look(self._present.held())
        silent_hosts = {host for (host, _), state in states.items() if state is PeerState.SILENT}
        self._silent.fence(silent_hosts, retransmission_limit_s())
        if silent_hosts:  # each round resets only one of Mooncake's tries to connect
            pause_s = retransmission_limit_s() / _TRIES_TO_CONNECT
            self._next_probe = min(self._next_probe, now + pause_s)
        for address in self._present.review(
            lambda at, _: observations[states.get(at, PeerState.ALIVE)], now
        ):
            self._hellos.pop(address, None)
            self._refused_by.pop(address, None)
            self._had_other_weights.pop(address, None)
            # SGLang would serve one that returns, so the verdict stays with its own record.
            for info in self._registrations_of(address)[-1:]:
                setattr(info, _VERDICT, self._peers.get(address))
            self._peers.pop(address, None)

    def _registrations_of(self, address: Address) -> list[KVArgsRegisterInfo]:
        known = list(self._manager.decode_kv_args_table.values())
        return [info for info in known if (info.endpoint, info.dst_port) == address]

    def _recall(self, address: Address) -> DecodePeer | None:
        if address not in self._peers:
            for info in self._registrations_of(address)[-1:]:
                if peer := getattr(info, _VERDICT, None):
                    self.note_present(address)
                    self._peers[address] = peer
        return self._peers.get(address)

    def note_present(self, address: Address) -> None:
        self._present.drop(address)
        self._present.hold(address, [None])

    def _take_hello(self, hello: Hello | Refusal) -> None:
        self.note_present(hello.sender)
        self._hellos[hello.sender] = hello
        if isinstance(hello, Hello) and (peer := self._recall(hello.sender)):
            self._peers[hello.sender] = peer._replace(weights=hello.weights)
            if hello.sender in self._had_other_weights:
                self._had_other_weights[hello.sender] = time.monotonic()

    def _came_with_pages(self, address: Address, room: int, has_pages: bool) -> bool:
        """Whether a room's first message did. An abort can overtake it on a new connection, and
        is then acknowledged at once, so those pages must not be written to."""
        first = self._recent.setdefault((address, room), has_pages)
        if has_pages:
            self._recent[address, room] = True  # a client may use the room again
        if len(self._recent) > _RECENT_ROOMS:
            self._recent.popitem(last=False)
        return first

    @cached_property
    def _own_bounds(self) -> Bounds:
        return bounds_of(self._manager.kv_args)

    def _register(self, stock: Callable[[object], None], info: KVArgsRegisterInfo) -> None:
        address = (info.endpoint, info.dst_port)
        self.note_present(address)
        self._refused_by.pop(address, None)
        try:
            peer = self._peers[address] = self._check_peer(info, self._hellos.pop(address, None))
            if peer.refusal is None:
                stock(info)
        except Exception as error:  # SGLang's own checks raise, which would end this thread
            peer = DecodePeer(f"prefill cannot pair with this decode: {error}")
            self._peers[address] = peer
        if peer.refusal:
            logger.error("dsv4-pools: refusing decode rank %s:%s: %s", *address, peer.refusal)
            self._options.health.refused_peer(peer.refusal)

    def _check_peer(self, info: KVArgsRegisterInfo, hello: Hello | Refusal | None) -> DecodePeer:
        if isinstance(hello, Refusal):
            return DecodePeer(hello.reason)
        if hello is None and self._options.shard.world > 1:
            return DecodePeer(NO_SHARDS_TAKEN)
        if hello is None:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "dsv4-pools: a decode peer has no plugin. Its buffer sizes are checked, but "
                    "not layouts of equal size, its model's identity, or (over Mooncake) its page "
                    "counts"
                )
            lengths = getattr(info, "dst_state_data_lens", None) or ()
            state = tuple(map(items_held, lengths, info.dst_state_item_lens))
            bounds = Bounds(getattr(info, "dst_num_slots", None), state)
            return DecodePeer(self._sizes_differ(info, False), bounds)
        ours, theirs = self._options.description, hello.description
        wider_rings = speculates_on_decode_only(ours, theirs)
        refusal = mismatch(ours, theirs) or self._sizes_differ(info, wider_rings)
        return DecodePeer(
            refusal, hello.bounds, wider_rings, hello.weights, hello.offer, hello.shard
        )

    def _sizes_differ(self, info: KVArgsRegisterInfo, wider_rings: bool) -> str | None:
        # HiSparse receives c4 on the host, with a stride of its own that NIXL honours.
        kinds = getattr(info, "dst_kv_mem_kinds", None) or ["VRAM"] * len(info.dst_kv_item_lens)
        sizes = [
            n if k == "VRAM" else None for n, k in zip(info.dst_kv_item_lens, kinds, strict=True)
        ]
        if (
            drafts := self._manager.kv_args.num_draft_entries
        ):  # a dense draft's KV follows the model's
            sizes, ours = sizes[:-drafts], self._manager.kv_args.kv_item_lens[-drafts:]
            if info.dst_kv_item_lens and info.dst_kv_item_lens[-drafts:] != ours:
                return (
                    "prefill and decode disagree on the draft's KV. "
                    "Pass the same --speculative-draft-model-path to both."
                )
        components: list[tuple[Sequence[Entry], str | None, Sequence[int | None]]]
        components = [(self._options.layout.kv_entries, None, sizes)] if sizes else []
        for index, kind in enumerate(self._manager.kv_args.state_types):
            if index >= len(info.dst_state_item_lens):
                return (
                    "prefill speculates and decode does not. "
                    "Pass the same --speculative-algorithm to both."
                )
            if state := self._state_entries(index):
                components.append((state, kind, info.dst_state_item_lens[index]))
        for entries, state_type, their_sizes in components:
            _, paired, _ = self._manager.get_mla_kv_ptrs_with_pp(
                list(entries), list(their_sizes), state_type
            )
            if reason := size_mismatch(entries, paired, wider_rings):
                return reason
        return self._draft_differs(info)

    def _draft_differs(self, info: KVArgsRegisterInfo) -> str | None:
        args = self._manager.kv_args
        windows = [at for at, kind in enumerate(args.state_types) if kind == StateType.SWA]
        for at in windows[1:]:  # the first is the target's
            if reason := draft_mismatch(args.state_item_lens[at], info.dst_state_item_lens[at]):
                return reason
        return None

    def _state_entries(self, index: int) -> list[Entry]:
        """The target model's entries in a state component; none for a draft's."""
        kinds = self._manager.kv_args.state_types
        component = (
            _STATE_COMPONENTS.get(kinds[index]) if kinds.index(kinds[index]) == index else None
        )
        return [
            entry for entry in self._options.layout.state_entries if entry.component == component
        ]

    def _objection(self, info: TransferInfo) -> str | None:
        address = (info.endpoint, info.dst_port)
        if not self._came_with_pages(address, info.room, True):
            return Cause.ABORTED.reason("decode gave this request up before its pages were named")
        if not (peer := self._recall(address)):
            return UNKNOWN_DECODE
        if peer.refusal:
            return Cause.LAYOUT.reason(peer.refusal)
        if info.is_dummy:
            return None
        bounds, state = peer.bounds, info.dst_state_indices or ()
        if getattr(info, "dst_device_kv_indices", None) is not None:  # HiSparse's host pages
            bounds = bounds._replace(kv_pages=None)
        reason = out_of_bounds("decode", bounds, info.dst_kv_indices, state, info.dst_aux_index)
        return reason and Cause.BAD_PAGES.reason(reason)

    def _check_weights(self, address: Address) -> str | None:
        if reason := self._weights_differ(address):
            self._had_other_weights[address] = time.monotonic()
        else:
            self._had_other_weights.pop(address, None)
        return reason

    def _weights_differ(self, address: Address) -> str | None:
        theirs = self._peers.get(address, DecodePeer()).weights
        return weights_mismatch(self._options.weights(), theirs)

    def _refuse_room(self, room: int, reason: str, tell: Address | None = None) -> None:
        """Fail the room's sender, whether it has been made yet or not."""
        logger.error("dsv4-pools: room %s is refused: %s", room, reason)
        self._refused_at[room] = time.monotonic()
        self._manager.update_status(room, KVPoll.Bootstrapping)
        targets = {*self._manager._room_notify_targets(room), *filter(None, [tell])}
        self._manager.conclude_failure(
            bootstrap_room=room, failure_reason=reason, targets=list(targets)
        )
