"""Which of decode's DP ranks gets a request: the one that has its prefix, unless that is busy."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

STEP_PAGES = 8  # prefixes are compared at multiples of this
MAX_IMBALANCE = 1.15
_SLACK_REQUESTS = 4  # a rank may lead by so many such requests before its imbalance counts
_SHARED_PART = 4  # a match within the first such part of a prompt does not count
_MOST_PREFIXES = 1 << 17
_REQUESTS_REMEMBERED_A_RANK = 64  # requests, over which a rank's load fades


class PrefixRouter:
    def __init__(self) -> None:
        self._by_prefix: OrderedDict[Hashable, int] = OrderedDict()
        self._requests: dict[int, float] = {}
        self._tokens: dict[int, float] = {}

    def pick(self, prefixes: Sequence[Hashable], tokens: int, ranks: Sequence[int]) -> int:
        """`prefixes` name the prompt's first `STEP_PAGES` pages, twice as many, and so on."""
        loads = (self._requests, self._tokens)
        fading = 1 - 1 / (_REQUESTS_REMEMBERED_A_RANK * len(ranks))
        for load in loads:
            for rank in ranks:
                load[rank] = load.get(rank, 0) * fading
        means = [sum(load[rank] for rank in ranks) / len(ranks) for load in loads]

        def busyness(rank: int, slack: Sequence[int] = (0, 0)) -> float:
            shares = zip(loads, slack, means, strict=True)
            return max((load[rank] - less) / (mean or 1) for load, less, mean in shares)

        # A shared system prompt is soon on every rank, and must not draw all to one.
        own = prefixes[len(prefixes) // _SHARED_PART :]
        chosen = next(
            (self._by_prefix[key] for key in reversed(own) if key in self._by_prefix), None
        )
        if (
            chosen is None
            or chosen not in ranks
            or busyness(chosen, (_SLACK_REQUESTS, _SLACK_REQUESTS * tokens)) > MAX_IMBALANCE
        ):
            chosen = min(ranks, key=busyness)
        self._requests[chosen] += 1
        self._tokens[chosen] += tokens
        for key in prefixes:
            self._by_prefix[key] = chosen
            self._by_prefix.move_to_end(key)
        while len(self._by_prefix) > _MOST_PREFIXES:
            self._by_prefix.popitem(last=False)
        return chosen
