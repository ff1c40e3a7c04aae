import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools import CacheOptions, ConfigError, Layout
from sgl_dsv4_pools.geometry.host_budget import (
    GB,
    HostPlan,
    HostRank,
    HostRequest,
    pinning_bytes,
    plan_host,
    usable_bytes,
)
from sgl_dsv4_pools.geometry.model import V41_FLASH

TIB = 1 << 40
FLASH = HostRank.of(Layout.from_config("flash"), device_pages=8192, device_swa_pages=819)
NODE = [replace(FLASH, sharers=8, limit_bytes=int(1.83 * TIB), free_bytes=int(1.7 * TIB))] * 8

ranks = st.builds(
    lambda model, drafts, **facts: HostRank.of(
        Layout.from_config(model, CacheOptions(draft_tokens=drafts)), **facts
    ),
    st.sampled_from(["flash", "pro"]),
    st.sampled_from([0, 4]),
    device_pages=st.integers(64, 40000),
    device_swa_pages=st.integers(4, 64),
    sharers=st.sampled_from([1, 2, 8]),
)
shares = st.none() | st.floats(0.01, 0.5)


@given(ranks, st.integers(2, 2000), shares, st.booleans())
def test_a_size_is_spent_to_within_1_percent_and_never_passed(rank, size_gb, share, stock):
    plan = plan_host(HostRequest(size_gb=size_gb, swa_fraction=share, stock_pools=stock), [rank])
    budget = size_gb * GB * rank.sharers
    assert 0.99 * budget <= rank.pool_bytes(plan) <= rank.region_bytes(plan) <= budget


@given(st.lists(ranks, min_size=2, max_size=4), st.integers(2, 500))
def test_unlike_ranks_get_one_plan_that_fits_each(unlike, size_gb):
    plan = plan_host(HostRequest(size_gb=size_gb), unlike)
    assert all(rank.region_bytes(plan) <= size_gb * GB * rank.sharers for rank in unlike)


@given(ranks, st.floats(0.5, 16), shares)
def test_a_ratio_is_host_tokens_over_device_tokens(rank, ratio, share):
    plan = plan_host(HostRequest(ratio=ratio, swa_fraction=share), [rank])
    assert plan.pages == int(rank.device_pages * ratio)


@given(ranks, st.integers(1, 400), st.booleans(), st.sampled_from([1e-4, 1e3]))
def test_the_value_that_a_refusal_offers_works(rank, free_gb, by_size, scale):
    node = [replace(rank, free_bytes=free_gb * GB * rank.sharers)] * rank.sharers
    request = HostRequest(size_gb=scale) if by_size else HostRequest(ratio=scale * 100 / 200)
    try:
        plan_host(request, node)
    except ConfigError as error:
        flag, value = re.search(r"Use --hicache-(\w+) ([\d.]+)", str(error)).groups()
        offered = HostRequest(**{"size_gb" if flag == "size" else "ratio": float(value)})
        assert plan_host(offered, node).pages >= 32


@pytest.mark.parametrize(("trims", "share"), [(False, 0.1), (True, 0.052)])
def test_swa_pages_take_their_share(trims, share):
    node = NODE if trims else [rank.untrimmed for rank in NODE]
    plan = plan_host(HostRequest(size_gb=160, memory_fraction=0.8, swa_fraction=share), node)
    assert plan.swa_pages * node[0].swa_page_bytes == pytest.approx(share * 1280 * GB, rel=0.001)
    assert plan.reserved_swa_pages == plan.swa_pages > 15_600
    assert plan.tokens > 288_000_000


@given(ranks, st.floats(0.5, 16))
def test_a_ratio_gives_no_fewer_pages_or_swa_pages_than_stock(rank, ratio):
    ours = plan_host(HostRequest(ratio=ratio), [rank])
    stock = plan_host(HostRequest(ratio=ratio, stock_pools=True), [rank.untrimmed])
    assert ours.pages >= stock.pages
    assert min(ours.reserved_swa_pages, ours.swa_pages) >= stock.swa_pages


@pytest.mark.parametrize("swa_pages", [163, 819])
def test_a_ratio_takes_stocks_bytes_and_has_more_swa_pages_in_them(swa_pages):
    rank = replace(FLASH, device_swa_pages=swa_pages)
    ours = plan_host(HostRequest(ratio=2), [rank])
    stock = plan_host(HostRequest(ratio=2, stock_pools=True), [rank.untrimmed])
    assert 0.999 < rank.pool_bytes(ours) / rank.untrimmed.pool_bytes(stock) <= 1
    assert ours.swa_pages > 1.5 * stock.swa_pages == 1.5 * ours.reserved_swa_pages


