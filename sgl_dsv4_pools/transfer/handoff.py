"""Sending one chunk of KV pages: long runs zero-copy, the rest through staging."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sglang.srt.disaggregation.transport.base import Copy, Status

from sgl_dsv4_pools.transfer.link import Link
from sgl_dsv4_pools.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.transfer.plan import (
    CostModel,
    Pages,
    Plan,
    Window,
    Writes,
    direct_writes,
    plan_pages,
    staged_windows,
    unstaged_writes,
)
from sgl_dsv4_pools.transfer.staging import NUM_SLOTS, Staging

MAX_STAGING_WAIT_S = 0.05
# How long the other writes of a failed chunk get to end, as in SGLang's NIXL worker.
SETTLE_TIMEOUT_S = 5.0

Post = Callable[[Any, list[Copy]], list[Any]]  # (remote, copies) -> handles


class Handoff(NamedTuple):
    """What the transfer threads of one rank share."""

    transport: Any
    cost: CostModel
    metrics: HandoffMetrics
    staging: Staging | None = None
    staging_key: Any = None

    def plan(self, link: Link, pages: Pages) -> Plan:
        slot_bytes = self.staging.slot_bytes if self.staging else 0
        return plan_pages(pages, link.entries.page_bytes, slot_bytes, self.cost)

    def send(self, link: Link, plan: Plan, post: Post) -> list[Any]:
        """Post the plan's writes, and return their handles.

        Writes from staging have settled on return; zero-copy ones may still be pending.
        After a failure nothing more is posted, and the rest gets a bounded time to end.
        """
        chunk = _Chunk(self, link, post)
        if len(plan.direct.source):
            chunk.post(direct_writes(plan.direct, link.entries))
        if self.staging and len(plan.gathered.source):
            with self.staging.packing():
                _Pipeline(chunk, self.staging, plan).run()
        if chunk.failed:
            deadline = time.monotonic() + SETTLE_TIMEOUT_S
            while chunk.any_pending(chunk.handles) and time.monotonic() < deadline:
                time.sleep(0.001)
        self.metrics.count_chunk(chunk.num_writes, chunk.direct_bytes, chunk.gathered_bytes)
        return chunk.handles

    def count_direct(self, link: Link, pages: Pages) -> None:
        """Report pages that SGLang's own path sent for us."""
        writes = direct_writes(pages, link.entries)
        self.metrics.count_chunk(len(writes), int(writes[:, 2].sum()), 0)


class _Chunk:
    """The writes posted for one chunk so far."""

    def __init__(self, handoff: Handoff, link: Link, post: Post) -> None:
        self.handoff, self.link, self._post = handoff, link, post
        self.handles: list[Any] = []
        self.failed = False
        self.num_writes = self.direct_bytes = self.gathered_bytes = 0

    def post(self, writes: Writes, staged: bool = False) -> list[Any]:
        copy = self.link.copy(writes, self.handoff.staging_key if staged else None)
        handles = self._post(self.link.remote, [copy])
        self.handles += handles
        self.num_writes += len(writes)
        size = int(writes[:, 2].sum())
        if staged:
            self.gathered_bytes += size
        else:
            self.direct_bytes += size
        self.is_done(handles)
        return handles

    def is_done(self, handles: list[Any]) -> bool:
        status = self.handoff.transport.status_all(handles).status
        self.failed |= status is Status.FAILED
        return status is Status.DONE

    def any_pending(self, handles: list[Any]) -> bool:
        status = self.handoff.transport.status
        return any(status(handle).status is Status.PENDING for handle in handles)


class _Pipeline:
    """Moves a chunk's windows through staging, packing one while another is on the wire."""

    def __init__(self, chunk: _Chunk, staging: Staging, plan: Plan) -> None:
        self._chunk, self._staging, self._pages = chunk, staging, plan.gathered
        self._waiting = deque(staged_windows(plan.gathered, chunk.link.entries, staging.slot_bytes))
        self._packing: deque[tuple[int, Window]] = deque()
        self._on_wire: deque[tuple[int, list[Any]]] = deque()
        self._page_ids = staging.upload(plan.gathered.source)
        # Waiting longer than the gather saves would lose to zero-copy.
        self._patience_s = min(plan.saving_us / 1e6, MAX_STAGING_WAIT_S)

    def run(self) -> None:
        try:
            while not self._chunk.failed and (self._waiting or self._packing or self._on_wire):
                self._start_packs()
                if self._packing:
                    self._post_oldest_pack()
                elif self._on_wire:
                    time.sleep(0)
                while self._on_wire and self._chunk.is_done(self._on_wire[0][1]):
                    self._staging.slots.give_back(self._on_wire.popleft()[0])
        finally:
            self._return_slots()

    def _start_packs(self) -> None:
        while self._waiting and (held := len(self._packing) + len(self._on_wire)) < NUM_SLOTS:
            slot = self._staging.slots.take()
            if slot is None and held:
                return
            if slot is None and (slot := self._wait_for_slot()) is None:
                rows = self._waiting.popleft().rows
                self._chunk.post(unstaged_writes(self._pages, self._chunk.link.entries, rows))
                return
            window = self._waiting.popleft()
            self._packing.append((slot, window))
            self._staging.start_pack(slot, self._page_ids, window.rows)

    def _wait_for_slot(self) -> int | None:
        if self._patience_s <= 0:
            return None
        started = time.monotonic()
        slot = self._staging.slots.take(self._patience_s)
        self._chunk.handoff.metrics.count_staging_wait(time.monotonic() - started, slot is None)
        if slot is None:
            self._patience_s = 0.0
        return slot

    def _post_oldest_pack(self) -> None:
        slot, window = self._packing[0]
        self._staging.finish_pack(slot)
        window.writes[:, 0] += slot * self._staging.slot_bytes
        # Counted as on the wire first: a post that raises may have started its write.
        self._packing.popleft()
        handles: list[Any] = []
        self._on_wire.append((slot, handles))
        handles += self._chunk.post(window.writes, staged=True)

    def _return_slots(self) -> None:
        slots, chunk = self._staging.slots, self._chunk
        for slot, _ in self._packing:  # packs share a stream, so the next one follows this one
            slots.give_back(slot)
        for slot, handles in self._on_wire:
            if handles and chunk.is_done(handles):
                slots.give_back(slot)
            else:
                slots.quarantine(slot, partial(chunk.any_pending, handles))
