"""After a failed write: tell decode at once, and free its pages once the write has stopped."""

import threading
import time
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.transport.base import Status

from sgl_dsv4_pools.pairing.base import PairedManager

SETTLE_S = 10.0  # twice the time for which SGLang's transports say a failed write may run on


class Settling(PairedManager):
    """SGLang leaves such a room to decode's timeouts: 300 s to fail it, 30 s to reuse its pages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._unsettled: dict[int, tuple[float, list[Any]]] = {}
        self._this_thread = threading.local()
        super().__init__(*args, **kwargs)

    def _note_unsettled(self, handles: list[Any]) -> None:
        """The writes of the chunk that this thread is about to give up on."""
        self._this_thread.handles = handles

    def poison_deferred_ack_room(self, room: int) -> None:
        handles = vars(self._this_thread).pop("handles", [])
        _, earlier = self._unsettled.get(room, (0, []))
        self._unsettled[room] = (time.monotonic() + SETTLE_S, earlier + handles)
        # Decode holds a failed room's pages until our acknowledgement, so it may know now.
        if handles and self.enable_deferred_decode_kv_release:
            self.send_kv_status_message(
                targets=self._this_thread.targets,
                bootstrap_room=room,
                status=KVPoll.Failed,
                failure_reason=self.failure_records.get(room, "a KV write failed"),
            )

    def awaits_dequeued_chunk(self, bootstrap_room: int) -> bool:
        # The scheduler sleeps on this, and must not for a write that has been given up.
        return bootstrap_room not in self._unsettled and super().awaits_dequeued_chunk(
            bootstrap_room
        )

    def _maybe_ack_drained_abort(self, room: int) -> None:
        if room not in self._unsettled:
            super()._maybe_ack_drained_abort(room)

    def record_failure(self, bootstrap_room: int, failure_reason: str) -> None:
        if self.is_prefill:  # once the room has failed, the scheduler may clear these
            self._this_thread.targets = self._room_notify_targets(bootstrap_room)
        super().record_failure(bootstrap_room, failure_reason)

    def _check_peers(self) -> None:
        super()._check_peers()
        for room, (settled_at, handles) in list(self._unsettled.items()):
            running = any(self.transport.status(h).status is Status.PENDING for h in handles)
            if time.monotonic() >= settled_at and not running:
                del self._unsettled[room]
                if handles:  # the NIXL worker leaves such a chunk counted as in flight
                    self._pop_staging_outstanding(room)
                self._maybe_ack_drained_abort(room)
