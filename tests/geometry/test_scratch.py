import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import MAX_ROWS, bank_capacities, plan_fold

MIB = 1 << 20


@given(
    requests=st.integers(1, 4096),
    group=st.sampled_from([1, 2, 4, 6]),
    keys=st.integers(0, 1 << 22),
    k=st.sampled_from([512, 1024]),
    cap_mib=st.integers(4, 4096),
    gathers=st.booleans(),
    by_rows=st.booleans(),
)
def test_a_fold_stays_within_the_cap(requests, group, keys, k, cap_mib, gathers, by_rows):
    rows = requests * group
    fold = plan_fold(rows, keys, k, cap_mib * MIB, group=group, gathers=gathers, by_rows=by_rows)
    assert fold.scratch_bytes + gathers * 132 * fold.span_keys <= cap_mib * MIB
    assert fold.rows % group == 0
    assert 0 < fold.rows <= min(rows, MAX_ROWS)
    assert fold.route != "rows" or (by_rows and fold.span_keys >= keys)
    assert fold.route != "two-level" or fold.planes * fold.tile_keys >= keys


def test_routes_in_order_and_streaming_ignores_the_context():
    def fold(keys, cap_mib):
        dense = {"group": 264, "max_rows": 8192, "gathers": True, "by_rows": True}
        return plan_fold(8192, keys, 512, cap_mib * MIB, **dense)

    assert [fold(keys, 256).route for keys in (40960, 1 << 18, 1 << 21)] == [
        *("rows", "two-level", "streaming")
    ]
    assert fold(40960, 8).route == "streaming"
    assert fold(40960, 8) == fold(1 << 18, 8) == fold(1 << 24, 8)


@pytest.mark.parametrize(
    ("requests", "rows", "capacities"),
    [
        (28, 4, [1, 2, 4, 8, 16, 28]),
        (5, 4, [1, 2, 4, 5]),
        (257, 4, [1, 2, 4, 8, 16, 28, 64, 128, 256]),
        (257, 1, [1, 2, 4, 8, 16, 28, 64, 128, 256, 257]),
        (0, 4, []),
    ],
)
def test_bank_capacities(requests, rows, capacities):
    assert bank_capacities(requests, rows) == capacities


def test_refusals():
    with pytest.raises(ConfigError, match="power of two"):
        plan_fold(1, 1000, 500, MIB)
    with pytest.raises(ConfigError, match="Raise --dsv4-pools-indexer-scratch-mb"):
        plan_fold(1000, 1 << 20, 512, MIB, group=1000)
