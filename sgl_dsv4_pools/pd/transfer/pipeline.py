"""Sending a chunk's pages, with the state and metadata of a last one, as one job: by a kernel into
a mapped pool, or else long runs zero-copy and the rest through staging."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

import torch

from sgl_dsv4_pools.pd.transfer.copier import Copier
from sgl_dsv4_pools.pd.transfer.costs import Choice, LinkCosts, OtherWrites
from sgl_dsv4_pools.pd.transfer.job import Devices, TransferJob
from sgl_dsv4_pools.pd.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs, WritePlan, pages_of, runs_of
from sgl_dsv4_pools.pd.transfer.staging import Staging
from sgl_dsv4_pools.pd.transfer.turns import MAX_WAIT_S
from sgl_dsv4_pools.protocol.canary import DIRECT, GATHERED, MAPPED


class PeerTransport(Protocol):
    """A backend's way to one decode rank. `source` and `target` are keys of buffers."""

    @property
    def max_writes(self) -> int | None:
        """In a step. With a limit, one step at a time is on the transport."""

    def devices(self, source: object, target: object) -> Devices: ...
    def addresses(self, source: object, target: object) -> tuple[int, int]: ...

    def run(self, job: TransferJob) -> Sequence[object]:
        """Returns nothing once all has landed. At a failure it stops, and returns failed handles
        for whatever may still be running. It raises only if nothing is.
        """


class MappedEntries(Protocol):
    @property
    def pool(self) -> object: ...
    @property
    def table(self) -> torch.Tensor: ...
    def covers(self, pages: PagePairs) -> bool: ...
    def borrow(self) -> AbstractContextManager[Copier | None]: ...


class Link(NamedTuple):
    """From our KV entries, or those of one state component, to a decode rank's."""

    transport: PeerTransport
    entries: Entries
    costs: LinkCosts
    held_pages: int  # by each of our entries
    devices: Devices = (0, 0)
    mapping: MappedEntries | None = None
    pack_table: torch.Tensor | None = None  # of our entries, for the staging's copier


class PageGroup(NamedTuple):
    link: Link
    pages: PagePairs
    is_kv: bool = False  # state is a page or two, with nothing to gather
    send_direct: Callable[[PagePairs], None] | None = None  # in place of our zero-copy writes


class TransferBatch:
    """For one decode rank."""

    def __init__(self, transport: PeerTransport) -> None:
        self.transport, self.parts = transport, list[PageGroup]()
        self.rows: dict[Devices, list[list[int]]] = {}

    def add_copies(self, copies: Iterable[Any]) -> None:
        """SGLang's `Copy`s."""
        for copy in copies:
            ours, theirs = self.transport.addresses(copy.src, copy.dst)
            rows = self.rows.setdefault(self.transport.devices(copy.src, copy.dst), [])
            rows += ([ours + a, theirs + b, size] for a, b, size in copy.ranges.tolist())


