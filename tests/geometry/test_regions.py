import pytest

from sgl_dsv4_pools import Entry
from sgl_dsv4_pools.geometry.regions import (
    Region,
    RegistrationError,
    advertised_regions,
    require_disjoint,
)

ENTRY = Entry("c4_indexer", 2, 100, "kv")


def test_spare_rows_and_partial_items_are_not_advertised():
    assert advertised_regions([ENTRY], [Region(64, 3650, 100)], 33) == [Region(64, 3300, 100)]
    assert advertised_regions([ENTRY], [Region(64, 3650, 100)]) == [Region(64, 3600, 100)]


@pytest.mark.parametrize(
    ("allocations", "message"),
    [
        ([Region(0, 3299, 100)], "c4_indexer of layer 2 holds 32 pages where 33"),
        ([Region(0, 9000, 50)], "50 B a page where the layout says 100"),
        ([], "1 entries where the pools hold 0"),
    ],
)
def test_pools_that_differ_from_the_layout_are_refused(allocations, message):
    with pytest.raises(RegistrationError, match=message):
        advertised_regions([ENTRY], allocations, 33)


def test_regions_may_touch_but_not_overlap():
    require_disjoint([Region(100, 50, 1), Region(0, 100, 1)])
    with pytest.raises(RegistrationError, match="overlap"):
        require_disjoint([Region(99, 50, 1), Region(0, 100, 1)])
