"""On prefill: whether the two servers agree on a request, before any of its bytes move.

Decode's message and prefill's own copy of the request arrive in either order, on different
threads. Whichever comes second makes the comparison.
"""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import CommonKVSender, KVManager, TransferInfo
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.checks import length_mismatch
from sgl_dsv4_pools.protocol.description import shown
from sgl_dsv4_pools.protocol.messages import Address, PromptLength

_TOKENS = "dsv4_pools_tokens"  # on a sender
_RECENT_ROOMS = 1 << 14
# Pages for a rejected room may be those of a client's next try, which reaches us within this.
_RETRY_S = 1.0


class RequestChecks:
    def __init__(
        self,
        prefill: KVManager,
        weights_differ: Callable[[Address], str | None],
        refuse: Callable[[int, str, Address | None], None],
    ) -> None:
        self._prefill, self._weights_differ, self._refuse = prefill, weights_differ, refuse
        self._lock = threading.Lock()
        self._announced: dict[Address, PromptLength] = {}  # each comes just before its pages
        self._decode_tokens: OrderedDict[int, int | None] = OrderedDict()  # by room
        self._senders = weakref.WeakValueDictionary[int, CommonKVSender]()
        self._started = weakref.WeakSet[CommonKVSender]()
        self._rejected: OrderedDict[int, str] = OrderedDict()
        self._to_tell: dict[int, float] = {}  # when, by room

    # On the thread that reads decode's messages.

    def announce(self, length: PromptLength) -> None:
        self._announced[length.sender] = length

    def take_pages(self, info: TransferInfo, accept: Callable[[TransferInfo], None]) -> None:
        address = (info.endpoint, info.dst_port)
        length = self._announced.pop(address, None)
        with self._lock:
            tokens = length.tokens if length and length.room == info.room else None
            _remember(self._decode_tokens, info.room, tokens)
            sender = self._sender_of(info.room)
            if info.room in self._rejected:
                self._tell_soon(info.room)
            if sender and sender in self._started and (reason := self._differ(sender, info)):
                self._refuse(info.room, reason, address)
            else:
                accept(info)

    # On the scheduler's thread.

    def open(self, sender: CommonKVSender, tokens: int) -> None:
        setattr(sender, _TOKENS, tokens)
        with self._lock:
            self._senders[sender.bootstrap_room] = sender
            self._rejected.pop(sender.bootstrap_room, None)

    def start(self, sender: CommonKVSender) -> None:
        """Not sooner: a paused prefill may have new weights by the time that it computes."""
        room = sender.bootstrap_room
        with self._lock:
            self._senders[room] = sender
            self._started.add(sender)
            for info in list(self._prefill.transfer_infos.get(room, {}).values()):
                if reason := self._differ(sender, info):
                    return self._refuse(room, reason, None)

    def reject(self, room: int, why: str) -> None:
        """This server has turned the request away, so nothing else would tell decode."""
        prefill = self._prefill
        reason = Cause.OTHER.reason(f"prefill rejected this request: {shown(why)}")
        with self._lock:
            if self._sender_of(room):  # it was a duplicate of one that runs
                return
            _remember(self._rejected, room, reason)
            if room in prefill.transfer_infos:
                self._tell_soon(room)
        if waiting := prefill.deferred_bootstrap:  # decode names no pages until prefill is done
            prefill._notify_bootstrap(room, waiting.fail(room))

    # On the watch's thread.

    def check(self) -> None:
        with self._lock:
            for room in [room for room, due in self._to_tell.items() if due < time.monotonic()]:
                del self._to_tell[room]
                self._tell(room)

    def _sender_of(self, room: int) -> CommonKVSender | None:
        sender = self._senders.get(room)
        return sender if sender and sender.conclude_state is None else None

    def _differ(self, sender: CommonKVSender, info: TransferInfo) -> str | None:
        ours, theirs = getattr(sender, _TOKENS, None), self._decode_tokens.get(info.room)
        if reason := length_mismatch(ours, theirs):
            return Cause.OTHER.reason(reason)
        if not info.is_dummy and (reason := self._weights_differ((info.endpoint, info.dst_port))):
            return Cause.WEIGHTS.reason(reason)
        return None

    def _tell_soon(self, room: int) -> None:
        self._to_tell.setdefault(room, time.monotonic() + _RETRY_S)

    def _tell(self, room: int) -> None:
        """Whichever decode ranks have named pages. No sender will ever clear the room."""
        prefill, decodes = self._prefill, self._prefill._room_notify_targets(room)
        if room in self._rejected and room in prefill.transfer_infos:
            del prefill.transfer_infos[room]
            prefill.request_status.pop(room, None)
            prefill.req_to_decode_prefix_len.pop(room, None)
            prefill.send_kv_status_message(
                targets=decodes,
                bootstrap_room=room,
                status=KVPoll.Failed,
                failure_reason=self._rejected[room],
            )


def _remember(by_room: OrderedDict[int, Any], room: int, value: object) -> None:
    by_room[room] = value
    by_room.move_to_end(room)
    if len(by_room) > _RECENT_ROOMS:
        by_room.popitem(last=False)
