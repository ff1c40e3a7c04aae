"""Which checkpoints keep their SWA pages in a store, and what that can cost."""

from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.hicache.storage.swa_policy import (
    MAX_FORK_LOSS,
    SPACING_TOKENS,
    TAIL_TOKENS,
    TRIAL_TOKENS,
    Checkpoint,
    Ending,
    SkipBudget,
    pages_to_store,
)

EARLY = Checkpoint(Ending.CHUNK, length=4096, end=4096, remaining=100_000, unstored=4096)


@given(st.integers(1, 200), st.integers(1, 300_000), st.data())
def test_a_fork_loses_less_than_the_spacing_and_nothing_in_the_tail(pages, prompt, data):
    chunk, ours = pages * 256, [0]
    stocks = range(0, prompt, chunk)
    for end in stocks[1:]:
        if pages_to_store(Checkpoint(Ending.CHUNK, chunk, end, prompt - end, end - ours[-1])):
            ours.append(end)
    fork = prompt - data.draw(st.integers(0, prompt))
    stock_hit, our_hit = (max(end for end in ends if end <= fork) for ends in (stocks, ours))
    assert stock_hit - our_hit < (1 if prompt - fork <= TAIL_TOKENS else SPACING_TOKENS)


def test_forks_and_prompt_ends_are_stored():
    assert [pages_to_store(EARLY._replace(ending=each)) for each in Ending] == [0, 1, 2]


def test_a_chunk_that_nearly_ends_its_prompt_is_stored_as_the_prompts_end():
    chunks = [EARLY._replace(remaining=tokens) for tokens in (127, 128)]
    assert [pages_to_store(chunk) for chunk in chunks] == [2, 1]


def test_a_prompt_that_has_hardly_grown_is_not():
    turns = [Checkpoint(Ending.PROMPT, 256, 128 << 10, 0, unstored) for unstored in (1024, 1280)]
    assert [pages_to_store(turn) for turn in turns] == [0, 2]


def test_all_is_stored_until_the_trial_and_any_loss_have_been_paid_for():
    budget = SkipBudget()
    budget.count_prompt(TRIAL_TOKENS - 1000)
    assert not budget.allows_skipping
    budget.count_prompt(1000)
    budget.count_gap(4000, 4096)  # stock would have lost these too
    budget.count_gap(100_000, 4096)  # the store has evicted these
    assert budget.allows_skipping
    budget.count_gap(9000, 4096)
    budget.count_prompt(int(8000 / MAX_FORK_LOSS))
    assert not budget.allows_skipping
    budget.count_prompt(int(200 / MAX_FORK_LOSS))
    assert budget.allows_skipping


def test_the_distant_past_counts_for_only_a_few_losses():
    budget = SkipBudget()
    budget.count_prompt(10**12)
    budget.count_loss(9 * SPACING_TOKENS)
    assert not budget.allows_skipping
    budget.count_loss(10**12)
    budget.count_prompt(int(9 * SPACING_TOKENS / MAX_FORK_LOSS))
    assert budget.allows_skipping
