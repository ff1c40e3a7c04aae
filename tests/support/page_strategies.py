from hypothesis import strategies as st

from sgl_dsv4_pools.pd.transfer.plan import CostModel, PagePairs

POOL_PAGES = 48
ALWAYS_GATHER = CostModel(write_us=1e6, gather_us=0, pack_us_per_mb=0)
costs = st.builds(
    CostModel,
    write_us=st.sampled_from([0, 1, 10, 1000]),
    gather_us=st.sampled_from([0, 1, 50]),
    pack_us_per_mb=st.sampled_from([0, 1e4, 1e5]),
)


@st.composite
def page_ids(draw):
    """The whole pool, in shuffled runs."""
    cuts = sorted(draw(st.sets(st.integers(1, POOL_PAGES - 1), max_size=24)))
    runs = list(map(range, [0, *cuts], [*cuts, POOL_PAGES]))
    return [page for run in draw(st.permutations(runs)) for page in run]


@st.composite
def page_pairs(draw):
    count = draw(st.integers(1, POOL_PAGES))
    return PagePairs(draw(page_ids())[:count], draw(page_ids())[:count])
