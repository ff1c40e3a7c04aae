import numpy as np
import pytest
from hypothesis import given
from support.page_strategies import ALWAYS_GATHER, costs, page_pairs

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.pd.send.plan import (
    NO_PAGES,
    CostModel,
    Entries,
    PagePairs,
    WritePlan,
    direct_writes,
    plan_pages,
    staged_batches,
)

SIZES = np.array([entry.page_bytes for entry in Layout.from_config("flash").kv_entries])
FLASH = Entries(np.arange(62) << 32, np.arange(62) << 32, SIZES)
GPU = CostModel(write_us=5, gather_us=150, pack_us_per_mb=0.6)
SLOT = 32 << 20


def modelled_us(plan, cost):
    gathered = plan.gathered.target
    joined_runs = np.count_nonzero(np.diff(gathered) != 1) + bool(len(gathered))
    writes = len(direct_writes(plan.direct, FLASH)) + 62 * joined_runs
    size = len(gathered) * SIZES.sum()
    packing = size * cost.pack_us_per_mb / 1e6 + bool(size) * cost.gather_us
    return writes * cost.write_us + packing


@given(page_pairs(), costs)
def test_no_plan_costs_more_than_all_zero_copy(pages, cost):
    plan, stock = plan_pages(pages, SIZES, cost), WritePlan(pages, NO_PAGES, 0)
    assert modelled_us(plan, cost) <= modelled_us(stock, cost)


def test_long_runs_go_zero_copy_and_short_ones_are_gathered():
    source = np.r_[2000:2600, 1:40:2, 3000:3700]
    plan = plan_pages(PagePairs(source, np.arange(len(source))), SIZES, GPU)
    assert plan.gathered.source.tolist() == list(range(1, 40, 2))
    assert len(direct_writes(plan.direct, FLASH)) == 2 * 62


def test_pages_that_are_apart_on_decode_are_never_gathered():
    plan = plan_pages(PagePairs(np.arange(50), np.arange(50) * 2), SIZES, ALWAYS_GATHER)
    assert len(plan.direct.source) == 50


@pytest.mark.parametrize("num_pages", [2, 391, 3907])
@pytest.mark.parametrize("slot_bytes", [2 << 20, SLOT])
def test_a_bounded_buffer_adds_at_most_one_write_a_batch(num_pages, slot_bytes):
    pages = PagePairs(np.arange(num_pages) * 2, np.arange(num_pages))
    staged = staged_batches(pages, FLASH, (0, slot_bytes), slot_bytes)
    batches = np.split(staged.writes, staged.first_writes[1:-1])
    assert len(staged.writes) < 62 + len(batches)
    assert len(batches) <= num_pages * SIZES.sum() // (slot_bytes - SIZES.max()) + 1
    assert all(batch[:, 2].sum() <= slot_bytes for batch in batches)
