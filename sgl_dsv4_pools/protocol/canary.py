"""The requests of `dsv4-pools verify`, and what a rank reports of each."""

import random
from collections.abc import Sequence
from typing import NamedTuple

DIRECT, GATHERED, MAPPED, HOST, DELTA = "zero-copy", "gathered", "mapped", "host", "delta"
MAX_TOKENS = 4096
HOST_PROOF = "_dsv4_pools_host_proof"  # on a request: the entries that came back changed
Digests = dict[str, int]  # by entry, as "c4/12"
_PRIME = (1 << 61) - 1
# A canary is known by the last tokens of its prompt, as Dynamo replaces a request's id: the
# signature, one token for its path, and a random serial number.
TOKEN_IDS = range(200, 1000)  # ordinary ones in any vocabulary
_SIGNATURE = (913, 207, 588, 741, 366, 872, 459, 630)
_PATH_TOKENS = dict(zip((DIRECT, GATHERED, MAPPED, DELTA), TOKEN_IDS, strict=False))
_SERIAL_TOKENS = 7
_MARK_TOKENS = len(_SIGNATURE) + 1 + _SERIAL_TOKENS


class Canary(NamedTuple):
    path: str
    serial: tuple[int, ...]

    @classmethod
    def new(cls, path: str) -> "Canary":
        return cls(path, tuple(random.SystemRandom().choices(TOKEN_IDS, k=_SERIAL_TOKENS)))

    @classmethod
    def of(cls, prompt: Sequence[int]) -> "Canary | None":
        if not _MARK_TOKENS <= len(prompt) <= MAX_TOKENS:
            return None
        *signature, path_token = prompt[-_MARK_TOKENS:-_SERIAL_TOKENS]
        paths = [path for path, token in _PATH_TOKENS.items() if token == path_token]
        if tuple(signature) != _SIGNATURE or not paths:
            return None
        return cls(paths[0], tuple(prompt[-_SERIAL_TOKENS:]))

    @property
    def name(self) -> str:
        return "-".join(map(str, ("dsv4-pools-canary", self.path, *self.serial)))

    def marked(self, prompt: Sequence[int]) -> list[int]:
        return [*prompt[:-_MARK_TOKENS], *_SIGNATURE, _PATH_TOKENS[self.path], *self.serial]


class Record(NamedTuple):
    sent: Digests  # of what the transfer moved
    kept: Digests  # on decode: of the pages that its cache may keep
    prefix_pages: int  # that decode had
    paths: list[str]  # on prefill: that its bytes took
    host_changed: list[str] | None  # None where they did not go through a host tier


def differing(ours: Digests, theirs: Digests) -> list[str]:
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


def syndromes(digests: Sequence[int]) -> list[int]:
    """Three numbers from which one differing entry can be found, however many there are."""
    return [sum(d * at**power for at, d in enumerate(digests, 1)) % _PRIME for power in range(3)]


def locate(ours: Sequence[int], theirs: Sequence[int], names: Sequence[str]) -> str | None:
    """The entry in which two lists of `syndromes` differ, if they do."""
    if not any(gaps := [(a - b) % _PRIME for a, b in zip(ours, theirs, strict=True)]):
        return None
    for at, name in enumerate(names, 1):
        if gaps[1:] == [gaps[0] * at**power % _PRIME for power in (1, 2)]:
            return name
    return "several entries"
