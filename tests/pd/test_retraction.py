from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.pd.retraction import next_room


@given(room=st.integers(0, 2**63 - 1), dp_size=st.sampled_from([1, 2, 3, 8, 12, 48, 72, 256]))
def test_the_next_room_is_another_one_on_the_same_prefill_rank(room, dp_size):
    assert room != next_room(room) < 2**63
    assert next_room(room) % dp_size == room % dp_size
