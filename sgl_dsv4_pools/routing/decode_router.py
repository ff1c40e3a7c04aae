"""Which of decode's DP ranks gets a request: the one that has its prefix, unless that is busy."""

from collections.abc import Sequence

from sgl_dsv4_pools.routing.load import MAX_IMBALANCE, SLACK_REQUESTS, RecentLoad
from sgl_dsv4_pools.routing.prefixes import Prefixes, PrefixIndex

_SHARED_PART = 4  # a match within the first such part of a prompt does not count


class DecodeRouter:
    """A hit saves decode only a transfer, so its load is its requests and their whole prompts."""

    def __init__(self) -> None:
        self._index = PrefixIndex()
        self._requests, self._tokens = RecentLoad(), RecentLoad()

    def pick(self, prefixes: Prefixes, tokens: int, ranks: Sequence[int]) -> int:
        self._requests.fade(ranks)
        self._tokens.fade(ranks)

        def busyness(rank: int, slack: int = 0) -> float:
            by_requests = self._requests.over_mean(rank, slack)
            return max(by_requests, self._tokens.over_mean(rank, slack * tokens))

        # A shared system prompt is soon on every rank, and must not draw all to one.
        own = self._index.match(prefixes)[len(prefixes) // _SHARED_PART :]
        chosen = own[-1][0] if own else None
        if (
            chosen is None
            or chosen not in ranks
            or busyness(chosen, SLACK_REQUESTS) > MAX_IMBALANCE
        ):
            chosen = min(ranks, key=busyness)
        self._requests.add(chosen, 1)
        self._tokens.add(chosen, tokens)
        self._index.add(prefixes, chosen)
        return chosen
