"""Failing the requests whose peer has died, long before SGLang's timeouts would."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager
from sgl_dsv4_pools.pd.admit_on_decode import peer_of
from sgl_dsv4_pools.pd.liveness import known_dead
from sgl_dsv4_pools.protocol.messages import Address

WATCH_INTERVAL_S = 1.0


class DeadDecodes:
    def __init__(self, prefill: KVManager) -> None:
        self._prefill = prefill
        self._open_last_round: set[int] = set()

    def check(self) -> None:
        prefill = self._prefill
        rooms = {room for room in list(prefill.transfer_infos) if _is_open(prefill, room)}
        waiting = {
            room: prefill._room_notify_targets(room) for room in rooms & self._open_last_round
        }
        self._open_last_round = rooms
        dead = known_dead(address for targets in waiting.values() for address in targets)
        for room, targets in waiting.items():
            if gone := dead.intersection(targets):
                reason = "decode rank {}:{} has exited".format(*gone.pop())
                living = [target for target in targets if target not in dead]
                prefill.conclude_failure(bootstrap_room=room, failure_reason=reason, targets=living)


class _Watched(NamedTuple):
    since: float
    bootstrap_address: str
    ranks: dict[Address, int]  # each prefill rank's control port, with its transfer rank
    has_plugin: bool


class DeadPrefills:
    def __init__(self, decode: KVManager) -> None:
        self._decode = decode
        self._watched: dict[int, _Watched] = {}
        self._held_since: dict[int, float] = {}

    def watch(self, receiver: CommonKVReceiver) -> None:
        if rows := getattr(receiver, "bootstrap_infos", None):
            ranks = {(row["rank_ip"], row["rank_port"]): row["transfer_rank"] for row in rows}
            self._watched[receiver.bootstrap_room] = _Watched(
                time.monotonic(), receiver.bootstrap_addr, ranks, peer_of(receiver).has_plugin
            )

    def check(self) -> None:
        decode, waiting = self._decode, {}
        for room, watched in list(self._watched.items()):
            if room not in decode.request_status and room not in decode._deferred_abort_ack_tracker:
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
        now = time.monotonic()
        self._held_since = {
            room: self._held_since.get(room, now)
            for room, watched in waiting.items()
            if not watched.has_plugin and room in self._decode._deferred_abort_ack_tracker
        }
        for room, since in self._held_since.items():
            if now >= since + envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.get():
                self._count_as_acknowledged(room, waiting[room].ranks.values())

    def _count_as_acknowledged(self, room: int, ranks: Iterable[int]) -> None:
        if held := self._decode._deferred_abort_ack_tracker.get(room):
            for rank in ranks:
                self._decode.note_abort_ack(room, rank, held.generation)

    def _on_dead_rank(self, room: int, watched: _Watched, address: Address) -> None:
        decode, rank = self._decode, watched.ranks[address]
        # A rank that has gone writes no more, which is all that its acknowledgement would say.
        self._count_as_acknowledged(room, [rank])
        if rank not in decode.prefill_response_tracker.get(room, ()) and _is_open(decode, room):
            reason = "prefill rank {}:{} of {} has exited".format(
                *address, watched.bootstrap_address
            )
            decode.apply_prefill_status(
                bootstrap_room=room, status=KVPoll.Failed, prefill_rank=rank, failure_reason=reason
            )
            decode.addr_to_rooms_tracker[watched.bootstrap_address].discard(
                room
            )  # keep that reason
        self._forget_prefill(watched.bootstrap_address, address)

    def _forget_prefill(self, bootstrap_address: str, address: Address) -> None:
        """A server cannot go on without a rank. Drop it, unless it has been met anew since."""
        decode = self._decode
        with decode.connection_lock:
            keys = [
                key for key in decode.connection_pool if key.startswith(f"{bootstrap_address}_")
            ]
            rows = [row for key in keys for row in decode.connection_pool[key]]
        if any((row["rank_ip"], row["rank_port"]) == address for row in rows):
            decode._handle_node_failure(bootstrap_address)


def _is_open(manager: KVManager, room: int) -> bool:
    return manager.request_status.get(room) not in (None, KVPoll.Success, KVPoll.Failed)
