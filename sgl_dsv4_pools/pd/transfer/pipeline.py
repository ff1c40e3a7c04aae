"""Sending a chunk's pages, with the state and metadata of a last one, as one job: by a kernel into
a mapped pool, or else long runs zero-copy and the rest through staging."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

import torch

from sgl_dsv4_pools.pd.transfer.copier import Copier
from sgl_dsv4_pools.pd.transfer.costs import Choice, LinkCosts, OtherWrites
from sgl_dsv4_pools.pd.transfer.job import PeerTransport, RangeCopy, TransferJob
from sgl_dsv4_pools.pd.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs, WritePlan, pages_of, runs_of
from sgl_dsv4_pools.pd.transfer.staging import Staging
from sgl_dsv4_pools.pd.transfer.turns import MAX_WAIT_S
from sgl_dsv4_pools.pd.transfer.writes import Devices
from sgl_dsv4_pools.protocol.canary import DIRECT, GATHERED, MAPPED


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


class TransferBatch:
    """For one decode rank."""

    def __init__(self, transport: PeerTransport) -> None:
        self.transport, self.parts = transport, list[PageGroup]()
        self.copies: list[RangeCopy] = []  # as SGLang describes them


class Pipeline(NamedTuple):
    """What the transfer threads of one rank share."""

    metrics: HandoffMetrics
    staging: Staging | None = None
    # For a canary: the path to take, whatever it costs, and who is told the bytes of each path.
    path: str | None = None
    on_sent: Callable[[Mapping[str, int]], None] = lambda bytes_by_path: None

    def send(self, batch: TransferBatch) -> Sequence[object]:
        """Returns as `TransferJob.run` does."""
        job = TransferJob(batch.transport)
        parts = [part for part in batch.parts if part.pages.source]
        with ExitStack() as borrowed:
            unmapped = self._add_mapped(job, parts, borrowed)
            job.add_sglang_copies(batch.copies)
            for part in unmapped:
                if not part.is_kv:
                    job.add_direct(part.link.entries, part.pages, part.link.devices)
            by_transport = [part for part in unmapped if part.is_kv]
            unfinished = () if by_transport else job.run()
            for kv in by_transport:  # two, where either side is sharded
                unfinished = unfinished or self._send_with_kv(job, kv)
                job = TransferJob(batch.transport)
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
                pages = pages_of(plan.direct) if staging else kv.pages
                job.add_direct(link.entries, pages, link.devices)
            if staging:
                pages = pages_of(plan.gathered) if plan.direct else kv.pages
                job.add_gathered(link.entries, link.pack_table, pages, link.devices, staging)
            unfinished += job.run()
        finally:
            # A failed write may go on reading, but only into pages whose request has failed.
            if staging:
                staging.turns.give_back()
        if not unfinished:
            link.costs.observe(choice, (time.perf_counter() - began) * 1e6)
            writes = job.num_writes - beside.writes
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
