"""Where a benchmark request's pages lie on prefill and on decode."""

import random
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import read_json, whole_number

MAPS_LIMIT_MIB = 16
MAX_POOL_PAGES = 32768
MAX_REQUESTS = 1024
_FORMAT = '{"pool_pages": N, "requests": [{"prefill": [[first page, length], ...], "decode": ...}]}'


class PageMap(NamedTuple):
    source: list[int]
    target: list[int]


class PageMaps(NamedTuple):
    pool_pages: int  # the highest page id
    requests: list[PageMap]


def read_page_maps(path: Path) -> PageMaps:
    document = read_json(path, MAPS_LIMIT_MIB)
    try:
        pool_pages = whole_number(document["pool_pages"], "pool_pages", 1, MAX_POOL_PAGES)
        if not 1 <= len(document["requests"]) <= MAX_REQUESTS:
            raise ConfigError(f"it must hold 1 to {MAX_REQUESTS:,} requests")
        requests = []
        for number, request in enumerate(document["requests"]):
            source, target = (
                _pages(request[side], pool_pages, f"request {number}, {side}")
                for side in ("prefill", "decode")
            )
            if len(source) != len(target):
                raise ConfigError(
                    f"request {number} has {len(source)} pages on prefill and {len(target)} "
                    "on decode; they must be equal"
                )
            requests.append(PageMap(source, target))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise ConfigError(f"{path} is not a page map. The format is {_FORMAT}") from None
    return PageMaps(pool_pages, requests)


def _pages(runs: Any, pool_pages: int, what: str) -> list[int]:
    pages: list[int] = []
    for first_text, length_text in runs:
        first = whole_number(first_text, f"{what}: a first page", 0, pool_pages)
        length = whole_number(length_text, f"{what}: a run's length", 1, pool_pages + 1 - first)
        pages += range(first, first + length)
        if len(pages) > pool_pages + 1:
            break
    if not pages or len(set(pages)) != len(pages):
        raise ConfigError(f"{what} must list at least one page, and none twice")
    return pages


def aged_page_maps(count: int = 48, pool_pages: int = 8192) -> PageMaps:
    """Requests shaped like an aged pool's: 590 pages in 124 runs on prefill, 12 on decode."""
    rng = random.Random(0)
    sizes = [rng.randrange(280, 900) for _ in range(count)]
    return PageMaps(
        pool_pages,
        [
            PageMap(in_runs(n, n * 124 // 590, pool_pages, rng), in_runs(n, 12, pool_pages, rng))
            for n in sizes
        ],
    )


def in_runs(num_pages: int, num_runs: int, pool_pages: int, rng: random.Random) -> list[int]:
    """Page ids in `num_runs` shuffled runs, none touching another."""
    cuts = [0, *sorted(rng.sample(range(1, num_pages), num_runs - 1)), num_pages]
    gaps = sorted(rng.sample(range(1, pool_pages - num_pages + 2), num_runs))
    runs = [range(a + gap, b + gap) for (a, b), gap in zip(pairwise(cuts), gaps, strict=True)]
    rng.shuffle(runs)
    return [page for run in runs for page in run]


def squeezed(pages: Sequence[int]) -> list[int]:
    """The same runs in the same order, with gaps of one page: they fit a far smaller pool."""
    moved, next_page = {}, 0
    for previous, page in pairwise([-2, *sorted(pages)]):
        next_page += 1 if page == previous + 1 else 2
        moved[page] = next_page
    return [moved[page] for page in pages]


def count_runs(pages: Sequence[int]) -> int:
    return sum(page != previous + 1 for previous, page in pairwise([-2, *pages]))
