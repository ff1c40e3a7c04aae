"""Failing the requests whose peer has exited, long before SGLang's timeouts would."""

from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager
from sgl_dsv4_pools.pd.admit_on_decode import Receivers, address_of
from sgl_dsv4_pools.pd.liveness import Life, Lifelines
from sgl_dsv4_pools.protocol.messages import Address


class DeadPeers:
    """Most requests end within a round of the watch, so only older ones' peers are looked at."""

    def __init__(self, manager: KVManager, lifelines: Lifelines, receivers: Receivers) -> None:
        self._manager, self._lifelines, self._receivers = manager, lifelines, receivers
        self._last_round: set[int] = set()

    def check_on_prefill(self) -> None:
        prefill = self._manager
        rooms = self._older({room for room in list(prefill.transfer_infos) if self._is_open(room)})
        waiting = {room: prefill._room_notify_targets(room) for room in rooms}
        dead = self._exited([address for targets in waiting.values() for address in targets])
        for room, targets in waiting.items():
            if gone := dead.intersection(targets):
                reason = "decode rank {}:{} has exited".format(*gone.pop())
                living = [target for target in targets if target not in dead]
                prefill.conclude_failure(bootstrap_room=room, failure_reason=reason, targets=living)

    def check_on_decode(self) -> None:
        decode, receivers = self._manager, self._receivers.by_room()
        in_use = decode.request_status.keys(), decode._deferred_abort_ack_tracker.keys()
        rooms = self._older({room for room in receivers if any(room in keys for keys in in_use)})
        rows = [(receivers[room], row) for room in rooms for row in receivers[room].bootstrap_infos]
        dead = self._exited([address_of(row) for _, row in rows])
        for receiver, row in rows:
            if address_of(row) in dead:
                self._fail(receiver, row["transfer_rank"], address_of(row))
                self._forget_prefill(receiver.bootstrap_addr, address_of(row))

    def _older(self, rooms: set[int]) -> set[int]:
        older, self._last_round = rooms & self._last_round, rooms
        return older

    def _exited(self, addresses: list[Address]) -> set[Address]:
        return {
            peer for peer, life in self._lifelines.look(addresses).items() if life is Life.EXITED
        }

    def _is_open(self, room: int) -> bool:
        return self._manager.request_status.get(room) not in (None, KVPoll.Success, KVPoll.Failed)

    def _fail(self, receiver: CommonKVReceiver, rank: int, address: Address) -> None:
        decode, room = self._manager, receiver.bootstrap_room
        if rank not in decode.prefill_response_tracker.get(room, ()) and self._is_open(room):
            reason = "prefill rank {}:{} of {} has exited".format(*address, receiver.bootstrap_addr)
            decode.apply_prefill_status(
                bootstrap_room=room, status=KVPoll.Failed, prefill_rank=rank, failure_reason=reason
            )
            decode.addr_to_rooms_tracker[receiver.bootstrap_addr].discard(room)  # keep that reason

    def _forget_prefill(self, bootstrap_address: str, address: Address) -> None:
        """A server cannot go on without a rank. Drop it, unless it has been met anew since."""
        decode = self._manager
        with decode.connection_lock:
            keys = [
                key for key in decode.connection_pool if key.startswith(f"{bootstrap_address}_")
            ]
            rows = [row for key in keys for row in decode.connection_pool[key]]
        if address in map(address_of, rows):
            decode._handle_node_failure(bootstrap_address)
