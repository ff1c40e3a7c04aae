"""How long each kind of window is worth keeping, learned from the traffic. No SGLang.

Time is counted in requests, so that every rank of a server decides alike.
"""

from enum import IntEnum


class Kind(IntEnum):
    END = 0  # of a conversation's latest prompt or output; its pages stay as long as it does
    SHORT_END = 1  # the same, where the window outweighs half of the pages
    FORK = 2
    EARLIER_END = 3  # the conversation has gone on
    BEFORE_END = 4
    CHUNK_END = 5
    BEFORE_CHUNK_END = 6


RESUME_KINDS = (Kind.END, Kind.SHORT_END, Kind.FORK)
SPARE_KINDS = tuple(kind for kind in Kind if kind not in RESUME_KINDS)
LEAST_STAY = 1 / 32
_STAYS = (1.0, 1 / 2, 1 / 4, 1 / 8, LEAST_STAY)
_REVIEW_EVERY = 8
_MEMORY_HORIZONS, _LEAST_MEMORY = 4, 256
_AGE_STEPS = 128


class Worth:
    """`stay[kind]` is a window's time in the tier, as a share of the time that pages get.

    All start at 1. That is one LRU order over everything, which has the hits of any split of
    the same bytes into two. A kind stays for less once its blocks bring fewer hits than as many
    would bring by keeping pages longer.
    """

    def __init__(self, learns: bool, doubles: bool) -> None:
        """With `doubles`, a window takes its room while the device still has it."""
        self._learns, self._doubles = learns, doubles
        self.stay = [1.0 if learns or kind in RESUME_KINDS else LEAST_STAY for kind in Kind]
        self.now = 0
        self._horizon = 0.0  # the age at which pages leave
        self._device_stay = 0.0
        self._stored = 0.0  # blocks
        self._offered = [0.0 for _ in Kind]  # blocks
        self._gains = [[0.0] * _AGE_STEPS for _ in Kind]  # pages of hits, by age

    def count_request(self) -> None:
        self.now += 1
        if self._learns and self._horizon and self.now % _REVIEW_EVERY == 0:
            self._review()

    def offer(self, kind: Kind, blocks: int) -> None:
        self._offered[kind] += blocks

    def gain(self, kind: Kind, since: int, pages: int) -> None:
        """Hits that a window brought, or would have had it been kept. `END` stands for pages."""
        self._gains[kind][_step(self.now - since)] += pages

    def urgency(self, kind: Kind, since: int) -> float:
        return (self.now - since) / self.stay[kind]

    def evicted(self, kind: Kind, since: int) -> None:
        age = self.urgency(kind, since)
        if self.stay[kind] < 1:  # just after its stay has been cut, a kind is long overdue
            age = min(age, self._horizon)
        self._horizon += (age - self._horizon) / (16 if self._horizon else 1)

    def stored(self, blocks: int) -> None:
        self._stored += blocks

    def left_device(self, since: int) -> None:
        self._device_stay += (self.now - since - self._device_stay) / 64 * self._doubles

    def _review(self) -> None:
        horizon = self._horizon

        def price(ends: Kind) -> float:
            """What pages bring about the horizon, for each block and request that they stay."""
            marginal = sum(self._gains[ends][_step(horizon / 2) : _step(horizon * 2) + 1])
            return marginal / (1.5 * horizon * max(self._stored, 1))

        long, short = price(Kind.END), price(Kind.SHORT_END)

        def profit(kind: Kind, stay: float) -> float:
            if stay == LEAST_STAY:  # such windows take only room that is free
                return 0
            time = stay * horizon + self._device_stay * (kind != Kind.SHORT_END)
            gained = sum(self._gains[kind][: _step(stay * horizon) + 1])
            return gained - (long + short * (kind != Kind.SHORT_END)) * self._offered[kind] * time

        self.stay[1:] = [max(_STAYS, key=lambda s: profit(kind, s)) for kind in list(Kind)[1:]]
        fading = 1 - _REVIEW_EVERY / max(_MEMORY_HORIZONS * horizon, _LEAST_MEMORY)
        self._stored *= fading
        self._offered = [blocks * fading for blocks in self._offered]
        self._gains = [[pages * fading for pages in ages] for ages in self._gains]


def _step(age: float) -> int:
    """Four steps to a doubling."""
    return min((int(age) ** 4).bit_length(), _AGE_STEPS - 1)
