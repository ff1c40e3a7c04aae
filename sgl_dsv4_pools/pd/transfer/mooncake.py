"""Mooncake writes whose end can be seen: SGLang's own, and the relay's."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from sglang.srt.disaggregation.mooncake.transport import MooncakeHandle, MooncakeTransport
from sglang.srt.disaggregation.transport.base import Copy, Result, Status

from sgl_dsv4_pools.compat.connectors import Key, MooncakeRemoteBuffers
from sgl_dsv4_pools.pd.deferred_release import OpenWrites
from sgl_dsv4_pools.pd.transfer import relay
from sgl_dsv4_pools.pd.transfer.job import Devices, TransferJob, Writes
from sgl_dsv4_pools.pd.transfer.mooncake_engine import (
    MooncakeBatch,
    RefusedBatch,
    engine_of,
    rdma_devices,
    uses_tcp,
)
from sgl_dsv4_pools.pd.transfer.relay import Outcome, Stage

logger = logging.getLogger(__name__)

# Over TCP Mooncake fails a write after these, though the kernel goes on delivering it.
_TCP_DEADLINES = ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC")
_A_YEAR_S = 365 * 86400


class ObservedMooncakeTransport(MooncakeTransport):
    """Each write returns once it is done or given up, as SGLang's does."""

    max_writes: int | None = None  # in one batch

    def __init__(self, *, engine: Any) -> None:
        super().__init__(engine=engine)
        self.shared, self.seen = engine, engine_of(engine)
        # Mooncake's own limits: a try for each card and one more, and a time that grows by bytes.
        self.tries = 1 if uses_tcp() else len(rdma_devices()) + 1
        timeout = os.environ.get("MC_TRANSFER_TIMEOUT", "")
        self._timeout_s = max(int(timeout), 5) if timeout.isdecimal() else 30
        if self.seen:
            os.environ |= dict.fromkeys(_TCP_DEADLINES, str(_A_YEAR_S))

    def to_peer(self, remote: MooncakeRemoteBuffers) -> "MooncakePeerTransport":
        return MooncakePeerTransport(self, remote)

    def write_all(
        self, remote: MooncakeRemoteBuffers, copies: Sequence[Copy]
    ) -> list[MooncakeHandle]:
        handles: list[MooncakeHandle] = []
        for batch in bounded_batches(copies, self.max_writes or sum(len(c.ranges) for c in copies)):
            handles += (
                [self.write_rows(remote.session_id, self._rows(remote, batch), self.tries)]
                if self.seen
                else super().write_all(remote, batch)
            )
            if self.status(handles[-1]).status is not Status.DONE:
                OpenWrites.of_this_thread().append(partial(has_ended, handles[-1]))
                break
        return handles

    def limit_s(self, size_bytes: int) -> float:
        return self._timeout_s + size_bytes / 1e9

    def write_rows(self, session: str, rows: Writes, tries: int) -> MooncakeBatch:
        assert self.seen
        deadline = time.monotonic() + self.limit_s(int(rows[:, 2].sum()))
        for _ in range(tries):
            if not (batch_id := self.seen.submit(session, *rows.T.tolist())):
                return self.refused_by_binding()
            batch = MooncakeBatch(self.seen, batch_id, len(rows))
            batch.wait(deadline)
            if batch.result.status is Status.DONE or time.monotonic() > deadline:
                break
        return batch

    def refused_by_binding(self) -> MooncakeBatch:
        """Mooncake's Python call gives no id then. Only TCP posts nothing before it refuses."""
        assert self.seen
        return RefusedBatch(self.seen, 0, 0, is_lost=not uses_tcp())

    def _rows(self, remote: MooncakeRemoteBuffers, copies: Sequence[Copy]) -> Writes:
        bases = [(self._registrations[copy.src][0], remote.bases[copy.dst], 0) for copy in copies]
        rows = np.concatenate([copy.ranges for copy in copies]).astype(np.int64)
        return rows + np.array(bases).repeat([len(copy.ranges) for copy in copies], 0)


def has_ended(handle: Any) -> bool:
    return (
        handle.has_ended()
        if isinstance(handle, MooncakeBatch)
        else handle.result.status is Status.DONE
    )


