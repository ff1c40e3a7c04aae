from itertools import pairwise

import pytest
from hypothesis import given
from support.page_strategies import ALWAYS_GATHER, costs, page_pairs

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.pd.transfer.costs import Work
from sgl_dsv4_pools.pd.transfer.job import TransferJob
from sgl_dsv4_pools.pd.transfer.plan import (
    CostModel,
    Entries,
    PagePairs,
    WritePlan,
    batch_cuts,
    pages_of,
    plan_runs,
    runs_of,
)
from sgl_dsv4_pools.pd.transfer.writes import PackedStream

SIZES = [entry.page_bytes for entry in Layout.from_config("flash").kv_entries]
FLASH = Entries(range(0, 62 << 32, 1 << 32), range(0, 62 << 32, 1 << 32), SIZES)
GPU = CostModel(write_us=5, gather_us=150, pack_us_per_mb=0.6)


def plan_of(source, target, cost):
    return plan_runs(runs_of(PagePairs([*source], [*target])), SIZES, cost)


@given(page_pairs(), costs)
def test_no_plan_costs_more_than_all_zero_copy(pages, cost):
    plan, stock = plan_of(*pages, cost), WritePlan(runs_of(pages), [])
    assert Work.of(plan, SIZES).us(cost) <= Work.of(stock, SIZES).us(cost)
    assert pages_of(stock.direct) == pages


def test_long_runs_go_zero_copy_and_short_ones_are_gathered():
    source = [*range(2000, 2600), *range(1, 40, 2), *range(3000, 3700)]
    plan, job = plan_of(source, range(len(source)), GPU), TransferJob(None)
    assert pages_of(plan.gathered).source == list(range(1, 40, 2))
    job.add_direct(FLASH, pages_of(plan.direct), (0, 0))
    assert (job.num_writes, plan.writes_an_entry()) == (2 * 62, 3)


def test_pages_that_are_apart_on_decode_are_never_gathered():
    assert len(plan_of(range(50), range(0, 100, 2), ALWAYS_GATHER).direct) == 50


@pytest.mark.parametrize("num_pages", [2, 391, 3907])
@pytest.mark.parametrize("staging_bytes", [2 << 20, 32 << 20])
def test_a_bounded_buffer_adds_at_most_one_write_a_batch(num_pages, staging_bytes):
    stream, cuts = (
        PackedStream(FLASH, [*range(num_pages)]),
        batch_cuts(SIZES, num_pages, staging_bytes),
    )
    batches = [stream.writes(range(*rows), 0).lengths for rows in pairwise(cuts)]
    assert sum(map(len, batches)) < 62 + len(batches)
    assert len(batches) <= num_pages * sum(SIZES) // (staging_bytes - max(SIZES)) + 1
    assert max(map(sum, batches)) <= staging_bytes
