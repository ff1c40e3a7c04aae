import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.hicache.host_pools import Blocks


def all_taken(sharers):
    blocks = Blocks(torch.zeros(24, 1), sharers=sharers)
    return blocks, blocks.take(24)


@given(st.permutations(range(24)), st.integers(1, 23), st.integers(1, 4))
def test_the_order_of_frees_changes_no_choice(order, cut, sharers):
    blocks, in_turn = all_taken(sharers)
    for ids in np.split(np.array(order), [cut]):
        blocks.give_back(ids)
    assert [*blocks.take(5), *blocks.take(19)] == list(in_turn)
    assert list(in_turn[:sharers] // blocks.stretch) == list(range(sharers))
