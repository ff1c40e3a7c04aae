import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools import physical_page_count
from sgl_dsv4_pools.geometry.pages import addressed_page_count

RATIOS = st.sampled_from([1, 2, 4, 128])


@pytest.mark.parametrize(
    ("size", "physical", "logical", "pages"),
    [
        (2048, 64, 256, 36),
        (64, 2, 256, 160),
        (8192, 256, 256, 33),
        (8192, 64, 256, 132),
        (8193, 256, 256, 34),
        (2047, 64, 256, 36),
        (0, 64, 256, 4),
    ],
)
def test_page_counts(size, physical, logical, pages):
    assert physical_page_count(size, physical, logical) == pages


@given(st.integers(0, 10**18), st.integers(1, 512), st.integers(1, 512))
def test_count_is_the_least_that_covers_the_reserved_page(size, physical, logical):
    pages = physical_page_count(size, physical, logical)
    assert (pages - 1) * physical < size + logical <= pages * physical


@given(st.integers(0, 10**7), RATIOS)
def test_every_ratio_holds_every_addressed_page(tokens, ratio):
    slots_a_page = 256 // ratio
    highest_token = (tokens // 256 + 1) * 256 - 1
    pages = physical_page_count(tokens // ratio, slots_a_page, 256)
    assert highest_token // ratio // slots_a_page == addressed_page_count(tokens) - 1 < pages


@pytest.mark.parametrize("sizes", [(-1, 64, 256), (64, 0, 256), (64, 64, 0), (64, -2, 256)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="must be"):
        physical_page_count(*sizes)
