from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.protocol.shares import Claim, Load, Verdict, total, verdicts

CAPACITY = Load(16, 16384, 8192)
GO, WAIT, STUCK = Verdict
lengths = st.lists(st.integers(1, 4096), max_size=40)


def claim(prefill, tokens=256):
    return Claim(prefill, Load(1, tokens, 256))


def judged(held=(), receiving=(), waiting=()):
    return list(verdicts(CAPACITY, list(held), list(receiving), list(waiting)))


@given(bursts=st.lists(lengths, max_size=5))
def test_whatever_a_frozen_prefill_is_sent_a_quarter_stays_for_the_others(bursts):
    held = []
    for burst in bursts:
        waiting = [claim("frozen", tokens) for tokens in burst]
        held += [c for c, v in zip(waiting, judged(held, (), waiting), strict=True) if v is GO]
    assert total(held).plus(CAPACITY.times(0.25)).fits(CAPACITY)
    behind = [*[claim("frozen")] * 50, claim("healthy", 4096)]
    assert judged(held, (), behind)[-1] is GO


@given(burst=lengths)
def test_a_healthy_prefills_requests_keep_their_order_and_none_is_stuck(burst):
    got = judged(waiting=[claim("one", tokens) for tokens in burst])
    assert got == [GO] * got.count(GO) + [WAIT] * got.count(WAIT)
    assert not burst or got[0] is GO


def test_a_prompt_that_fills_the_pool_is_served():
    assert judged(waiting=[claim("one", 16384), claim("one")]) == [GO, WAIT]


def test_a_prompt_that_cannot_fit_beside_held_pages_lets_shorter_ones_pass():
    waiting = [claim("healthy", 9000), claim("healthy")]
    assert judged(held=[claim("frozen", 8000)], waiting=waiting) == [STUCK, GO]


def test_a_prefill_that_is_alone_and_answers_is_not_bounded():
    waiting = [claim("one", 8192)._replace(is_unbounded=True)] * 3
    assert judged(receiving=[claim("one", 8192)], waiting=waiting) == [GO] * 3
