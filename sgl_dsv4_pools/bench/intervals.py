"""How far a figure could be off, by resampling its rounds."""

import random
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

Round = TypeVar("Round")
_RESAMPLES = 1000


def interval(
    rounds: Sequence[Round], figure: Callable[[Sequence[Round]], float]
) -> tuple[float, float]:
    """At 95%."""
    rng = random.Random(0)
    figures = [figure(rng.choices(rounds, k=len(rounds))) for _ in range(_RESAMPLES)]
    low, *_, high = statistics.quantiles(figures, n=40)
    return low, high