class Pipeline(NamedTuple):
    """What the transfer threads of one rank share."""

    metrics: HandoffMetrics
    staging: Staging | None = None
    # For a canary: the path to take, whatever it costs, and who is told the bytes of each path.
    path: str | None = None
    on_sent: Callable[[Mapping[str, int]], None] = lambda bytes_by_path: None

    def send(self, batch: TransferBatch) -> Sequence[object]:
        """Returns as `PeerTransport.run` does."""
        job, parts = (
            TransferJob(batch.transport.max_writes),
            [p for p in batch.parts if p.pages.source],
        )
        with ExitStack() as borrowed:
            unmapped = self._add_mapped(job, parts, borrowed)
            for devices, rows in batch.rows.items():
                job.add_rows(rows, devices)
            for part in unmapped:
                if not part.is_kv:
                    _add_direct(job, part, part.pages)
            by_transport = [part for part in unmapped if part.is_kv]
            unfinished = () if by_transport else _run(job, batch.transport)
            for kv in by_transport:  # two, where either side is sharded
                unfinished = unfinished or self._send_with_kv(job, kv)
                job = TransferJob(batch.transport.max_writes)
            for part in () if unfinished else parts:
                if part.is_kv and not any(part is kv for kv in by_transport):
                    self._count(part.link, 1, {MAPPED: len(part.pages.source)})
            return unfinished

    def _add_mapped(
        self, job: TransferJob, parts: list[PageGroup], borrowed: ExitStack
    ) -> list[PageGroup]:
        """Returns the others."""
        first = parts[0].link.mapping if parts and self.path in (None, MAPPED) else None
        if not (first and (copier := borrowed.enter_context(first.borrow()))):
            return parts
        others = []
        for part in parts:
            mapping = part.link.mapping
            if mapping and mapping.pool is first.pool and mapping.covers(part.pages):
                job.add_copy(copier, mapping.table, part.pages)
            else:
                others.append(part)
        return others

    def _send_with_kv(self, job: TransferJob, kv: PageGroup) -> Sequence[object]:
        link, beside = kv.link, OtherWrites(job.num_writes, job.size_bytes)
        choice = self._choose(link, kv.pages, beside)
        staging = self.staging if choice.plan.gathered else None
        if staging and not self._take_turn(staging, choice.plan):
            staging, choice = None, Choice(WritePlan(runs_of(kv.pages), []))
        plan, began, unfinished = choice.plan, time.perf_counter(), list[object]()
        try:
            if plan.direct:
                _add_direct(job, kv, pages_of(plan.direct) if staging else kv.pages)
            if staging:
                pages = pages_of(plan.gathered) if plan.direct else kv.pages
                job.add_gathered(link.entries, link.pack_table, pages, link.devices, staging)
            unfinished += _run(job, link.transport)
        finally:
            # A failed write may go on reading, but only into pages whose request has failed.
            if staging:
                staging.turns.give_back()
        if not unfinished:
            link.costs.observe(choice, (time.perf_counter() - began) * 1e6)
            writes = job.num_writes - beside.writes
            if kv.send_direct:  # SGLang posted those, so the job has not counted them
                writes += len(plan.direct) * len(link.entries.page_bytes)
            self._count(
                link, writes, dict(zip((DIRECT, GATHERED), plan.page_counts(), strict=True))
            )
        return unfinished

    def _choose(self, link: Link, pages: PagePairs, beside: OtherWrites) -> Choice:
        runs = runs_of(pages)
        if not self.staging or self.path == DIRECT:
            return Choice(WritePlan(runs, []))
        if self.path == GATHERED:
            return Choice(WritePlan([], runs, MAX_WAIT_S * 1e6))
        return link.costs.choose(runs, link.entries.page_bytes, beside)

    def _take_turn(self, staging: Staging, plan: WritePlan) -> bool:
        if staging.turns.take():
            return True
        began = time.monotonic()
        # Waiting longer than the gather saves would lose to zero-copy.
        served = staging.turns.take(plan.saving_us / 1e6)
        self.metrics.count_staging_wait(time.monotonic() - began, not served)
        return served

    def _count(self, link: Link, writes: int, pages_by_path: Mapping[str, int]) -> None:
        page_bytes = sum(link.entries.page_bytes)
        sent = {path: pages * page_bytes for path, pages in pages_by_path.items()}
        self.metrics.count_chunk(writes, sent)
        self.on_sent(sent)


def _add_direct(job: TransferJob, part: PageGroup, pages: PagePairs) -> None:
    if part.send_direct:
        part.send_direct(pages)
    else:
        job.add_direct(part.link.entries, pages, part.link.devices)


def _run(job: TransferJob, transport: PeerTransport) -> Sequence[object]:
    unfinished = None
    try:
        unfinished = transport.run(job) if len(job.steps) else []
    finally:
        if unfinished is None or unfinished:
            job.await_packs()
    return unfinished
