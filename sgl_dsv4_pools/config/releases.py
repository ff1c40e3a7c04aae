"""The SGLang releases that we know. A new one needs only its line in `TESTED_RELEASES`."""

import re
from collections.abc import Sequence

TESTED_RELEASES = ("0.5.21", "0.5.22", "0.5.23", "1.0.1")
FULL_RELEASE = "1.0.1"  # the first that gets every feature
PAGE_COUNT_FAULT_RELEASE = "0.5.21"  # whose NIXL connector needs one page count for all entries
DYNAMO_RELEASES = {"1.6": "0.5.21", "1.7": "0.5.22"}  # each with the SGLang that it ships


def number(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:3]))


def minor(release: str) -> str:
    return ".".join(map(str, number(release)[:2]))


def nearest(release: str, known: Sequence[str]) -> str:
    """The last of `known` that is not newer than `release`, or else the first."""
    return next((each for each in reversed(known) if number(each) <= number(release)), known[0])


def is_at_least(release: str, least: str) -> bool:
    """A source build, which calls itself 0.0.0, counts as new. Start-up still checks it."""
    return number(release) >= number(least) or release.startswith("0.0.0")


def gets_every_feature(release: str) -> bool:
    return is_at_least(release, "1")
