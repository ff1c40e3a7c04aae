"""Which checkpoints keep their SWA pages in a store, and what that can cost."""

from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.hicache.storage.swa_policy import (
    MAX_FORK_LOSS,
    SPACING_TOKENS,
    TAIL_TOKENS,
    Checkpoint,
    Ending,
    SWAPolicy,
)

EARLY = Checkpoint(Ending.CHUNK, length=4096, end=4096, remaining=100_000, unstored=4096)


@given(st.integers(1, 200), st.integers(1, 300_000), st.data())
def test_a_fork_loses_less_than_the_spacing_and_nothing_in_the_tail(pages, prompt, data):
    chunk, policy, ours = pages * 256, SWAPolicy(), [0]
    stocks = range(0, prompt, chunk)
    for end in stocks[1:]:
        if policy.pages_to_store(
            Checkpoint(Ending.CHUNK, chunk, end, prompt - end, end - ours[-1])
        ):
            ours.append(end)
    fork = prompt - data.draw(st.integers(0, prompt))
    stock_hit, our_hit = (max(end for end in ends if end <= fork) for ends in (stocks, ours))
    assert stock_hit - our_hit < (1 if prompt - fork <= TAIL_TOKENS else SPACING_TOKENS)


def test_forks_and_prompt_ends_are_stored():
    assert [SWAPolicy().pages_to_store(EARLY._replace(ending=each)) for each in Ending] == [0, 1, 2]


def test_a_chunk_that_nearly_ends_its_prompt_is_stored_as_the_prompts_end():
    chunks = [EARLY._replace(remaining=tokens) for tokens in (127, 128)]
    assert [SWAPolicy().pages_to_store(chunk) for chunk in chunks] == [2, 1]


def test_a_prompt_that_has_hardly_grown_is_not():
    turns = [Checkpoint(Ending.PROMPT, 256, 128 << 10, 0, unstored) for unstored in (1024, 1280)]
    assert [SWAPolicy().pages_to_store(turn) for turn in turns] == [0, 2]


def test_all_is_stored_until_the_traffic_has_paid_for_a_loss():
    policy = SWAPolicy()
    policy.count_request(0, 4000, 4096)  # stock would have lost these too
    policy.count_request(0, 100_000, 4096)  # the store has evicted these
    assert policy.pages_to_store(EARLY) == 0
    policy.count_request(0, 9000, 4096)
    policy.count_request(int(8000 / MAX_FORK_LOSS), 0, 4096)
    assert policy.pages_to_store(EARLY) == 2
    policy.count_request(int(200 / MAX_FORK_LOSS), 0, 4096)
    assert policy.pages_to_store(EARLY) == 0


def test_a_long_quiet_time_pays_for_only_a_few_losses():
    policy = SWAPolicy()
    policy.count_request(10**12, 0, 4096)
    for _ in range(9):
        policy.count_request(0, SPACING_TOKENS, 4096)
    assert policy.pages_to_store(EARLY) == 2
