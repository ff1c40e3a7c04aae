"""Sharded KV, as a feature of a scheduler: its hooks into SGLang."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.compat.feature import Context, Feature, stop_server
from sgl_dsv4_pools.compat.sharding import (
    DSV4PoolConfigurator,
    ShardingAdder,
    ShardingBackend,
    ShardingMetadata,
    ShardingReq,
    ShardingScheduler,
)
from sgl_dsv4_pools.config.features import SHARD
from sgl_dsv4_pools.config.sharding import FLAG, NEEDS_FLASH_MLA
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.sharding import ExchangeSizes, PageShard
from sgl_dsv4_pools.indexer.hooks import OURS
from sgl_dsv4_pools.sharding.group import MAX_TIMEOUT_S
from sgl_dsv4_pools.sharding.peer_memory import NoPeerAccess
from sgl_dsv4_pools.sharding.server.layers import ShardedLayers
from sgl_dsv4_pools.sharding.server.peers import MappedPages, connect_or_stop
from sgl_dsv4_pools.sharding.server.pool import PageShardPool
from sgl_dsv4_pools.sharding.server.ranks import barrier_timeout_s, least_of_ranks, shard_group
from sgl_dsv4_pools.sharding.server.refusals import require_shardable
from sgl_dsv4_pools.sharding.server.same_pages import SamePages
from sgl_dsv4_pools.sharding.server.sender import as_shard_sender
from sgl_dsv4_pools.sharding.server.sizing import ShardedPoolConfigurator, exchange_sizes


class Sharding(Feature):
    """It is made whenever its flag is given, so that it can refuse a server that it is off for."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        shard = self._shard = PageShard(get_parallel().attn_tp_rank, get_parallel().attn_tp_size)
        self._peers: MappedPages | None = None
        context.pool_class = PageShardPool.of(shard, self._peers_of)
        context.least_of_ranks = least_of_ranks
        if shard.world > 1 and "prefill" in context.server.roles:
            context.adapt_manager = lambda manager: as_shard_sender(manager, shard)

    def hooks(self) -> Iterator[Hook]:
        yield ShardingScheduler.init_model_config, "AFTER", self._require_shardable
        if SHARD in self.context.off:
            return
        yield DSV4PoolConfigurator, "REPLACE", ShardedPoolConfigurator
        yield ShardingBackend.constructor, "AFTER", self._attach
        yield ShardingBackend._forward_attention, "AROUND", _attend
        yield ShardingMetadata.init_compression_metadata, "AFTER", self._store_own
        yield ShardingAdder.add_one_req, "AROUND", self._add_what_fits
        yield ShardingScheduler.run_batch, "BEFORE", SamePages(least_of_ranks).before_step

    def start(self) -> None:
        # Until now one rank may have been building kernels for all.
        if self._peers is not None:
            self._peers.memory.set_timeout(barrier_timeout_s())

    @cached_property
    def _sizes(self) -> ExchangeSizes:
        return exchange_sizes(self.context.scheduler.model_config)

    def _require_shardable(self, *_: object) -> None:
        require_shardable(self.context.settings, self.context.scheduler.model_config)

    def _peers_of(self, pool: PageShardPool) -> MappedPages:
        """Every rank makes its first call together."""
        if self._peers is None:
            connect = connect_or_stop(shard_group(MAX_TIMEOUT_S), stop_server)
            try:
                self._peers = MappedPages(pool, self._sizes, connect)
            except NoPeerAccess as error:
                raise StartupError(
                    f"dsv4-pools: {FLAG} needs GPUs that can map each other's pools, and {error}. "
                    "Turn expandable_segments and Mooncake's own allocator off, or drop the flag."
                ) from None
        return self._peers

    def _attach(self, _: None, backend: ShardingBackend, *__: object, **___: object) -> None:
        """Put the sharded layers in the place of the backend's bounded indexer."""
        pool, settings = backend.token_to_kv_pool, self.context.settings
        if not (indexer := getattr(backend, OURS, None)):
            return  # a draft's
        listed = settings.shard_replicate_queries
        if listed and not _calls_flash_mla(backend):
            raise StartupError(f"dsv4-pools: {NEEDS_FLASH_MLA}")
        replicating = pool.c4_layers if isinstance(listed, str) else listed or ()
        stride = settings.shard_stride or 1
        layers = ShardedLayers(pool, self._peers_of(pool), indexer, stride, replicating)
        setattr(backend, OURS, layers)

    def _store_own(self, _: None, core: ShardingMetadata, *__: object, **___: object) -> None:
        if core.has_c4:
            core.c4_out_loc = self._shard.local_slots(core.c4_out_loc)

    def _add_what_fits(
        self,
        stock: Callable[..., object],
        adder: ShardingAdder,
        req: ShardingReq,
        *args: object,
        **kwargs: object,
    ) -> object:
        """The pages of a prefill batch's prompts must fit the slabs together."""
        from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

        lengths = (len(each.full_untruncated_fill_ids) for each in (*adder.can_run_list, req))
        pages = sum(ceil_div(tokens, LOGICAL_PAGE_TOKENS) for tokens in lengths)
        if adder.can_run_list and pages > self._sizes.gathered_pages:
            return AddReqResult.OTHER
        return stock(adder, req, *args, **kwargs)


def _attend(
    stock: Callable[..., object], backend: ShardingBackend, *args: Any, **kwargs: object
) -> object:
    layer, batch = args[3:5]  # after q, k and v
    ours, ratios = getattr(backend, OURS, None), backend.token_to_kv_pool.compression_ratios
    if not ours or ratios[layer.layer_id] != 4 or batch.forward_mode.is_idle():
        return stock(backend, *args, **kwargs)
    with ours.attending(backend, layer, batch):
        return stock(backend, *args, **kwargs)


def _calls_flash_mla(backend: ShardingBackend) -> bool:
    from sglang.srt.runtime_context import get_platform

    return not (backend.trtllm_attn or backend.mega_attn or get_platform().is_sm120)
