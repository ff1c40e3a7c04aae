"""A replicated pool and one rank's sharded pool, with the same made-up records in both."""

from collections.abc import Sequence

import torch

from sgl_dsv4_pools.geometry.indexer_scratch import HEAD_DIM, PAGE_KEYS
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.sharding import Queries, Shards
from sgl_dsv4_pools.sharding.pools import ShardedPool
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.indexer import HEADS, fill_keys

RECORD_FIELDS, KEY_FIELDS = (576, 8), (HEAD_DIM, 4)  # bytes of the values, and of the scales
_FP8_VALUES, _BF16_VALUES = 448, 64  # of a record
_SCALE_EXPONENTS = (125, 129)  # with a bias of 127: scales from a quarter to 2


def fields(pages: torch.Tensor, records: int, widths: Sequence[int]) -> list[torch.Tensor]:
    """[pages, records, width] views of pages that hold one field after another."""
    sizes = [records * width for width in widths]
    parts = pages.view(torch.uint8)[:, : sum(sizes)].split(sizes, 1)
    return [part.unflatten(1, (records, -1)) for part in parts]


def fill_records(pages: torch.Tensor, records: int) -> None:
    """Values in fp8 and then in bf16, and the exponents of the fp8 values' scales."""
    values, scales = fields(pages, records, RECORD_FIELDS)
    shape = (*values.shape[:2], _FP8_VALUES + _BF16_VALUES)
    random = torch.randn(shape, dtype=torch.bfloat16, device=pages.device)
    values[..., :_FP8_VALUES] = random[..., :_FP8_VALUES].to(torch.float8_e4m3fn).view(torch.uint8)
    values[..., _FP8_VALUES:] = random[..., _FP8_VALUES:].contiguous().view(torch.uint8)
    scales.random_(*_SCALE_EXPONENTS)


class PoolPair:
    """Every rank draws the same values. Each of `requests` has `stripes` scattered stripes."""

    def __init__(
        self, shape: ModelShape, shards: Shards, rank: int, requests: int, stripes: int, device: str
    ) -> None:
        torch.manual_seed(0)
        world, tokens = shards.world, requests * stripes * shards.world * LOGICAL_PAGE_TOKENS
        self.sharded = runtime.build_pool(
            ShardedPool, shape, tokens, device, shards=shards, shard_rank=rank
        )
        with_reserved_stripe = tokens + world * LOGICAL_PAGE_TOKENS
        self.replicated = runtime.build_pool(TokenToKVPool, shape, with_reserved_stripe, device)
        order = 1 + torch.randperm(requests * stripes, device=device).view(requests, stripes, 1)
        self.page_table = (order * world + torch.arange(world, device=device)).flatten(1).int()
        self._num_pages = with_reserved_stripe // LOGICAL_PAGE_TOKENS
        for layer, ratio in enumerate(shape.ratios):
            if ratio:
                records = LOGICAL_PAGE_TOKENS // ratio
                fill_records(self.replicated.get_extra_key_buffer(layer), records)
                self._deal(layer, "get_extra_key_buffer", records, RECORD_FIELDS)
            if ratio == 4:
                fill_keys(self.replicated.get_index_k_with_scale_buffer(layer))
                self._deal(layer, "get_index_k_with_scale_buffer", PAGE_KEYS, KEY_FIELDS)

    def queries(self, lengths: Sequence[int], group: int, correlation: float = 0) -> Queries:
        """`lengths` are by row, in keys. One request's queries and weights are correlated."""
        device, requests = self.page_table.device, len(lengths) // group

        def draw(*shape: int) -> torch.Tensor:
            common, own = (torch.randn(requests, n, *shape, device=device) for n in (1, group))
            return (common * correlation**0.5 + own * (1 - correlation) ** 0.5).flatten(0, 1)

        return Queries(
            draw(HEADS, HEAD_DIM).to(torch.float8_e4m3fn),
            draw(HEADS),
            torch.tensor(lengths, dtype=torch.int32, device=device),
            self.page_table[:requests].repeat_interleave(group, 0),
            group,
        )

    def holds(self, layer: int, slots: torch.Tensor, pages: torch.Tensor, at: torch.Tensor) -> bool:
        """Whether `pages` have, at `at`, the bytes of the replicated pool's c4 `slots`."""
        if not torch.equal(slots < 0, at < 0):
            return False
        wanted = records_at(self.replicated.get_extra_key_buffer(layer), slots[slots >= 0])
        return torch.equal(wanted, records_at(pages, at[at >= 0]))

    def _deal(self, layer: int, getter: str, records: int, widths: Sequence[int]) -> None:
        slots = torch.arange(self._num_pages * records, device=self.page_table.device)
        local = self.sharded.local_slots(layer, slots)
        slots, local = slots[local >= 0], local[local >= 0]
        both = (getattr(pool, getter)(layer) for pool in (self.replicated, self.sharded))
        for source, target in zip(*(fields(pages, records, widths) for pages in both), strict=True):
            target[local // records, local % records] = source[slots // records, slots % records]


def records_at(pages: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The bytes of these c4 records."""
    at = slots // PAGE_KEYS, slots % PAGE_KEYS
    return torch.cat([field[at] for field in fields(pages, PAGE_KEYS, RECORD_FIELDS)], -1)