@pytest.mark.parametrize("kv_layout", ["v4", "v41", "v41_new", "uniform_fp8"])
def test_trimming_nearly_doubles_the_swa_pages_of_v41_with_dspark(kv_layout):
    layout = Layout(V41_FLASH, CacheOptions(kv_layout=kv_layout, draft_tokens=6))
    rank = HostRank.of(layout, device_pages=8192, device_swa_pages=819)
    plans = (plan_host(HostRequest(size_gb=100), [each]) for each in (rank, rank.untrimmed))
    trimmed, whole = (plan.blocks // plan.swa_page_blocks for plan in plans)
    assert trimmed > 1.8 * whole


@pytest.mark.parametrize(
    "request_", [HostRequest(size_gb=8), HostRequest(ratio=2, swa_fraction=0.5)]
)
def test_without_swa_pages_all_of_the_tier_is_for_kv_pages(request_):
    rank = HostRank.of(Layout(V41_FLASH), device_pages=8192, device_swa_pages=0)
    plan = plan_host(request_, [rank])
    assert (plan.swa_pages, rank.areas(plan)) == (0, [(0, plan.pages, 417_920)])
    assert plan.pages == (19_138 if request_.size_gb else 16_384)


@given(ranks, st.integers(2, 2000))
def test_a_size_reserves_the_swa_pages_that_stock_has_in_as_many_bytes(rank, size_gb):
    ours = plan_host(HostRequest(size_gb=size_gb), [rank])
    alone = replace(rank.untrimmed, sharers=1)
    stock = plan_host(HostRequest(size_gb=size_gb, stock_pools=True), [alone])
    assert ours.reserved_swa_pages == max(stock.swa_pages, ours.swa_pages)


@given(ranks)
def test_one_pool_pads_pages_and_swa_pages_little(rank):
    page, swa_page = rank.item_bytes(plan_host(HostRequest(size_gb=8), [rank]))
    assert 1 <= page / rank.page_bytes < 1.07
    assert 1 <= swa_page / rank.swa_page_bytes < 1.07


def test_pinning_takes_2_mib_of_each_gpu_for_a_gib():
    assert pinning_bytes(HostRequest(size_gb=160), 8, 20 * GB) == 2.5 * GB
    assert pinning_bytes(HostRequest(size_gb=160), 8, 20 * GB, exchanges=True) == 2.5 * GB / 8
    assert pinning_bytes(HostRequest(ratio=4), 8, 32 << 30) == 256 << 20


def test_the_fraction_bounds_a_size_only_when_given():
    assert plan_host(HostRequest(size_gb=220), NODE)
    wanted = r"0\.8 of 2,012\.11 GB over 8 ranks allows 201\.21 GB\. Use --hicache-size 201 or less"
    with pytest.raises(ConfigError, match=wanted):
        plan_host(HostRequest(size_gb=220, memory_fraction=0.8), NODE)


def test_the_default_ratio_is_lowered_to_fit():
    assert plan_host(HostRequest(), NODE).pages == 2 * FLASH.device_pages
    small = replace(FLASH, limit_bytes=10 * GB, free_bytes=usable_bytes(9 * GB, 10 * GB))
    for request, allowed in ((HostRequest(), 6.4 * GB), (HostRequest(memory_fraction=0.2), 2 * GB)):
        assert 0.99 * allowed <= small.region_bytes(plan_host(request, [small])) <= allowed
    replicas = plan_host(HostRequest(memory_fraction=0.2), [replace(small, replicas=2)])
    assert small.region_bytes(replicas) <= GB


def test_replicas_cannot_each_claim_the_free_memory():
    rank = replace(FLASH, limit_bytes=2012 * GB, free_bytes=1950 * GB, replicas=4, sharers=2)
    with pytest.raises(ConfigError, match="--hicache-size 250 or less"):
        plan_host(HostRequest(size_gb=400), [rank] * 2)


@pytest.mark.parametrize(
    ("request_", "free_gb", "message"),
    [
        (HostRequest(size_gb=-1), 10, "must be 0 or more"),
        (HostRequest(ratio=0), 10, "must be above 0"),
        (HostRequest(ratio=float("nan")), 10, "must be above 0"),
        (HostRequest(ratio=0.001), 10, r"holds 2,048 tokens .* --hicache-ratio 0\.004 or more"),
        (HostRequest(), 0.05, "the smallest useful host tier takes 50.3 MB"),
    ],
)
def test_refusals(request_, free_gb, message):
    with pytest.raises(ConfigError, match=message):
        plan_host(request_, [replace(FLASH, free_bytes=int(free_gb * GB))])


@pytest.mark.parametrize("plan", [HostPlan(1000, 7, 8), HostPlan(1001, 3), HostPlan(3, 1)])
def test_a_share_covers_the_counters_and_its_own_blocks_and_little_else(plan):
    rank = HostRank(
        page_bytes=1_000_000,
        swa_page_bytes=7_900_000,
        device_pages=1,
        device_swa_pages=1,
        sharers=4,
    )
    for share in range(4):
        spans = rank.share_of(plan, share)
        assert all(a.stop <= b.start for a, b in pairwise(spans))
        assert spans[0].start == 0
        assert spans[-1].stop <= rank.region_bytes(plan)
        for start, blocks, size in rank.areas(plan):
            for block in range(blocks):
                if block // -(-blocks // 4) == share:
                    for at in (start + block * size, start + (block + 1) * size - 1):
                        assert any(at in span for span in spans)
        assert sum(map(len, spans)) < rank.region_bytes(plan) / 4 + 20e6
