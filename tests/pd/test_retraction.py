from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.pd.decode.hooks import next_room


@given(room=st.integers(0, 2**63 - 1))
def test_the_next_room_is_another_one_that_sglang_can_store(room):
    assert next_room(room) != room
    assert 0 < next_room(room) < 2**63
