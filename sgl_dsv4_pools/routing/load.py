"""What each DP rank has been given lately, and what it has yet to finish."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_IMBALANCE = 1.15  # a rank's load over the mean
SLACK_REQUESTS = 4  # a rank may lead by so many requests before its imbalance counts
_REQUESTS_REMEMBERED_A_RANK = 64  # over which a rank's load fades


class Backlog(NamedTuple):
    uncached_tokens: int = 0  # that wait to be computed
    requests: int = 0  # waiting, running or being sent
    tokens: int = 0  # of those requests, cached or not


class RecentLoad:
    """A sum for each rank, in which older requests count for less."""

    def __init__(self) -> None:
        self._sums: dict[int, float] = {}
        self.mean = 0.0

    def __getitem__(self, rank: int) -> float:
        return self._sums[rank]

    def fade(self, ranks: Sequence[int]) -> None:
        """Before each request, with the ranks that may take it."""
        kept = 1 - 1 / (_REQUESTS_REMEMBERED_A_RANK * len(ranks))
        for rank in ranks:
            self._sums[rank] = self._sums.get(rank, 0) * kept
        self.mean = sum(self._sums[rank] for rank in ranks) / len(ranks)

    def add(self, rank: int, load: float) -> None:
        self._sums[rank] += load

    def over_mean(self, rank: int, slack: float = 0) -> float:
        return (self._sums[rank] - slack) / (self.mean or 1)
