"""After a failed write: tell decode at once, and free its pages once the write has stopped."""

import threading
import time

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.transport.base import Status

from sgl_dsv4_pools.compat.connectors import Handle, KVManager

SETTLE_S = 10.0  # twice the time for which SGLang's transports say a failed write may run on


class GivenUpWrites:
    """SGLang leaves such a room to decode's timeouts: 300 s to fail it, 30 s to reuse its pages."""

    def __init__(self, prefill: KVManager) -> None:
        self._prefill = prefill
        self._unsettled: dict[int, tuple[float, list[Handle]]] = {}
        self._this_thread = threading.local()

    def note(self, handles: list[Handle]) -> None:
        """The writes of the chunk that this thread is about to give up on."""
        self._this_thread.handles = handles

    def note_targets(self, room: int) -> None:
        """Once the room has failed, the scheduler may clear them."""
        self._this_thread.targets = self._prefill._room_notify_targets(room)

    def hold(self, room: int) -> None:
        prefill, handles = self._prefill, vars(self._this_thread).pop("handles", [])
        _, earlier = self._unsettled.get(room, (0, []))
        self._unsettled[room] = (time.monotonic() + SETTLE_S, earlier + handles)
        # Decode holds a failed room's pages until our acknowledgement, so it may know now.
        if handles and prefill.enable_deferred_decode_kv_release:
            prefill.send_kv_status_message(
                targets=self._this_thread.targets,
                bootstrap_room=room,
                status=KVPoll.Failed,
                failure_reason=prefill.failure_records.get(room, "a KV write failed"),
            )

    def holds(self, room: int) -> bool:
        return room in self._unsettled

    def check(self) -> None:
        prefill = self._prefill
        for room, (settled_at, handles) in list(self._unsettled.items()):
            running = any(prefill.transport.status(h).status is Status.PENDING for h in handles)
            if time.monotonic() >= settled_at and not running:
                del self._unsettled[room]
                if handles:  # the NIXL worker leaves such a chunk counted as in flight
                    prefill._pop_staging_outstanding(room)
                prefill._maybe_ack_drained_abort(room)
