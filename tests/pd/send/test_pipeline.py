"""The pipeline over a transport that is as late as SGLang's contract allows."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY
from sglang.srt.disaggregation.transport.base import Copy, Result, Status, Transport
from support.page_strategies import ALWAYS_GATHER, POOL_PAGES, costs, page_pairs

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.backends.mooncake_writes import bounded_batches
from sgl_dsv4_pools.pd.handoff import TransportLink
from sgl_dsv4_pools.pd.send.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.send.pipeline import Sender
from sgl_dsv4_pools.pd.send.plan import Entries, PagePairs
from sgl_dsv4_pools.pd.send.staging import NUM_SLOTS, Staging

SCATTERED = PagePairs(np.arange(20) * 2, np.arange(20))


class LateTransport(Transport):
    """Reads a write's source only as it completes, so a slot reused too soon shows."""

    register = deregister = close = None

    def __init__(self, memory, polls, failing_write):
        self.memory, self.polls, self.failing_write = memory, polls, failing_write
        self.handles, self.is_still_writing = [], True

    def write(self, remote, src, dst, ranges):
        self.handles.append({"copy": (src, dst, ranges.tolist()), "polls": self.polls})
        if len(self.handles) == self.failing_write:
            self.handles[-1]["result"] = Result(Status.FAILED, "cable pulled")
        return self.handles[-1]

    def has_ended(self, handle):
        return self.status(handle).status is Status.DONE or not self.is_still_writing

    def status(self, handle):
        handle["polls"] -= 1
        if handle["polls"] >= 0:
            return Result(Status.PENDING)
        if "result" not in handle:
            src, dst, ranges = handle["copy"]
            for source, target, size in ranges:
                self.memory[dst][target : target + size] = self.memory[src][source : source + size]
            handle["result"] = Result(Status.DONE)
        return handle["result"]


class Rig:
    def __init__(self, sizes, slot_bytes, cost=ALWAYS_GATHER, polls=3, failing_write=None):
        starts = np.cumsum([0, *sizes]) * POOL_PAGES
        source = np.random.default_rng(0).integers(1, 256, starts[-1], np.uint8)
        target = np.zeros_like(source)
        self.sources, self.targets = (
            [part.reshape(POOL_PAGES, -1) for part in np.split(side, starts[1:-1])]
            for side in (source, target)
        )
        regions = [Region(rows.ctypes.data, rows.nbytes, rows.shape[1]) for rows in self.sources]
        self.staging = Staging(regions, slot_bytes * NUM_SLOTS, torch.device("cpu"))
        memory = {"from": source, "to": target, "staging": self.staging.buffer.numpy()}
        self.transport = LateTransport(memory, polls, failing_write)
        entries = Entries(starts[:-1], starts[:-1], np.array(sizes))
        self.link = TransportLink(self.transport, None, entries, "from", "staging", "to")
        metrics = HandoffMetrics({"rank": "test"})
        self.sender = Sender(cost, metrics, self.staging)

    def send(self, pages):
        plan = self.sender.plan(self.link, pages)
        handles = self.sender.send(self.link, plan)
        while (status := self.transport.status_all(handles).status) is Status.PENDING:
            pass
        return status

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
    polls=st.integers(0, 4),
    busy_slots=st.integers(0, NUM_SLOTS),
)
def test_any_plan_moves_exactly_the_asked_bytes(pages, sizes, slot_bytes, cost, polls, busy_slots):
    rig = Rig(sizes, slot_bytes, cost, polls)
    for _ in range(busy_slots):
        rig.staging.slots.take()
    assert rig.send(pages) is Status.DONE
    assert rig.holds_exactly(pages)
    written = sum(size for handle in rig.transport.handles for *_, size in handle["copy"][2])
    assert written == len(pages.source) * sum(sizes)
    assert rig.staging.slots.num_free == NUM_SLOTS - busy_slots


def test_the_next_batch_is_packed_while_the_last_is_on_the_wire():
    rig, on_wire = Rig([160, 48], 480, polls=10), []
    pack = rig.staging.start_pack

    def noting_pack(*args):
        on_wire.append(sum("result" not in handle for handle in rig.transport.handles))
        pack(*args)

    rig.staging.start_pack = noting_pack
    assert rig.send(SCATTERED) is Status.DONE
    assert max(on_wire) == 1


def test_busy_staging_costs_one_short_wait_and_then_goes_zero_copy():
    rig = Rig([160, 48], 480)
    assert [rig.staging.slots.take() for _ in range(NUM_SLOTS)] == [0, 1]
    waits, direct = (
        metric("staging_waits", outcome="zero_copy"),
        metric("handoff_bytes", path="direct"),
    )
    assert rig.send(SCATTERED) is Status.DONE
    assert rig.holds_exactly(SCATTERED)
    assert metric("staging_waits", outcome="zero_copy") == waits + 1
    assert metric("handoff_bytes", path="direct") == direct + 20 * 208


@pytest.mark.parametrize("polls", [0, 3])
def test_a_failed_write_stops_the_chunk_and_keeps_its_slot_until_it_has_ended(polls):
    rig = Rig([160, 48], 480, polls=polls, failing_write=3)
    assert rig.send(SCATTERED) is Status.FAILED
    assert len(rig.transport.handles) <= 4
    for _ in range(10):
        rig.staging.slots.review()
    assert rig.staging.slots.num_free == NUM_SLOTS - 1
    assert rig.send(SCATTERED) is Status.DONE
    assert rig.holds_exactly(SCATTERED)
    rig.transport.is_still_writing = False
    rig.staging.slots.review()
    assert rig.staging.slots.num_free == NUM_SLOTS


def test_a_pack_that_raises_leaks_no_slot_and_waits_for_no_write():
    rig = Rig([160], 480, polls=math.inf)
    with pytest.raises(IndexError):  # the last page goes zero-copy first
        rig.send(PagePairs(np.r_[SCATTERED.source + POOL_PAGES, 0], np.r_[SCATTERED.target, 40]))
    assert ["result" in handle for handle in rig.transport.handles] == [False]
    assert rig.staging.slots.num_free == NUM_SLOTS


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 7))
def test_bounded_batches_keep_every_write(counts, limit):
    copies = [Copy(i, i, np.arange(3 * n).reshape(n, 3)) for i, n in enumerate(counts)]
    batches = list(bounded_batches(copies, limit))

    def writes(some):
        return [(copy.src, *row) for copy in some for row in copy.ranges.tolist()]

    assert [write for batch in batches for write in writes(batch)] == writes(copies)
    assert all(0 < len(writes(batch)) <= limit for batch in batches)
