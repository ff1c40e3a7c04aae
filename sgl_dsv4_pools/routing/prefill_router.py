"""Which DP rank prefills a request: the one that has its prefix, unless waiting there costs more.

All costs are in computed tokens.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from statistics import fmean
from typing import NamedTuple

from sgl_dsv4_pools.routing.load import MAX_IMBALANCE, SLACK_REQUESTS, Backlog, RecentLoad
from sgl_dsv4_pools.routing.prefixes import STEP_TOKENS, Prefixes, PrefixIndex

# Copying 128k cached tokens, from a host tier or to decode, takes 0.1 s and computing them 10 s.
_COPY_COST = 0.01
# A rank's past excess is not a wait, and one heavy conversation would take it along. So it counts
# for less than the tokens that a move computes again.
_EXCESS_WEIGHT = 0.25
# Computing a prefix again also delays later requests, so it counts for up to this much when no
# rank is idle. In a queueing model, at 1 moves cause more moves, and at 3 a burst spreads too late.
_BUSY_WEIGHT = 2
_MOST_WAITING = 256  # requests of a rank that are searched for an unfinished prefix


class Pick(NamedTuple):
    rank: int
    uncached_tokens: int  # as far as the router knows


class _Sent(NamedTuple):
    cached_steps: int
    first_new: Hashable | None  # the first prefix that it adds
    uncached_tokens: int


class PrefillRouter:
    def __init__(self, decodes: bool = False, reads_neighbours: bool = False) -> None:
        """With `decodes`, a request stays on its rank to decode, as on a single server.

        With `reads_neighbours`, a rank copies a prefix that another has, and does not compute it.
        """
        self._decodes, self._reads_neighbours = decodes, reads_neighbours
        self._index, self._computed = PrefixIndex(), RecentLoad()
        self._sent = defaultdict[int, deque[_Sent]](lambda: deque(maxlen=_MOST_WAITING))

    def pick(
        self, prefixes: Prefixes, tokens: int, backlogs: Mapping[int, Backlog], proposed: int
    ) -> Pick:
        """`backlogs` has the ranks that may take it, and `proposed` is SGLang's choice of them."""
        self._computed.fade(list(backlogs))
        own = dict.fromkeys(backlogs, 0)  # in steps
        for steps, holders in enumerate(self._index.match(prefixes), 1):
            own |= {rank: steps for rank in holders if rank in own}
        readable = 0
        if self._reads_neighbours:
            readable = max(min(own[r], self._finished(prefixes, r, backlogs[r])) for r in own)
        work = {}
        for rank, steps in own.items():
            copied = max(readable - steps, 0)
            work[rank] = tokens - round((steps + copied * (1 - _COPY_COST)) * STEP_TOKENS)

        chosen = self._choose(work, tokens, backlogs, proposed) if prefixes else proposed
        self._computed.add(chosen, work[chosen])
        self._index.add(prefixes, chosen)
        cached = max(own[chosen], readable)
        first_new = prefixes[cached] if cached < len(prefixes) else None
        self._sent[chosen].append(_Sent(cached, first_new, work[chosen]))
        return Pick(chosen, work[chosen])

    def _finished(self, prefixes: Prefixes, rank: int, backlog: Backlog) -> int:
        """The steps before the first that still waits on `rank`, which no neighbour can read."""
        steps, waiting = len(prefixes), backlog.uncached_tokens
        for sent in reversed(self._sent[rank]):
            if waiting <= 0:
                break
            if sent.cached_steps < steps and prefixes[sent.cached_steps] == sent.first_new:
                steps = sent.cached_steps
            waiting -= sent.uncached_tokens
        return steps

    def _choose(
        self, work: Mapping[int, int], tokens: int, backlogs: Mapping[int, Backlog], proposed: int
    ) -> int:
        def cost(rank: int) -> float:
            backlog = backlogs[rank]
            wait = backlog.uncached_tokens + backlog.requests * tokens * _COPY_COST
            excess = max(self._computed[rank] - MAX_IMBALANCE * self._computed.mean, 0)
            return weight * work[rank] + wait + _EXCESS_WEIGHT * excess

        if len(set(work.values())) == 1:
            return self._without_a_match(backlogs, proposed)
        busy_share = fmean(backlog.uncached_tokens > 0 for backlog in backlogs.values())
        weight = 1 + (_BUSY_WEIGHT - 1) * busy_share
        ranks = _uncrowded(backlogs, tokens) if self._decodes else list(backlogs)
        return min(ranks, key=lambda rank: (cost(rank), self._computed[rank]))

    def _without_a_match(self, backlogs: Mapping[int, Backlog], proposed: int) -> int:
        """SGLang's choice stands, unless a rank that is no busier in any way has computed less.

        Later turns follow this one, so its place decides the balance for a long time.
        """
        limit = backlogs[proposed]
        ranks = (rank for rank, own in backlogs.items() if all(map(operator.le, own, limit)))
        return min(ranks, key=lambda rank: (self._computed[rank], rank != proposed))


def _uncrowded(backlogs: Mapping[int, Backlog], tokens: int) -> list[int]:
    """However little a request computes, it then takes a slot and KV memory while it decodes."""
    mean_requests = fmean(backlog.requests for backlog in backlogs.values())
    mean_tokens = fmean(backlog.tokens for backlog in backlogs.values())
    ranks = [
        rank
        for rank, backlog in backlogs.items()
        if backlog.requests - SLACK_REQUESTS <= MAX_IMBALANCE * mean_requests
        and backlog.tokens - SLACK_REQUESTS * tokens <= MAX_IMBALANCE * mean_tokens
    ]
    return ranks or list(backlogs)
