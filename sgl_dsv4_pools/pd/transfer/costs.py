"""What one link charges, learned from its own chunks, and the plan that follows."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from sgl_dsv4_pools.pd.transfer.plan import CostModel, Run, WritePlan, plan_runs

_REMEMBERED_CHUNKS = 64
# A link that always gathers never shows what a write costs, and one that never does hides what
# gathering would. So this share of its time may be lost to trying the other way.
_TRIAL_SHARE = 0.01
_LEAST_TRIAL_COST = 0.25  # of the chunk's time, so that near-equal ways are not always swapped
_SLOW_GATHERS = 3  # in a row, after which zero-copy is tried at once: SGLang's way is no loss
_INERTIA = 0.05  # a cost that doubles weighs as much as one chunk's time being this far off


class OtherWrites(NamedTuple):
    """What goes in the same job as a chunk, whichever way that takes."""

    writes: int = 0
    size_bytes: int = 0


NO_OTHER_WRITES = OtherWrites()


class Work(NamedTuple):
    """How much a chunk has of what each field of `CostModel` is the price of."""

    writes: float
    gathers: float
    packed_mb: float
    mb: float
    chunks: float = 1.0

    @classmethod
    def of(
        cls, plan: WritePlan, page_bytes: Sequence[int], beside: OtherWrites = NO_OTHER_WRITES
    ) -> "Work":
        page_mb, (direct, gathered) = sum(page_bytes) / 1e6, plan.page_counts()
        writes = plan.writes_an_entry() * len(page_bytes) + beside.writes
        mb = (gathered + direct) * page_mb + beside.size_bytes / 1e6
        return cls(writes, bool(gathered), gathered * page_mb, mb)

    def us(self, cost: CostModel) -> float:
        return sum(amount * price for amount, price in zip(self, cost, strict=True))


class Choice(NamedTuple):
    plan: WritePlan
    work: Work | None = None  # None where there was nothing to choose
    zero_copy_us: float = math.inf  # for one that gathers: by the costs when that was last seen


class LinkCosts:
    """Transfer threads choose and observe; one other thread refits."""

    def __init__(self, first_guess: CostModel) -> None:
        self.model = self._first_guess = self._with_zero_copy = first_guess
        self._chunks: deque[tuple[Work, float]] = deque(maxlen=_REMEMBERED_CHUNKS)
        self._is_connected = self._has_news = self._saw_zero_copy = False
        self._trial_budget_us, self._slow_gathers = 0.0, 0

    def choose(
        self, runs: list[Run], page_bytes: Sequence[int], beside: OtherWrites = NO_OTHER_WRITES
    ) -> Choice:
        best = plan_runs(runs, page_bytes, self.model)
        if len(runs) < 2:
            return Choice(best)
        other = WritePlan(runs, []) if best.gathered else WritePlan([], runs)
        work, other_work = (Work.of(plan, page_bytes, beside) for plan in (best, other))
        if work.writes == other_work.writes:
            return Choice(best)
        us, other_us = work.us(self.model), other_work.us(self.model)
        loss_us = max(other_us - us, _LEAST_TRIAL_COST * us)
        if self._slow_gathers < _SLOW_GATHERS and loss_us >= self._trial_budget_us:
            return Choice(
                best, work, other_work.us(self._with_zero_copy) if work.gathers else math.inf
            )
        self._trial_budget_us, self._slow_gathers = 0.0, 0
        return Choice(other, other_work)

    def observe(self, choice: Choice, took_us: float) -> None:
        was_connected, self._is_connected = self._is_connected, True
        if choice.work and was_connected:  # a first chunk also pays for connecting
            self._chunks.append((choice.work, took_us))
            self._trial_budget_us += _TRIAL_SHARE * took_us
            self._slow_gathers = self._slow_gathers + 1 if took_us > choice.zero_copy_us else 0
            self._saw_zero_copy |= not choice.work.gathers
            self._has_news = True

    def refit(self) -> None:
        """Least squares on relative errors, which one stalled chunk cannot sway."""
        if not self._has_news:
            return
        self._has_news, now = False, np.array(self.model)
        scale = np.maximum(now, self._first_guess)
        shares = np.array([np.array(work) / us for work, us in list(self._chunks)]) * scale
        rows = np.vstack((shares, _INERTIA * np.eye(len(now))))
        wanted = np.concatenate((np.ones(len(shares)), _INERTIA * now / scale))
        fitted, _ = nnls(rows, wanted)  # no cost is negative
        self.model = CostModel(*(fitted * scale).tolist())
        if self._saw_zero_copy:
            self._with_zero_copy, self._saw_zero_copy = self.model, False
