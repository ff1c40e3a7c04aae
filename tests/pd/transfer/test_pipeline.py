"""The pipeline and its loop, over a wire that is as late as SGLang's contract allows."""

import ctypes
import itertools
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY
from support.page_strategies import ALWAYS_GATHER, POOL_PAGES, costs, page_pairs

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.transfer.costs import LinkCosts
from sgl_dsv4_pools.pd.transfer.job import WriteFailed
from sgl_dsv4_pools.pd.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.transfer.pipeline import Link, PageGroup, Pipeline, TransferBatch
from sgl_dsv4_pools.pd.transfer.plan import Entries, PagePairs
from sgl_dsv4_pools.pd.transfer.staging import Staging

SCATTERED = PagePairs([*range(0, 40, 2)], [*range(20)])


class LateWire:
    """Reads a write's source only as it completes, so staging reused too soon shows."""

    def __init__(self, polls, failing_write, max_writes):
        self.polls, self.failing_write, self.max_writes = polls, failing_write, max_writes
        self.handles, self.most_on_wire = [], 0

    def post(self, writes, devices, job_bytes):
        rows, number = list(zip(*writes, strict=True)), len(self.handles) + 1
        self.handles.append({"rows": rows, "polls": self.polls, "number": number})
        on_wire = sum("done" not in handle for handle in self.handles)
        self.most_on_wire = max(self.most_on_wire, on_wire)
        return self.handles[-1]

    def is_done(self, handle):
        handle["polls"] -= 1
        if handle["number"] == self.failing_write:
            raise WriteFailed("cable pulled")
        if handle["polls"] >= 0:
            return False
        for source, target, size in handle["rows"]:
            ctypes.memmove(target, source, size)
        handle["done"] = True
        return True

    def keep_waiting(self, waited_s):
        return True

    def give_up(self, handles, reason):
        assert handles == [handle for handle in self.handles if "done" not in handle]
        return handles


class Rig:
    def __init__(
        self,
        sizes,
        staging_bytes,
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
        self.staging = Staging(regions, staging_bytes, torch.device("cpu"))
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
    staging_bytes=st.integers(160, 4000),
    cost=costs,
    polls=st.integers(0, 6),
    max_writes=st.none() | st.integers(1, 9),
    staging_is_busy=st.booleans(),
)
def test_any_plan_moves_exactly_the_asked_bytes(
    pages, sizes, staging_bytes, cost, polls, max_writes, staging_is_busy
):
    rig = Rig(sizes, staging_bytes, cost, polls, max_writes=max_writes)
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


def test_a_chunk_takes_one_batch_for_each_fill_of_the_staging_buffer():
    rig = Rig([160, 48], 2240, pool_pages=64)
    runs = PagePairs([*range(0, 40, 2), *range(41, 61)], [*range(20), *range(30, 50)])
    assert rig.send(runs)
    assert rig.holds_exactly(runs)
    assert [len(handle["rows"]) for handle in rig.wire.handles] == [3, 2]


def test_laying_out_a_job_never_gives_up_the_gil():
    rig, turns, is_done = Rig([16] * 62, 1 << 16, pool_pages=4000), [0], threading.Event()
    rig.wire.is_done = lambda handle: True
    rig.staging.copier.start = lambda *_: None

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
    rig.wire.post = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.send(SCATTERED)
    assert rig.staging.turns.is_free


def test_a_pack_that_raises_frees_the_staging_with_no_write_running():
    rig = Rig([160, 48], 480, polls=3)
    start, packs = rig.staging.copier.start, itertools.count()
    rig.staging.copier.start = lambda *pack: start(*pack) if next(packs) < 2 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.send(SCATTERED)
    assert ["done" in handle for handle in rig.wire.handles] == [True, True]
    assert rig.staging.turns.is_free


def test_any_error_beside_a_running_write_hands_that_write_over():
    rig = Rig([160, 48], 480, polls=3)
    rig.wire.keep_waiting = lambda _: 1 / 0
    assert not rig.send(SCATTERED)  # so decode holds the pages until the write has ended
    assert ["done" in handle for handle in rig.wire.handles] == [False]
