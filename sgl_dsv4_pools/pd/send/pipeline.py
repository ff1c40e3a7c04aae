"""Sending one chunk of pages: by one kernel into a mapped pool, or else long runs zero-copy and
the rest through staging."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from sgl_dsv4_pools.pd.send import plan as planning
from sgl_dsv4_pools.pd.send import relay
from sgl_dsv4_pools.pd.send.costs import Choice, LinkCosts
from sgl_dsv4_pools.pd.send.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.send.plan import NO_PAGES, Entries, PagePairs, WritePlan, Writes
from sgl_dsv4_pools.pd.send.staging import Staging
from sgl_dsv4_pools.pd.send.turns import MAX_WAIT_S
from sgl_dsv4_pools.protocol.canary import DIRECT, GATHERED, MAPPED


class Job(NamedTuple):
    """Steps for the relay. Each has its own span of `writes`, in order."""

    steps: relay.Steps
    writes: Writes
    pack: relay.Actor
    waits: bool  # else it may return once all is posted

    def spans(self) -> list[slice]:
        ends = accumulate(self.steps["num_writes"].tolist(), initial=0)
        return [slice(*span) for span in pairwise(ends)]

    def writes_of(self, step: Any) -> Writes:
        first = (step["writes"] - self.writes.ctypes.data) // self.writes.strides[0]
        return self.writes[first : first + step["num_writes"]]


class Wire(Protocol):
    """A backend's way to one decode rank."""

    @property
    def max_writes(self) -> int | None:
        """In a step. With a limit, one step at a time is on the wire."""

    def run(self, job: Job) -> Sequence[object]:
        """Returns the handles of what it posted. It stops at a failure, and one of them then
        shows that. It raises only before any write has started.
        """

    def is_done(self, handle: object) -> bool: ...

    def has_ended(self, handle: object) -> bool:
        """Whether it can touch no more memory. One that has failed may still be running."""


class Link(NamedTuple):
    """From our KV entries, or those of one state component, to a decode rank's."""

    wire: Wire
    entries: Entries
    costs: LinkCosts
    held_pages: int  # by each of our entries
    # Copies the pages and returns True, unless the peer's pool is not mapped.
    copy: Callable[[PagePairs], bool] = lambda pages: False


class Sender(NamedTuple):
    """What the transfer threads of one rank share."""

    metrics: HandoffMetrics
    staging: Staging | None = None
    # For a canary: the path to take, whatever it costs, and who is told the bytes of each path.
    path: str | None = None
    on_sent: Callable[[Mapping[str, int]], None] = lambda bytes_by_path: None

    def copy(self, link: Link, pages: PagePairs) -> bool:
        """Whether the pages now lie in the peer's pool."""
        if is_copied := self.path in (None, MAPPED) and link.copy(pages):
            self._count(link, 1, {MAPPED: pages})
        return is_copied

    def choose(self, link: Link, pages: PagePairs) -> Choice:
        if not self.staging or self.path == DIRECT:
            return Choice(WritePlan(pages, NO_PAGES, 0.0))
        if self.path == GATHERED:
            return Choice(WritePlan(NO_PAGES, pages, MAX_WAIT_S * 1e6))
        return link.costs.choose(pages, link.entries.page_bytes)

    def send(self, link: Link, choice: Choice) -> Sequence[object]:
        """Post the writes, and return their handles.

        Those of a chunk that left no choice may still be pending. After a failure nothing more
        is posted or awaited, and any write may be running.
        """
        plan = choice.plan
        staging = self.staging if len(plan.gathered.source) else None
        if staging and not self._take_turn(staging, plan):
            both = map(np.concatenate, zip(plan.direct, plan.gathered, strict=True))
            return self.send(link, Choice(WritePlan(PagePairs(*both), NO_PAGES, 0.0)))
        began, handles = time.perf_counter(), ()
        try:
            job = job_of(plan, link, staging, waits=bool(staging or choice.work))
            handles = link.wire.run(job)  # type: ignore[assignment]
        finally:
            is_done = all(map(link.wire.is_done, handles))
            if staging:
                _end_turn(staging, link.wire, handles, is_done)
        if is_done or not job.waits:
            link.costs.observe(choice, (time.perf_counter() - began) * 1e6)
            self._count(link, len(job.writes), {DIRECT: plan.direct, GATHERED: plan.gathered})
        return handles

    def count_direct(self, link: Link, pages: PagePairs) -> None:
        """Report pages that SGLang's own path sent for us."""
        writes = planning.count_writes(WritePlan(pages, NO_PAGES, 0), len(link.entries.sources))
        self._count(link, writes, {DIRECT: pages})

    def _take_turn(self, staging: Staging, plan: WritePlan) -> bool:
        if staging.turns.take():
            return True
        began = time.monotonic()
        # Waiting longer than the gather saves would lose to zero-copy.
        served = staging.turns.take(plan.saving_us / 1e6)
        self.metrics.count_staging_wait(time.monotonic() - began, not served)
        return served

    def _count(self, link: Link, writes: int, pages: Mapping[str, PagePairs]) -> None:
        page_bytes = int(link.entries.page_bytes.sum())
        sent = {path: len(some.source) * page_bytes for path, some in pages.items()}
        self.metrics.count_chunk(writes, sent)
        self.on_sent(sent)


def send_state(link: Link, pages: PagePairs) -> Sequence[object]:
    """It is a page or two, so there is nothing to gather."""
    if link.copy(pages):
        return []
    return link.wire.run(job_of(WritePlan(pages, NO_PAGES, 0.0), link, None, waits=False))


def job_of(plan: WritePlan, link: Link, staging: Staging | None, waits: bool) -> Job:
    writes, pack = planning.direct_writes(plan.direct, link.entries), relay.NO_ACTOR
    most = link.wire.max_writes or 1 << 62
    # For each step: its fields from `after` to `event`, and its first write.
    rows = [(-1, 0, 0, 0, 0, first) for first in range(0, len(writes), most)]
    if staging:
        staged = planning.staged_batches(
            plan.gathered, link.entries, staging.slots, staging.slot_bytes
        )
        last_readers, offset = [-1, -1], len(writes)
        batches = zip(pairwise(staged.first_rows), pairwise(staged.first_writes), strict=True)
        for number, ((row, row_stop), (first, stop)) in enumerate(batches):
            slot = number % 2
            packing = (row, row_stop - row, staging.slots[slot], slot)
            rows.append((last_readers[slot], *packing, offset + first))
            rows += [(-1, 0, 0, 0, 0, offset + more) for more in range(first + most, stop, most)]
            last_readers[slot] = len(rows) - 1
        writes = np.concatenate((writes, staged.writes)) if offset else staged.writes
        pack = staging.copier.actor(staging.table, plan.gathered.source)
    address, stops = writes.ctypes.data, [*(row[-1] for row in rows[1:]), len(writes)]
    steps = [
        (0, 0, *packing, address + first * writes.strides[0], stop - first, 0)
        for (*packing, first), stop in zip(rows, stops, strict=False)
    ]
    return Job(np.array(steps, relay.STEP), writes, pack, waits)


def _end_turn(staging: Staging, wire: Wire, handles: Sequence[object], is_done: bool) -> None:
    if is_done:
        staging.turns.give_back()
    else:
        staging.copier.wait()
        staging.turns.hold([partial(wire.has_ended, handle) for handle in handles])
