"""How the indexer scores `rows` x `keys` within a cap on its scratch memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.pages import ceil_div

PAGE_KEYS = 64
HEAD_DIM = 128
KEY_BYTES = HEAD_DIM + 4  # fp8 values and an fp32 scale
MAX_ROWS = 1024  # in one call of our scorer
DEFAULT_CAPACITIES = (1, 2, 4, 8, 16, 28)
_TILES = (32768, 16384, 8192, 4096, 2048)
_LEAST_K = 16
_STREAMING_PLANES = 4  # two buffers, each of a carry and a tile's candidates
_ROUNDING_BYTES = 4 << 20  # torch rounds its blocks up
_MERGE_CANDIDATES = 16384  # what one program can hold
_ROW_ALIGN_KEYS = 256  # DeepGEMM's
_ROW_EXTRA_BYTES = 32  # a row's clamped lengths and top-k plan

Route = Literal["rows", "two-level", "streaming"]


@dataclass(frozen=True)
class Fold:
    """Score `rows` rows and `span_keys` keys at a time.

    "rows" hands whole rows of scores to another top-k. "two-level" keeps each tile's top k
    in a plane, and merges the planes. "streaming" merges each tile into a carry.
    """

    route: Route
    k: int
    rows: int
    span_keys: int
    tile_keys: int = 0
    planes: int = 0

    @property
    def score_values(self) -> int:
        return self.rows * self.span_keys

    @property
    def plane_values(self) -> int:
        return self.rows * self.planes * 2 * self.k

    @property
    def scratch_bytes(self) -> int:
        return 4 * (self.score_values + self.plane_values)


def full_scores_bytes(rows: int, keys: int) -> int:
    """What SGLang's own path allocates in one call."""
    return rows * _aligned(keys) * 4


def plan_fold(
    rows: int,
    keys: int,
    k: int,
    cap_bytes: int,
    *,
    group: int = 1,
    max_rows: int = MAX_ROWS,
    gathers: bool = False,
    by_rows: bool = False,
) -> Fold:
    """The first route and the widest tile at which `group` rows fit. Calls take whole groups.

    `gathers`: the scorer copies a span's keys. `by_rows`: a top-k for whole rows is at hand.
    """
    if not _LEAST_K <= k <= _TILES[-1] or k != _next_power_of_2(k):
        raise ConfigError(
            f"the indexer keeps a power of two of keys, {_LEAST_K} to {_TILES[-1]}; got {k}"
        )
    usable = cap_bytes - min(cap_bytes // 8, _ROUNDING_BYTES)
    for one_row in _folds_of_one_row(keys, k, by_rows):
        room = usable - one_row.span_keys * KEY_BYTES if gathers else usable
        fit = room // (one_row.scratch_bytes + _ROW_EXTRA_BYTES)
        if fit >= min(rows, group):
            most = min(fit, max(max_rows, group))
            return replace(one_row, rows=rows if rows <= most else most // group * group)
    raise ConfigError(
        f"{cap_bytes >> 20} MiB of indexer scratch cannot hold {min(rows, group)} rows. "
        "Raise --dsv4-pools-indexer-scratch-mb, or the library's scratch_mb."
    )


def _folds_of_one_row(keys: int, k: int, by_rows: bool) -> Iterator[Fold]:
    """In the order in which they are preferred."""
    if by_rows:
        yield Fold("rows", k, 1, _aligned(keys))
    for tile in _TILES:
        tiles = max(ceil_div(keys, tile), 1)
        if k * _next_power_of_2(tiles) <= _MERGE_CANDIDATES:
            yield Fold("two-level", k, 1, _aligned(keys), tile, tiles)
            yield Fold("two-level", k, 1, tile, tile, tiles)
        yield Fold("streaming", k, 1, tile, tile, _STREAMING_PLANES)


def bank_capacities(max_requests: int, rows_a_request: int) -> list[int]:
    """Batch sizes to plan for: the defaults, doubled up to the server's and the kernel's limits."""
    limit = min(max_requests, MAX_ROWS // rows_a_request)
    if limit <= 0:
        return []
    capacities = list(DEFAULT_CAPACITIES)
    while capacities[-1] < limit:
        capacities.append(2 * _next_power_of_2(capacities[-1]))
    return [capacity for capacity in capacities if capacity < limit] + [limit]


def _next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _aligned(keys: int) -> int:
    return max(ceil_div(keys, _ROW_ALIGN_KEYS), 1) * _ROW_ALIGN_KEYS
