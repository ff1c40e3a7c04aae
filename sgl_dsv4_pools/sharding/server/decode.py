"""A decode or verify batch: each rank scores its own keys, and fetches the top k of all."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sgl_dsv4_pools.compat.attention import PagedIndexerMetadata
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.indexer.backend import BoundedIndexer
from sgl_dsv4_pools.indexer.fold import select_keys
from sgl_dsv4_pools.kernels.scores import Queries
from sgl_dsv4_pools.kernels.shard_select import TopKIndices, own_pages
from sgl_dsv4_pools.kernels.top_k import Selection
from sgl_dsv4_pools.sharding.server.peers import MappedPages
from sgl_dsv4_pools.sharding.server.pool import PageShardPool


class DistributedTopK:
    """With a `stride`, the layers in between take an earlier one's top-k indices."""

    def __init__(
        self, pool: PageShardPool, peers: MappedPages, indexer: BoundedIndexer, stride: int
    ) -> None:
        self._pool, self._peers, self._indexer = pool, peers, indexer
        self._scoring_layers = pool.c4_layers[::stride]

    def begin(self, queries: Queries, metadata: PagedIndexerMetadata) -> None:
        """Once in each forward pass."""
        self._table = queries.page_table
        own = self._own = own_pages(self._table, queries.lengths, self._pool.shard)
        self._scoring = self._indexer.scoring_for_shard(metadata, own.lengths)
        shape = (2, len(own.lengths), self._peers.sizes.k)
        # Our top-k fills the spare with the keys' ranks, and SGLang's with slots that go unused.
        self._keys, self._spare = own.table.new_empty(shape)
        if self._scoring.fold.route == "rows":
            from sglang.kernels.ops.attention.dsv4 import plan_topk_v2

            slices = own.lengths.split(self._scoring.fold.rows)
            self._top_k_plans = [plan_topk_v2(lengths) for lengths in slices]

    def write_candidates(self, layer: int, queries: Queries) -> None:
        """The top k of this rank's own keys, for all ranks to merge."""
        if layer not in self._scoring_layers:
            return
        own, (fold, scorer, group, scratch) = self._own, self._scoring
        queries = queries._replace(lengths=own.lengths, page_table=own.table, group=group)
        pages = self._pool.own_pages("c4_indexer", layer)
        out, self._rows_done = Selection(None, self._keys, self._spare), 0
        select_keys(fold, scorer, queries, pages, out, scratch, self._write_by_rows)
        if fold.route != "rows":
            self._peers.write_candidates(0, self._spare, self._keys, own.columns)

    def top_k(self, layer: int) -> TopKIndices:
        return self._peers.top_k(layer, self._table, layer in self._scoring_layers)

    @contextmanager
    def fetched(self, layer: int, places: torch.Tensor, group: int) -> Iterator[None]:
        """Meanwhile the layer's records are the selected ones, at `places`."""
        self._peers.fetch_records(layer, self.top_k(layer), group, places)
        with self._pool.standing_in("c4", layer, self._peers.slabs["c4"]):
            yield

    def _write_by_rows(self, scores: torch.Tensor, some: Queries, out: Selection) -> None:
        """SGLang's top-k names keys alone, so their candidates are made while the scores last."""
        from sglang.kernels.ops.attention.dsv4 import topk_transform_paged_v2

        first, (_, keys, unused_slots) = self._rows_done, out
        plan = self._top_k_plans[first // self._scoring.fold.rows]
        topk_transform_paged_v2(
            scores, some.lengths, some.page_table, unused_slots, PAGE_KEYS, plan, keys
        )
        self._peers.write_candidates(first, scores, keys, self._own.columns[first:])
        self._rows_done += len(some.lengths)
