"""When a failed request's pages on decode are freed.

Decode aborts the request, and `HeldPages` keeps its pages until every prefill rank counts as done.
SGLang's `DecodeTransferQueue.resolve_deferred_releases` then frees them.
"""

import logging
import time
from functools import cache

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager, RankRow
from sgl_dsv4_pools.pd.decode.handshake import Receivers, address_of, peer_of
from sgl_dsv4_pools.pd.deferred_release import (
    ALIVE,
    ENDED,
    Holds,
    Observation,
    hold_limit_s,
    release_timeout_s,
    silent,
)
from sgl_dsv4_pools.pd.failure_detector import PeerState, Probes
from sgl_dsv4_pools.pd.fence import ExitedPrefills
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.transfer.metrics import held_pages_gauge
from sgl_dsv4_pools.protocol.messages import Address

logger = logging.getLogger(__name__)

_FIRST_REMINDER_S, _LONGEST_PAUSE_S = 4.0, 60.0
_EXIT_S = 5.0


class HeldPages:
    """On decode: the failed requests whose prefill has not yet said that it has stopped."""

    def __init__(
        self, decode: KVManager, options: Options, probes: Probes, receivers: Receivers
    ) -> None:
        self._decode, self._options = decode, options
        self._probes, self._receivers = probes, receivers
        self._rooms: Holds[int, RankRow] = Holds()
        self._reminders: dict[int, tuple[float, float]] = {}  # when, and the pause after that
        self._free: set[int] = set()
        self._failed: dict[int, CommonKVReceiver] = {}  # a retry may take the room meanwhile
        self.exited = ExitedPrefills(probes)
        self._exited_at: dict[Address, float] = {}

    def may_reuse(self, room: int) -> bool:
        """The scheduler asks this for each request that lacks an acknowledgement."""
        if room not in self._reminders and (receiver := self._receivers.get(room)):
            self._reminders[room] = (time.monotonic() + _FIRST_REMINDER_S, _FIRST_REMINDER_S)
            self._failed[room] = receiver
            self._rooms.hold(room, receiver.bootstrap_infos)
        return room in self._free

    def forget(self, room: int) -> None:
        self._reminders.pop(room, None)
        self._rooms.drop(room)
        self._free.discard(room)
        self._failed.pop(room, None)

    def check(self) -> None:
        known = self._failed.copy()
        held = {room: known[room] for room in self._rooms.held() if room in known}
        rows = (row for receiver in held.values() for row in receiver.bootstrap_infos)
        states, now = self._probes.look(map(address_of, rows)), time.monotonic()
        exited = [rank for rank, state in states.items() if state is PeerState.EXITED]
        self._exited_at = {rank: self._exited_at.get(rank, now) for rank in exited}
        self.exited.note_exits(exited)

        @cache
        def is_fenced(rank: Address) -> bool:
            # Not at once: an exit takes a while to close all its sockets.
            return now > self._exited_at[rank] + _EXIT_S and self.exited.fence(rank)

        def look(room: int, row: RankRow) -> Observation:
            if room not in held:
                return ALIVE
            acks = self._decode._deferred_abort_ack_tracker.get(room)
            if acks and row["transfer_rank"] in acks.prefill_ranks:
                return ENDED
            if (state := states[address_of(row)]) is PeerState.EXITED:
                if is_fenced(address_of(row)):
                    return silent(release_timeout_s())
                return silent(hold_limit_s() + 2 * _EXIT_S)  # never before the fence has been tried
            return _observe(held[room], state)

        self._free.update(self._rooms.review(look, now))
        self._free.intersection_update(list(self._reminders))  # the scheduler forgets meanwhile
        waiting = [receiver for room, receiver in held.items() if room in self._rooms]
        held_pages_gauge(self._options.metric_labels).set(sum(map(Receivers.pages_of, waiting)))
        for receiver in waiting:
            if any(states[address_of(row)] is PeerState.ALIVE for row in receiver.bootstrap_infos):
                self._remind(receiver)

    def _remind(self, receiver: CommonKVReceiver) -> None:
        """An abort or its acknowledgement can be lost with a connection."""
        room, now = receiver.bootstrap_room, time.monotonic()
        due, pause_s = self._reminders.get(room, (now + 1, 0))
        if now < due:
            return
        if pause_s == _FIRST_REMINDER_S:
            logger.warning(
                "dsv4-pools: room %s keeps its pages until prefill %s has stopped writing to them",
                room,
                receiver.bootstrap_addr,
            )
        self._reminders[room] = (now + pause_s, min(2 * pause_s, _LONGEST_PAUSE_S))
        receiver._send_abort_notification(force_arm=True)
        if room not in self._rooms:  # it was freed meanwhile
            self._decode.clear_deferred_abort_state(room)


def _observe(receiver: CommonKVReceiver, state: PeerState) -> Observation:
    """Of a prefill rank that has neither acknowledged nor exited."""
    peer = peer_of(receiver)
    if state is PeerState.ALIVE and peer.acknowledges_on_proof:
        return ALIVE
    # The others may never acknowledge, so they count as silent from the start.
    return silent(hold_limit_s() if peer.has_plugin else release_timeout_s())
