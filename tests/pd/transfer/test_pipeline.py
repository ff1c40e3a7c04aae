"""The pipeline and its compiled loop, over a wire that is as late as SGLang's contract allows."""

import ctypes
import math
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY
from sglang.srt.disaggregation.transport.base import Copy
from support.page_strategies import ALWAYS_GATHER, POOL_PAGES, costs, page_pairs

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.transfer import relay
from sgl_dsv4_pools.pd.transfer.costs import LinkCosts
from sgl_dsv4_pools.pd.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.transfer.mooncake import bounded_batches
from sgl_dsv4_pools.pd.transfer.pipeline import Link, PageGroup, Pipeline, TransferBatch
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs
from sgl_dsv4_pools.pd.transfer.relay import Outcome
from sgl_dsv4_pools.pd.transfer.staging import Staging

SCATTERED = PagePairs([*range(0, 40, 2)], [*range(20)])


class LateWire:
    """Reads a write's source only as it completes, so a slot reused too soon shows."""

    def __init__(self, polls, failing_write, max_writes):
        self.polls, self.failing_write, self.max_writes = polls, failing_write, max_writes
        self.handles, self.is_still_writing, self.most_on_wire = [], True, 0

    def run(self, job):
        first = len(self.handles)

        def post(step):
            step["batch"] = len(self.handles)
            self.handles.append({"rows": job.writes_of(step).tolist(), "polls": self.polls})
            on_wire = sum(not self.is_done(handle) for handle in self.handles[first:])
            self.most_on_wire = max(self.most_on_wire, on_wire)
            return Outcome.DONE

        def poll(step):
            handle = self.handles[step["batch"]]
            handle["polls"] -= 1
            if step["batch"] + 1 == self.failing_write:
                return Outcome.FAILED
            if handle["polls"] >= 0:
                return Outcome.PENDING
            for source, target, size in handle["rows"]:
                ctypes.memmove(target, source, size)
            handle["done"] = True
            return Outcome.DONE

        actor = relay.Actor(relay.in_python(post), relay.in_python(poll))
        relay.run(job.steps, job.pack, actor, math.inf, bool(self.max_writes))
        return [handle for handle in self.handles[first:] if not self.is_done(handle)]

    def is_done(self, handle):
        return "done" in handle


class Rig:
    def __init__(
        self,
        sizes,
        slot_bytes,
        cost=ALWAYS_GATHER,
        polls=3,
        failing_write=None,
        max_writes=None,
        pool_pages=POOL_PAGES,
    ):
        rng = np.random.default_rng(0)
        self.sources = [rng.integers(1, 256, (pool_pages, size), np.uint8) for size in sizes]
        self.targets = list(map(np.zeros_like, self.sources))
        regions = [Region(rows.ctypes.data, rows.nbytes, rows.shape[1]) for rows in self.sources]
        self.staging = Staging(regions, 2 * slot_bytes, torch.device("cpu"))
        self.wire = LateWire(polls, failing_write, max_writes)
        starts = ([rows.ctypes.data for rows in side] for side in (self.sources, self.targets))
        entries = Entries(*starts, sizes)
        self.link = Link(
            self.wire,
            entries,
            LinkCosts(cost),
            pool_pages,
            pack_table=self.staging.copier.table(entries.sources, sizes),
        )
        self.sender = Pipeline(HandoffMetrics({"rank": "test"}), self.staging)

    def send(self, pages):
        batch = TransferBatch(self.wire)
        batch.parts.append(PageGroup(self.link, pages, is_kv=True))
        return not self.sender.send(batch)

    def holds_exactly(self, pages):
        for source, target in zip(self.sources, self.targets, strict=True):
            expected = np.zeros_like(target)
            expected[pages.target] = source[pages.source]
            if not np.array_equal(target, expected):
                return False
        return True


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"sglang:dsv4_pools_{name}_total", {"rank": "test", **labels})


@given(
    pages=page_pairs(),
    sizes=st.lists(st.sampled_from([16, 48, 160]), min_size=1, max_size=5),
    slot_bytes=st.integers(160, 4000),
    cost=costs,
    polls=st.integers(0, 6),
    max_writes=st.none() | st.integers(1, 9),
    staging_is_busy=st.booleans(),
)
def test_any_plan_moves_exactly_the_asked_bytes(
    pages, sizes, slot_bytes, cost, polls, max_writes, staging_is_busy
):
    rig = Rig(sizes, slot_bytes, cost, polls, max_writes=max_writes)
    if staging_is_busy:
        rig.staging.turns.take()
    assert rig.send(pages)
    assert rig.holds_exactly(pages)
    written = sum(size for handle in rig.wire.handles for *_, size in handle["rows"])
    assert written == len(pages.source) * sum(sizes)
    assert rig.staging.turns.is_free is not staging_is_busy
    if max_writes:
        assert max(len(handle["rows"]) for handle in rig.wire.handles) <= max_writes
        assert rig.wire.most_on_wire == 1


def test_the_next_batch_is_posted_while_the_last_is_on_the_wire():
    rig = Rig([160, 48], 480, polls=10)
    assert rig.send(SCATTERED)
    assert rig.wire.most_on_wire == 2


def test_laying_out_a_job_never_gives_up_the_gil():
    rig, turns, is_done = Rig([16] * 62, 1 << 16, pool_pages=4000), [0], threading.Event()
    rig.wire.run = lambda job: []

    def take_every_chance():
        while not is_done.wait(1e-5):
            turns[0] += 1

    interval, rival = sys.getswitchinterval(), threading.Thread(target=take_every_chance)
    sys.setswitchinterval(100)
    rival.start()
    try:
        before = turns[0]
        for _ in range(20):
            assert rig.send(PagePairs([*range(0, 4000, 2)], [*range(2000)]))
        assert turns[0] == before
    finally:
        is_done.set()
        sys.setswitchinterval(interval)


def test_busy_staging_costs_one_short_wait_and_then_goes_zero_copy():
    rig = Rig([160, 48], 480)
    assert rig.staging.turns.take()
    waits, direct = (
        metric("staging_waits", outcome="zero_copy"),
        metric("handoff_bytes", path="direct"),
    )
    assert rig.send(SCATTERED)
    assert rig.holds_exactly(SCATTERED)
    assert metric("staging_waits", outcome="zero_copy") == waits + 1
    assert metric("handoff_bytes", path="direct") == direct + 20 * 208


@pytest.mark.parametrize("polls", [0, 3])
def test_a_failed_write_stops_the_chunk_and_leaves_the_staging_to_the_others(polls):
    rig = Rig([160, 48], 480, polls=polls, failing_write=3)
    assert not rig.send(SCATTERED)
    assert len(rig.wire.handles) <= 4
    assert rig.staging.turns.is_free
    assert rig.send(SCATTERED)
    assert rig.holds_exactly(SCATTERED)


def test_a_wire_that_raises_before_any_write_frees_the_staging():
    rig = Rig([160], 480)
    rig.wire.run = lambda job: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.send(SCATTERED)
    assert rig.staging.turns.is_free


def test_without_a_compiler_it_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert relay.library.__wrapped__() is None
    assert "Install a C++ compiler" in caplog.text


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 7))
def test_bounded_batches_keep_every_write(counts, limit):
    copies = [Copy(i, i, np.arange(3 * n).reshape(n, 3)) for i, n in enumerate(counts)]
    batches = list(bounded_batches(copies, limit))

    def writes(some):
        return [(copy.src, *row) for copy in some for row in copy.ranges.tolist()]

    assert [write for batch in batches for write in writes(batch)] == writes(copies)
    assert all(0 < len(writes(batch)) <= limit for batch in batches)
