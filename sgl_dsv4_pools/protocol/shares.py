"""How much of a decode rank's memory the requests of one prefill may take.

Pages that a prefill has been told of stay its own until it has written them, or has confirmed that
it will not. One that freezes does neither, so some memory must be left for the others.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

# Of what the other prefills leave. A healthy prefill that reaches it has a long queue already.
SHARE = 0.75


class Load(NamedTuple):
    requests: float = 0
    tokens: float = 0
    swa_tokens: float = 0

    def plus(self, other: "Load") -> "Load":
        return Load(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def times(self, factor: float) -> "Load":
        return Load(self[0] * factor, self[1] * factor, self[2] * factor)

    def fits(self, room: "Load") -> bool:
        return self[0] <= room[0] and self[1] <= room[1] and self[2] <= room[2]


class Claim(NamedTuple):
    prefill: Hashable
    load: Load
    new_tokens: int = 0  # SGLang admits a request only where these fit too
    is_unbounded: bool = False  # its prefill is known to run, and has no other to leave room for


class Verdict(Enum):
    GO = auto()
    WAIT = auto()  # for its prefill's earlier requests
    STUCK = auto()  # behind held memory alone


def total(claims: Iterable[Claim]) -> Load:
    return Load(*map(sum, zip(*(claim.load for claim in claims), strict=True)))


def verdicts(
    capacity: Load, held: list[Claim], receiving: list[Claim], waiting: list[Claim]
) -> Iterator[Verdict]:
    """For each waiting request, oldest first. `held` are the failed ones that keep their memory."""
    by_prefill = defaultdict[Hashable, list[Claim]](list)
    for claim in (*held, *receiving):
        by_prefill[claim.prefill].append(claim)
    taken = defaultdict(Load, {prefill: total(claims) for prefill, claims in by_prefill.items()})
    by_all, all_held = Load(*map(sum, zip(*taken.values(), strict=True))), total(held)
    moving, full = {claim.prefill for claim in receiving}, set[Hashable]()
    for prefill, load, new_tokens, is_unbounded in waiting:
        if is_unbounded and not held:
            yield Verdict.GO
            continue
        if prefill in full:  # no request overtakes one that is sure to get its turn
            yield Verdict.WAIT
            continue
        own = taken[prefill]
        left_by_others = capacity.plus(own).plus(by_all.times(-1))
        # One request may be over the share, or the longest prompts could never be served.
        is_in_share = not own.requests or own.plus(load).fits(left_by_others.times(SHARE))
        # SGLang admits in order, so one that cannot fit would stop all behind it.
        if held and not all_held.plus(load).plus(Load(0, new_tokens, new_tokens)).fits(capacity):
            yield Verdict.STUCK
        elif is_in_share or is_unbounded:
            taken[prefill], by_all = own.plus(load), by_all.plus(load)
            moving.add(prefill)
            yield Verdict.GO
        elif prefill in moving:
            full.add(prefill)
            yield Verdict.WAIT
        else:
            yield Verdict.STUCK
