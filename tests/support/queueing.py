"""A queueing model of DP ranks that prefill in lockstep, to judge routers by what clients wait."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import cycle, takewhile
from statistics import fmean
from types import SimpleNamespace
from typing import NamedTuple

from sgl_dsv4_pools.routing.backlogs import Backlogs
from sgl_dsv4_pools.routing.load import Backlog
from sgl_dsv4_pools.routing.prefixes import STEP_TOKENS

METHODS = ("follow_bootstrap_room", "round_robin", "total_requests", "total_tokens")
RANKS = range(8)
CHUNK_TOKENS, STEP_S = 4096, 0.32  # 128k tokens in 10 s
COPY_COST = 0.01


@dataclass
class Request:
    arrival_s: float
    prefixes: list
    tokens: int
    left: int | None = None  # to compute, once its rank has begun


class Outcome(NamedTuple):
    mean_wait_s: float
    longest_wait_s: float
    computed_tokens: int
    most_requests: int  # on one rank at once


def request(arrival_s, *parts):
    """`parts` are a prompt's texts, each as its name and tokens."""
    prefixes, tokens, path = [], 0, ()
    for name, length in parts:
        path, tokens = (*path, name), tokens + length
        prefixes += [(path, step) for step in range(len(prefixes), tokens // STEP_TOKENS)]
    return Request(arrival_s, prefixes, tokens)


class Rank:
    def __init__(self):
        self.cache, self.waiting, self.decoding = set(), deque(), deque()

    def requests(self):
        return [*self.waiting, *(each for _, each in self.decoding)]

    def cached(self, each):
        return STEP_TOKENS * len(list(takewhile(self.cache.__contains__, each.prefixes)))


def serve(requests, method, router=None, decode_s=0.0, shares=False, has_snapshots=True):
    """Without a router, `method` alone chooses. With `shares`, ranks read each other's caches."""
    ranks, backlogs = [Rank() for _ in RANKS], Backlogs()
    rng, turns = random.Random(0), cycle(RANKS)
    propose = {
        "follow_bootstrap_room": lambda: rng.choice(RANKS),
        "round_robin": lambda: next(turns),
        "total_requests": lambda: min(RANKS, key=lambda r: len(ranks[r].requests())),
        "total_tokens": lambda: min(
            RANKS, key=lambda r: sum(q.tokens for q in ranks[r].requests())
        ),
    }[method]

    def work(rank, each):
        own = rank.cached(each)
        most = max(other.cached(each) for other in ranks) if shares else own
        return max(each.tokens - most + round((most - own) * COPY_COST), 1)

    def snapshot(number, rank):
        """Like SGLang, it knows the hit only of a request that has begun."""
        miss_rate = computed / begun if begun else 1
        uncached = sum(q.left or int(q.tokens * miss_rate) for q in rank.waiting)
        return SimpleNamespace(
            disaggregation=None,
            timestamp=now_s,
            dp_rank=number,
            num_waiting_reqs=len(rank.waiting),
            num_running_reqs=len(rank.decoding),
            num_waiting_uncached_tokens=uncached,
            num_total_tokens=sum(q.tokens for q in rank.requests()),
        )

    ordered = sorted(requests, key=lambda each: each.arrival_s)
    coming = deque(Request(each.arrival_s, each.prefixes, each.tokens) for each in ordered)
    now_s, waits, computed, begun, most_requests = 0.0, [], 0, 0, 0
    while len(waits) < len(requests):
        snapshots = list(map(snapshot, RANKS, ranks)) if has_snapshots else []
        now_s += STEP_S
        while coming and coming[0].arrival_s < now_s:
            each, rank = coming.popleft(), propose()
            if router:
                loads = backlogs.read(RANKS, snapshots, each.arrival_s)
                rank, uncached = router.pick(each.prefixes, each.tokens, loads, rank)
                backlogs.add(rank, Backlog(uncached, 1, each.tokens), each.arrival_s)
            ranks[rank].waiting.append(each)
        for rank in ranks:
            most_requests, room = max(most_requests, len(rank.requests())), CHUNK_TOKENS
            while rank.waiting and room:
                each = rank.waiting[0]
                if each.left is None:
                    each.left = work(rank, each)
                    computed, begun = computed + each.left, begun + each.tokens
                done = min(room, each.left)
                each.left, room = each.left - done, room - done
                if not each.left:
                    rank.cache.update(each.prefixes)
                    rank.decoding.append((now_s + decode_s, rank.waiting.popleft()))
                    waits.append(now_s + STEP_S - each.arrival_s)
            while rank.decoding and rank.decoding[0][0] <= now_s:
                rank.decoding.popleft()
    return Outcome(fmean(waits), max(waits), computed, most_requests)


def _arrivals(count, per_s, rng):
    now_s = 0.0
    return [now_s := now_s + rng.expovariate(per_s) for _ in range(count)]


def unrelated(rng):
    """As the 8k1k recipes send, at 85% of capacity."""
    times = _arrivals(600, 12, rng)
    return [request(at, (at, rng.randrange(6500, 8192))) for at in times]


def mixed_lengths(rng):
    return [
        request(at, (at, rng.choice((300, 300, 3000, 60_000)))) for at in _arrivals(600, 4, rng)
    ]


def system_prompt(rng):
    return [request(at, ("system", 8192), (at, 600)) for at in _arrivals(800, 80, rng)]


def document_burst(rng):
    return [request(at, ("document", 131_072), (at, 200)) for at in _arrivals(64, 1000, rng)]


def warm_document_burst(rng):
    """One rank has the document when the burst comes."""
    burst = [
        request(20 + at, ("document", 131_072), (at, 2000)) for at in _arrivals(256, 1000, rng)
    ]
    return [request(0, ("document", 131_072)), *burst]


def heavy_conversation(rng):
    turns = [request(10 + 3 * turn, ("talk", 100_000 + 3000 * turn)) for turn in range(1, 60)]
    light = [request(at, (at, 4000)) for at in _arrivals(400, 2, rng)]
    return [request(0, ("talk", 100_000)), *turns, *light]


def backed_up_rank(rng):
    """Conversations go on while prompts of 500k tokens occupy a rank for 40 s each."""
    talks = [
        request(5 * turn + rng.random() * 2, (talk, 16_000 + 1500 * turn))
        for talk in range(32)
        for turn in range(20)
    ]
    return [*talks, request(22, ("long", 500_000)), request(53, ("longer", 500_000))]


TRAFFICS = (
    unrelated, mixed_lengths, system_prompt, document_burst, warm_document_burst,
    heavy_conversation, backed_up_rank,
)  # fmt: skip
