"""Which rank holds a c4 record, and which query heads a rank computes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.sharding import IntOrTensor

MAX_WORLD = 64
_BF16_BYTES, _FP32_BYTES = 2, 4


@dataclass(frozen=True)
class Shards:
    """Records dealt to `world` ranks in turn, `block` at a time.

    A stripe is `world` logical pages, and fills one physical page on each rank. Requests hold
    whole stripes, so the methods serve a record's position and its slot in the pool alike.
    """

    world: int
    block: int = PAGE_KEYS

    def __post_init__(self) -> None:
        if type(self.world) is not int or not 1 <= self.world <= MAX_WORLD:
            raise ConfigError(f"world must be from 1 to {MAX_WORLD} ranks, got {self.world!r}")
        if type(self.block) is not int or self.block < 1 or PAGE_KEYS % self.block:
            raise ConfigError(f"block must divide a page's {PAGE_KEYS} records, got {self.block!r}")

    def owner(self, record: IntOrTensor) -> IntOrTensor:
        return record // self.block % self.world

    def local(self, record: IntOrTensor) -> IntOrTensor:
        """Its index among its owner's records."""
        return record // (self.world * self.block) * self.block + record % self.block

    def record(self, rank: int, local: IntOrTensor) -> IntOrTensor:
        return (local // self.block * self.world + rank) * self.block + local % self.block

    def visible(self, rank: int, count: IntOrTensor) -> IntOrTensor:
        """How many of the first `count` records `rank` holds."""
        turn = self.world * self.block
        rest = count % turn - rank * self.block
        clamped = min(max(rest, 0), self.block) if type(rest) is int else rest.clamp(0, self.block)
        return count // turn * self.block + clamped


class QueryReplication:
    """The layers on which every rank computes all query heads, so that no record moves."""

    def __init__(
        self,
        model: ModelShape,
        shards: Shards,
        num_heads: int,
        layers: Collection[int] | Literal["all"] = (),
    ) -> None:
        if num_heads < 1 or num_heads % shards.world:
            raise ConfigError(f"{num_heads} heads do not divide over {shards.world} ranks")
        known = range(len(model.ratios) + max(model.draft_layers, 1))
        listed = known if layers == "all" else layers
        is_list = isinstance(listed, Collection) and not isinstance(listed, str | bytes)
        if not is_list or any(type(layer) is not int or layer not in known for layer in listed):
            raise ConfigError(
                f'list layers from 0 to {known[-1]}, or spell out "all"; got {repr(layers)[:60]}'
            )
        self.num_heads, self._own = num_heads, num_heads // shards.world
        self.shards, self._head_dim = shards, model.head_dim
        self.layers = frozenset(listed) & set(model.owners(4, range(len(model.ratios))))

    def own_heads(self, rank: int) -> range:
        return range(rank * self._own, (rank + 1) * self._own)

    def heads(self, layer: int, rank: int) -> range:
        """The heads whose queries `rank` must compute on `layer`."""
        return range(self.num_heads) if layer in self.layers else self.own_heads(rank)

    def weight_bytes(self, q_lora_rank: int) -> int:
        """What a rank adds in fp8 query projections, over all listed layers."""
        return len(self.layers) * (self.num_heads - self._own) * self._head_dim * q_lora_rank

    def activation_bytes(self, rows: int) -> int:
        """What one layer's call adds: other ranks' queries, and fp32 partials out and in."""
        if not self.layers:
            return 0
        queries = (self.num_heads - self._own) * self._head_dim * _BF16_BYTES
        outputs = self.num_heads * self._head_dim * _BF16_BYTES
        partials = self.num_heads * (self._head_dim + 1) * _FP32_BYTES  # with a log-sum-exp
        return rows * (queries + outputs + 2 * partials)
