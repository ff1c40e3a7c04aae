"""The rule of reuse, against writers that fail, go on writing, freeze, vanish and die."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sgl_dsv4_pools.pd.deferred_release import ALIVE, ENDED, Holds, silent

PAGES, LIMIT_S = 3, 300
some = st.integers(0, 99)


@dataclass(eq=False)
class Writer:
    page: int
    request: int
    has_ended: bool = False
    cut_off_at: float | None = None  # a frozen or slow one is never cut off

    @property
    def observation(self):
        if self.cut_off_at is not None:
            return silent(LIMIT_S)
        return ENDED if self.has_ended else ALIVE


class Pages(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.holds, self.now, self.requests = Holds(), 0, 0
        self.free, self.in_use, self.writers = set(range(PAGES)), set(), []
        self.owner = {}

    def of(self, page):
        return [w for w in self.writers if (w.page, w.request) == (page, self.owner[page])]

    def any_page(self, at):
        return sorted(self.in_use)[at % len(self.in_use)]

    @precondition(lambda self: self.free)
    @rule(ranks=st.integers(1, 3))
    def admit(self, ranks):
        self.in_use.add(page := self.free.pop())
        self.owner[page] = self.requests = self.requests + 1
        self.writers += [Writer(page, self.requests) for _ in range(ranks)]

    @precondition(lambda self: self.in_use)
    @rule(at=some, reports=st.integers(1, 3))
    def fail_or_abort(self, at, reports):
        """The writers are not stopped, and may be named a few at a time."""
        self.in_use.remove(page := self.any_page(at))
        for first in range(reports):
            self.holds.hold(page, self.of(page)[first::reports])

    @precondition(lambda self: self.writers)
    @rule(at=some)
    def finish_or_die(self, at):
        self.writers[at % len(self.writers)].has_ended = True

    @precondition(lambda self: self.writers)
    @rule(at=some)
    def lose_or_regain_host(self, at):
        writer = self.writers[at % len(self.writers)]
        writer.cut_off_at = self.now if writer.cut_off_at is None else None
        self.review()  # the watch's rounds are far shorter than the limit

    @rule(seconds=st.sampled_from([1, 30, LIMIT_S - 1, LIMIT_S, 10**6]))
    def wait(self, seconds):
        self.now += seconds
        for writer in self.writers:  # the one assumption: a write does not outlive a long silence
            if writer.cut_off_at is not None and self.now - writer.cut_off_at >= LIMIT_S:
                writer.has_ended = True

    @rule()
    def review(self):
        for page in self.holds.review(lambda _, writer: writer.observation, self.now):
            assert page not in self.free | self.in_use
            self.free.add(page)

    @invariant()
    def a_late_write_lands_only_in_its_own_page(self):
        for writer in self.writers:
            if not writer.has_ended:
                assert writer.page not in self.free
                assert self.owner[writer.page] == writer.request

    @invariant()
    def no_page_is_lost(self):
        assert sorted([*self.free, *self.in_use, *self.holds.held()]) == list(range(PAGES))

    def teardown(self):
        for writer in self.writers:
            writer.has_ended = True
        self.review()
        self.wait(LIMIT_S)
        self.review()
        assert self.holds.held() == []


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=200, stateful_step_count=40)


def test_silence_counts_from_the_first_look_and_starts_over_at_a_sign_of_life():
    holds = Holds()
    holds.hold("page", ["rank"])
    looks = [(silent(10), 1000), (ALIVE, 1009), (silent(10), 1010), (silent(10), 1019)]
    assert not any(
        holds.review(lambda *_, observation=observation: observation, now)
        for observation, now in looks
    )
    assert holds.review(lambda *_: silent(10), 1020) == ["page"]
