"""Sending one chunk of KV pages: long runs zero-copy, the rest through staging."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from sgl_dsv4_pools.pd.send import plan as planning
from sgl_dsv4_pools.pd.send.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.send.plan import (
    CostModel,
    Entries,
    PagePairs,
    StagedBatch,
    WritePlan,
    Writes,
)
from sgl_dsv4_pools.pd.send.staging import NUM_SLOTS, Staging

MAX_STAGING_WAIT_S = 0.05
# Even the shortest sleep outlasts a batch on NVLink, so poll without one at first.
_SPIN_S = 100e-6


class Progress(Enum):
    PENDING = auto()
    DONE = auto()
    FAILED = auto()


class Link(Protocol):
    """The way to one decode rank."""

    @property
    def entries(self) -> Entries: ...

    def post(self, writes: Writes, staged: bool) -> Sequence[object]:
        """Start `writes`, which read from staging or from the entries. Returns their handles."""

    def progress(self, handle: object) -> Progress: ...

    def has_ended(self, handle: object) -> bool:
        """Whether it can touch no more memory. One that has failed may still be running."""


class Sender(NamedTuple):
    """What the transfer threads of one rank share."""

    cost: CostModel
    metrics: HandoffMetrics
    staging: Staging | None = None
    # For a canary: whether to gather, whatever it costs, and who is told the bytes of each path.
    gathers: bool | None = None
    on_sent: Callable[[int, int], None] = lambda direct, gathered: None

    def plan(self, link: Link, pages: PagePairs) -> WritePlan:
        slot_bytes = self.staging.slot_bytes if self.staging else 0
        if self.gathers is not None:
            sides = (
                (planning.NO_PAGES, pages)
                if self.gathers and slot_bytes
                else (pages, planning.NO_PAGES)
            )
            return WritePlan(*sides, saving_us=MAX_STAGING_WAIT_S * 1e6)
        return planning.plan_pages(pages, link.entries.page_bytes, slot_bytes, self.cost)

    def send(self, link: Link, plan: WritePlan) -> list[object]:
        """Post the plan's writes, and return their handles.

        Writes from staging are done on return; zero-copy ones may still be pending. After a
        failure or an exception nothing more is posted or awaited, and any write may be running.
        """
        chunk = _Chunk(self, link)
        if len(plan.direct.source):
            chunk.is_done(chunk.post(planning.direct_writes(plan.direct, link.entries)))
        if self.staging and len(plan.gathered.source):
            _Pipeline(chunk, self.staging, plan).run()
        if not chunk.failed:
            page_bytes = int(link.entries.page_bytes.sum())
            gathered = len(plan.gathered.source) * page_bytes - chunk.unstaged_bytes
            direct = len(plan.direct.source) * page_bytes + chunk.unstaged_bytes
            self.metrics.count_chunk(chunk.num_writes, direct, gathered)
            self.on_sent(direct, gathered)
        return chunk.handles

    def count_direct(self, link: Link, pages: PagePairs) -> None:
        """Report pages that SGLang's own path sent for us."""
        writes = planning.direct_writes(pages, link.entries)
        self.metrics.count_chunk(len(writes), int(writes[:, 2].sum()), 0)
        self.on_sent(int(writes[:, 2].sum()), 0)


class _Chunk:
    """The writes posted for one chunk so far."""

    def __init__(self, sender: Sender, link: Link) -> None:
        self.sender, self.link = sender, link
        self.handles: list[object] = []
        self.failed = False
        self.num_writes = self.unstaged_bytes = 0

    def post(self, writes: Writes, staged: bool = False) -> list[object]:
        handles = list(self.link.post(writes, staged))
        self.handles += handles
        self.num_writes += len(writes)
        return handles

    def is_done(self, handles: list[object]) -> bool:
        """Also notes a failure."""
        done = True
        for handle in handles:
            progress = self.link.progress(handle)
            self.failed |= progress is Progress.FAILED
            done &= progress is Progress.DONE
        return done


class _Pipeline:
    """Moves a chunk's batches through staging, packing one while another is on the wire."""

    def __init__(self, chunk: _Chunk, staging: Staging, plan: WritePlan) -> None:
        self._chunk, self._staging, self._pages = chunk, staging, plan.gathered
        self._waiting = deque(
            planning.staged_batches(plan.gathered, chunk.link.entries, staging.slot_bytes)
        )
        self._packing: deque[tuple[int, StagedBatch]] = deque()
        self._on_wire: deque[tuple[int, list[object]]] = deque()
        # Waiting longer than the gather saves would lose to zero-copy.
        self._patience_s = min(plan.saving_us / 1e6, MAX_STAGING_WAIT_S)

    def run(self) -> None:
        try:
            while not self._chunk.failed and (self._waiting or self._packing or self._on_wire):
                self._start_packs()
                if self._packing:
                    self._post_oldest_pack()
                elif self._on_wire:
                    self._await_oldest_write()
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
                self._post_unstaged(self._waiting.popleft())
                return
            batch = self._waiting.popleft()
            self._packing.append((slot, batch))
            self._staging.start_pack(slot, self._pages.source, batch.rows)

    def _post_unstaged(self, batch: StagedBatch) -> None:
        writes = planning.unstaged_writes(self._pages, self._chunk.link.entries, batch.rows)
        self._chunk.unstaged_bytes += int(writes[:, 2].sum())
        self._chunk.is_done(self._chunk.post(writes))

    def _wait_for_slot(self) -> int | None:
        if self._patience_s <= 0:
            return None
        started = time.monotonic()
        slot = self._staging.slots.take(self._patience_s)
        self._chunk.sender.metrics.count_staging_wait(time.monotonic() - started, slot is None)
        if slot is None:
            self._patience_s = 0.0
        return slot

    def _post_oldest_pack(self) -> None:
        slot, batch = self._packing[0]
        self._staging.finish_pack(slot)
        batch.writes[:, 0] += slot * self._staging.slot_bytes
        # Counted as on the wire first: a post that raises may have started its write.
        self._packing.popleft()
        handles: list[object] = []
        self._on_wire.append((slot, handles))
        handles += self._chunk.post(batch.writes, staged=True)

    def _await_oldest_write(self) -> None:
        chunk, spin_until = self._chunk, time.monotonic() + _SPIN_S
        while not chunk.is_done(self._on_wire[0][1]) and not chunk.failed:
            if time.monotonic() > spin_until:
                time.sleep(0)

    def _return_slots(self) -> None:
        slots, chunk = self._staging.slots, self._chunk
        for slot, _ in self._packing:  # packs share a stream, so the next one follows this one
            slots.give_back(slot)
        for slot, handles in self._on_wire:
            if handles and chunk.is_done(handles):
                slots.give_back(slot)
            else:
                slots.hold(slot, [partial(chunk.link.has_ended, handle) for handle in handles])
