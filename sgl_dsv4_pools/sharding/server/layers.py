"""The c4 layers of one attention backend, over a sharded pool."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.attention import ForwardBatch
from sgl_dsv4_pools.compat.sharding import RadixAttention, ShardingBackend
from sgl_dsv4_pools.indexer.backend import BoundedIndexer
from sgl_dsv4_pools.indexer.call import IndexerCall
from sgl_dsv4_pools.sharding.server.decode import DistributedTopK
from sgl_dsv4_pools.sharding.server.peers import MappedPages
from sgl_dsv4_pools.sharding.server.pool import PageShardPool
from sgl_dsv4_pools.sharding.server.prefill import PrefillPages
from sgl_dsv4_pools.sharding.server.queries import attend_in_place, own_places


class ShardedLayers:
    """Stands where the bounded indexer does. `replicating` are the layers that move queries."""

    def __init__(
        self,
        pool: PageShardPool,
        peers: MappedPages,
        indexer: BoundedIndexer,
        stride: int = 1,
        replicating: Collection[int] = (),
    ) -> None:
        self._pool, self._peers, self._indexer = pool, peers, indexer
        self._decode, self._replicating = DistributedTopK(pool, peers, indexer, stride), replicating
        self.choose_plan, self._layers = indexer.choose_plan, pool.c4_layers

    def forward(
        self, stock: Callable[..., None], backend: ShardingBackend, *args: Any, **kwargs: Any
    ) -> None:
        """Around `forward_c4_indexer`."""
        call = IndexerCall(*args, **kwargs)
        if call.batch.forward_mode.is_idle():
            return
        layer, metadata = call.indexer.layer_id, backend.forward_metadata.indexer_metadata
        if _is_decode_or_verify(call.batch):
            queries = call.queries(backend)
            if layer == self._layers[0]:
                self._decode.begin(queries, metadata)
            self._decode.write_candidates(layer, queries)
            return
        if layer == self._layers[0]:
            self._prefill = PrefillPages(self._pool, self._peers, call.batch, metadata.page_table)
        with self._gathering_keys(backend, layer):
            self._indexer.forward(stock, backend, *args, **kwargs)

    @contextmanager
    def attending(
        self, backend: ShardingBackend, layer: RadixAttention, batch: ForwardBatch
    ) -> Iterator[None]:
        """Meanwhile SGLang's attention finds the layer's selected records."""
        at, core = layer.layer_id, backend.forward_metadata.core_metadata
        if not _is_decode_or_verify(batch):
            backend.sparse_prefill_kv_buffer.forget_head()  # it knows a layer by its address
            table = self._prefill.table
            with self._prefill.gathered("c4", at), _swapped(core, "page_table", table):
                yield
        elif at in self._replicating:
            from sglang.srt.layers.attention.deepseek_v4_backend import _create_flashmla_metadata

            places = own_places(self._decode.top_k(at).slots, self._pool.shard)
            core.c4_sparse_page_indices[: len(places)] = places
            kernel, group = backend._flash_mla_with_kvcache, get_parallel().attn_tp_group
            ours = partial(
                attend_in_place, kernel, _create_flashmla_metadata, group, layer.tp_q_head_num
            )
            with _swapped(backend, "_flash_mla_with_kvcache", ours):
                yield
        else:
            rows_a_request = 1
            if batch.forward_mode.is_target_verify():
                rows_a_request = backend.speculative_num_draft_tokens or 1
            with self._decode.fetched(at, core.c4_sparse_page_indices, rows_a_request):
                yield

    @contextmanager
    def _gathering_keys(self, backend: ShardingBackend, layer: int) -> Iterator[None]:
        """SGLang stores a prefill's new keys and then scores, so the gather must come between."""
        metadata = backend.forward_metadata.indexer_metadata
        with ExitStack() as meanwhile:

            def store_then_gather(
                prepare: Callable[..., object], *args: object, **kwargs: object
            ) -> object:
                prepared = prepare(*args, **kwargs)
                meanwhile.enter_context(self._prefill.gathered("c4_indexer", layer))
                return prepared

            for name in ("_forward_prepare_normal", "_forward_prepare_multi_stream"):
                both = partial(store_then_gather, getattr(backend, name))
                meanwhile.enter_context(_swapped(backend, name, both))
            meanwhile.enter_context(_swapped(metadata, "page_table", self._prefill.table))
            yield


def _is_decode_or_verify(batch: ForwardBatch) -> bool:
    return bool(batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify())


@contextmanager
def _swapped(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
