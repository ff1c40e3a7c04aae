"""The requests of `dsv4-pools verify`, and what a rank reports of each."""

from collections.abc import Sequence
from typing import NamedTuple

PREFIX = "dsv4-pools-canary-"
DIRECT, GATHERED, MAPPED, HOST, DELTA = "zero-copy", "gathered", "mapped", "host", "delta"
MAX_TOKENS = 4096
HOST_PROOF = "_dsv4_pools_host_proof"  # on a request: the entries that came back changed
Digests = dict[str, int]  # by entry, as "c4/12"
_PRIME = (1 << 61) - 1


class Record(NamedTuple):
    sent: Digests  # of what the transfer moved
    kept: Digests  # on decode: of the pages that its cache may keep
    prefix_pages: int  # that decode had
    paths: list[str]  # on prefill: that its bytes took
    host_changed: list[str] | None  # None where they did not go through a host tier


def is_canary(rid: str) -> bool:
    return rid.startswith(PREFIX)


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
