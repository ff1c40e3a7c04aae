"""All that one decode rank keeps about its peers and requests."""

from collections.abc import Callable, Iterator
from typing import cast

from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager
from sgl_dsv4_pools.config.features import MAPPED
from sgl_dsv4_pools.pd.decode.handshake import PrefillPeers, Receivers, address_of
from sgl_dsv4_pools.pd.decode.held_pages import HeldPages
from sgl_dsv4_pools.pd.decode.shares import Shares
from sgl_dsv4_pools.pd.failure_detector import OlderRooms, is_open
from sgl_dsv4_pools.pd.mtp import DraftSWAPages
from sgl_dsv4_pools.pd.options import Options, device_of, reachable_memory, regions_of
from sgl_dsv4_pools.pd.rank import Rank, rank_of
from sgl_dsv4_pools.pd.transfer.p2p import offer_pools
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.messages import Address
from sgl_dsv4_pools.protocol.readiness import Peers


class DecodeRank(Rank):
    def __init__(self, manager: KVManager, options: Options) -> None:
        super().__init__(manager, options)
        self.prefills, self.receivers = PrefillPeers(manager, options), Receivers()
        self.draft_swa_pages = DraftSWAPages(manager)
        self.held_pages = HeldPages(manager, options, self.probes, self.receivers)
        self.shares = Shares(manager, self.health)
        self._older = OlderRooms()

    def start(self) -> None:
        if MAPPED in self.options.features:
            args, fabric = self.manager.kv_args, self.options.maps_fabric
            with reachable_memory():
                offered = offer_pools(regions_of(args), device_of(args), fabric)
            self._offers_probe, self.prefills.offer = offered
        if self.pairs:
            super().start()

    def checks(self) -> Iterator[Callable[[], None]]:
        yield from (self.prefills.check, self._fail_rooms_of_exited, self.held_pages.check)

    def peers(self) -> Peers:
        return self.prefills.peers()

    def set_paused(self, is_paused: bool) -> None:
        """Prefill compares the weights of requests that it has yet to start."""
        self.prefills.is_paused = is_paused
        for room, receiver in self.receivers.by_room().items():
            if self.manager.request_status.get(room) == KVPoll.WaitingForInput:
                self.prefills.send_hello_if_weights_changed(receiver)

    def _fail_rooms_of_exited(self) -> None:
        """Long before SGLang's heartbeat would."""
        decode, receivers = self.manager, self.receivers.by_room()
        in_use = decode.request_status.keys(), decode._deferred_abort_ack_tracker.keys()
        rooms = self._older({room for room in receivers if any(room in keys for keys in in_use)})
        rows = [(receivers[room], row) for room in rooms for row in receivers[room].bootstrap_infos]
        dead = self.probes.exited(address_of(row) for _, row in rows)
        for receiver, row in rows:
            if address_of(row) in dead:
                self._fail(receiver, row["transfer_rank"], address_of(row))
                self._forget_prefill(receiver.bootstrap_addr, address_of(row))

    def _fail(self, receiver: CommonKVReceiver, rank: int, address: Address) -> None:
        decode, room = self.manager, receiver.bootstrap_room
        if rank not in decode.prefill_response_tracker.get(room, ()) and is_open(decode, room):
            text = "prefill rank {}:{} of {} has exited".format(*address, receiver.bootstrap_addr)
            reason = Cause.PEER_DOWN.reason(text)
            decode.apply_prefill_status(
                bootstrap_room=room, status=KVPoll.Failed, prefill_rank=rank, failure_reason=reason
            )
            decode.addr_to_rooms_tracker[receiver.bootstrap_addr].discard(room)  # keep that reason

    def _forget_prefill(self, bootstrap_address: str, address: Address) -> None:
        """A server cannot go on without a rank. Drop it, unless it has been met anew since."""
        decode = self.manager
        with decode.connection_lock:
            keys = [
                key for key in decode.connection_pool if key.startswith(f"{bootstrap_address}_")
            ]
            rows = [row for key in keys for row in decode.connection_pool[key]]
        if address in map(address_of, rows):
            decode._handle_node_failure(bootstrap_address)


def decode_rank(manager: KVManager) -> DecodeRank:
    return cast(DecodeRank, rank_of(manager))