class MooncakePeerTransport:
    def __init__(self, transport: ObservedMooncakeTransport, remote: MooncakeRemoteBuffers) -> None:
        self._transport, self._remote, self._engine = transport, remote, transport.seen
        self._session, self.max_writes = remote.session_id, transport.max_writes
        self._context = self._engine.relay_context(self._session) if self._engine else 0

    def devices(self, source: Key, target: Key) -> Devices:
        return 0, 0  # Mooncake goes by the addresses

    def addresses(self, source: Key, target: Key) -> tuple[int, int]:
        return self._transport._registrations[source][0], self._remote.bases[target]

    @staticmethod
    def is_done(handle: Any) -> bool:
        return handle.result.status is Status.DONE

    def run(self, job: TransferJob) -> list[MooncakeHandle]:
        limit_s, stages = self._transport.limit_s(job.size_bytes), job.steps["stage"]
        while True:
            before = stages.tolist().count(Stage.ENDED)
            at = relay.run(job.steps, job.pack, self.actor(job), limit_s, bool(self.max_writes))
            if at == len(stages):
                return []
            if at is not None and not self.is_done(mended := self._mend(job, at, limit_s)):
                return self._give_up(job, [mended], mended.result)
            if at is None and stages.tolist().count(Stage.ENDED) == before:
                late = Result(Status.FAILED, f"the write had not ended after {limit_s:.0f} s")
                return self._give_up(job, [self._unposted(late)], late)

    def actor(self, job: TransferJob) -> relay.Actor:
        calls, engine = relay.library(), self._engine
        if engine and engine.relay_posts:
            return relay.Actor(calls.mooncake_post, calls.mooncake_poll, self._context)

        def post(step: Any) -> Outcome:
            columns = job.writes_of(step).T.tolist()
            if not engine:
                failed = self._transport.shared.batch_transfer_sync(self._session, *columns)
                return Outcome.FAILED if failed else Outcome.DONE
            step["batch"] = engine.submit(self._session, *columns)
            return Outcome.DONE if step["batch"] else Outcome.FAILED

        poll = calls.mooncake_poll if engine else calls.at_once
        return relay.Actor(relay.in_python(post), poll, self._context)

    def _mend(self, job: TransferJob, at: int, limit_s: float) -> MooncakeHandle:
        """Await a failed step's end, and try it again as Mooncake would."""
        step, engine, deadline = job.steps[at], self._engine, time.monotonic() + limit_s
        if not engine or step["stage"] < Stage.PACKED:
            return self._unposted(Result(Status.FAILED, relay.why_failed(step)))
        was_refused, ids = step["stage"] == Stage.PACKED, (step["batch"], step["num_writes"])
        if was_refused and not engine.relay_posts:
            return self._transport.refused_by_binding()
        if was_refused and step["code"] < 0:  # the peer's segment did not open: nothing was posted
            return self._unposted(Result(Status.FAILED, relay.why_failed(step)))
        batch = (RefusedBatch if was_refused else MooncakeBatch)(engine, *map(int, ids))
        batch.wait(deadline)
        # The relay's refusal may be of its own making, so Mooncake's Python call gets every try.
        tries = self._transport.tries if was_refused else self._transport.tries - 1
        if tries and not self.is_done(batch) and batch.has_ended() and time.monotonic() < deadline:
            batch = self._transport.write_rows(self._session, job.writes_of(step), tries)
        if was_refused and self.is_done(batch):  # as in a build between two releases
            logger.warning("dsv4-pools: Mooncake takes writes only through Python, which is slower")
            engine.relay_posts = False
        step["stage"] = Stage.ENDED
        return batch

    def _unposted(self, why: Result) -> MooncakeHandle:
        handle = MooncakeBatch(self._engine, 0, 0) if self._engine else MooncakeHandle(why)
        handle.result = why
        return handle

    def _give_up(
        self, job: TransferJob, handles: list[MooncakeHandle], why: Result
    ) -> list[MooncakeHandle]:
        if engine := self._engine:
            posted = job.steps[job.steps["stage"] == Stage.POSTED]
            handles += [
                MooncakeBatch(engine, int(s["batch"]), int(s["num_writes"])) for s in posted
            ]
        for handle in handles:
            handle.result = why
            OpenWrites.of_this_thread().append(partial(has_ended, handle))
        return handles


def bounded_batches(copies: Sequence[Copy], max_writes: int) -> Iterator[list[Copy]]:
    """The same writes, at most `max_writes` to a batch."""
    batch: list[Copy] = []
    room = max_writes
    for copy in copies:
        ranges = copy.ranges
        while len(ranges):
            taken, ranges = ranges[:room], ranges[room:]
            batch.append(Copy(src=copy.src, dst=copy.dst, ranges=taken))
            room -= len(taken)
            if not room:
                yield batch
                batch, room = [], max_writes
    if batch:
        yield batch
