"""One rank of a server that shards its KV, in the shape of the SGLang methods that it joins."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_exec,
    get_parallel,
    get_server_args,
)

from sgl_dsv4_pools.compat import sharding
from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.sharding import FLAG, NEEDS_FLASH_MLA, PREFILL_GRAPHS, shard_refusals
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.sharding import ExchangeSizes, PageShard
from sgl_dsv4_pools.geometry.sharding_library import Shards
from sgl_dsv4_pools.indexer.hooks import OURS
from sgl_dsv4_pools.sharding.group import ShardGroup
from sgl_dsv4_pools.sharding.ipc import NoPeerAccess
from sgl_dsv4_pools.sharding.server.layers import ShardedLayers
from sgl_dsv4_pools.sharding.server.peers import MappedPages, SentPages, connect_or_stop
from sgl_dsv4_pools.sharding.server.pool import PageShardPool
from sgl_dsv4_pools.sharding.server.same_pages import SamePages
from sgl_dsv4_pools.sharding.server.sizing import ShardedPoolConfigurator, exchange_sizes

Stock = Callable[..., Any]
_A_DAY_S = 86400


class SplitServer:
    def __init__(
        self,
        settings: Settings,
        shard: PageShard,
        model_config: Callable[[], Any],
        stop: Callable[[], None],
    ) -> None:
        self._settings, self._shard, self._model_config = settings, shard, model_config
        self._stop = stop
        self._peers: Any = None

    def hooks(self) -> Iterator[Hook]:
        yield sharding.DSV4PoolConfigurator, "REPLACE", ShardedPoolConfigurator
        yield sharding.ShardingBackend.constructor, "AFTER", self._attach
        yield sharding.ShardingBackend._forward_attention, "AROUND", _attend
        yield sharding.DSV4AttnMetadata.init_compression_metadata, "AFTER", self._store_own
        yield sharding.ShardingAdder.add_one_req, "AROUND", self._add_what_fits
        yield (
            sharding.ShardingScheduler.run_batch,
            "BEFORE",
            SamePages(self.least_of_ranks).before_step,
        )

    def peers_of(self, pool: PageShardPool) -> MappedPages | SentPages:
        """Every rank makes its first call together."""
        if self._peers is None:
            on_gpu, ranks = get_device().device == "cuda", get_parallel().attn_tp_group.cpu_group
            group = ShardGroup(
                Shards(self._shard.world), ranks, _A_DAY_S if on_gpu else _patience_s()
            )
            try:
                self._peers = (
                    MappedPages(pool, self._sizes, connect_or_stop(group, self._stop))
                    if on_gpu
                    else SentPages(pool, group)
                )
            except NoPeerAccess as error:
                raise StartupError(
                    f"dsv4-pools: {FLAG} needs GPUs that can map each other's pools, and {error}. "
                    "Turn expandable_segments and Mooncake's own allocator off, or drop the flag."
                ) from None
        return self._peers

    def started(self) -> None:
        """Until now one rank may have been building kernels for all."""
        if isinstance(self._peers, MappedPages):
            self._peers.memory.be_patient_for(_patience_s())

    def least_of_ranks(self, count: int) -> int:
        least, group = torch.tensor(count), get_parallel().attn_tp_group.cpu_group
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group)
        return int(least)

    @cached_property
    def _shape(self) -> ModelShape:
        config = self._model_config()
        ratios = tuple(config.compress_ratios[: config.hf_config.num_hidden_layers])
        return ModelShape(ratios, tuple(config.hf_config.kv_source_layer_ids or ()))

    @cached_property
    def _sizes(self) -> ExchangeSizes:
        return exchange_sizes(self._model_config())

    def refuse(self, *_: object) -> None:
        parallel, role = get_parallel(), get_disagg().disaggregation_mode
        reasons = list(
            shard_refusals(
                self._settings,
                self._shape,
                role,
                get_disagg().disaggregation_transfer_backend,
                parallel.attn_tp_size,
                parallel.tp_size * parallel.pp_size // parallel.nnodes,
                _setting,
            )
        )
        graphs = get_exec().graph.cuda_graph_config.prefill.backend
        if role != "decode" and get_device().device == "cuda" and graphs != "disabled":
            reasons.append(PREFILL_GRAPHS)
        if reasons:
            raise StartupError(f"dsv4-pools: {' '.join(dict.fromkeys(reasons))}")

    def _attach(self, _: None, backend: Any, *__: object, **___: object) -> None:
        pool, listed = backend.token_to_kv_pool, self._settings.shard_replicate_queries
        if not (indexer := getattr(backend, OURS, None)):
            return  # a draft's
        if listed and not _calls_flash_mla(backend):
            raise StartupError(f"dsv4-pools: {NEEDS_FLASH_MLA}")
        replicating = pool.c4_layers if isinstance(listed, str) else listed or ()
        peers: Any = self.peers_of(pool)
        stride = self._settings.shard_stride or 1
        setattr(backend, OURS, ShardedLayers(pool, peers, indexer, stride, replicating))

    def _store_own(self, _: None, core: Any, *__: object, **___: object) -> None:
        if core.has_c4:
            core.c4_out_loc = self._shard.local_slots(core.c4_out_loc)

    def _add_what_fits(self, stock: Stock, adder: Any, req: Any, *args: Any, **more: Any) -> Any:
        from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

        lengths = (len(each.full_untruncated_fill_ids) for each in (*adder.can_run_list, req))
        pages = sum(ceil_div(tokens, LOGICAL_PAGE_TOKENS) for tokens in lengths)
        if adder.can_run_list and pages > self._sizes.gathered_pages:
            return AddReqResult.OTHER
        return stock(adder, req, *args, **more)


def _setting(name: str) -> Any:
    if name.startswith("--"):
        return getattr(get_server_args(), name[2:].replace("-", "_"), None)
    return getattr(envs, name).get()


def _patience_s() -> float:
    """A little less than SGLang's watchdog has, which would not name the rank."""
    return float(min(0.9 * get_server_args().watchdog_timeout, _A_DAY_S))


def _attend(stock: Stock, backend: Any, *args: Any, **kwargs: Any) -> Any:
    layer, batch = args[3:5]
    ours, ratios = getattr(backend, OURS, None), backend.token_to_kv_pool.compression_ratios
    if not ours or ratios[layer.layer_id] != 4 or batch.forward_mode.is_idle():
        return stock(backend, *args, **kwargs)
    with ours.attending(backend, layer, batch):
        return stock(backend, *args, **kwargs)


def _calls_flash_mla(backend: Any) -> bool:
    from sglang.srt.runtime_context import get_platform

    return not (backend.trtllm_attn or backend.mega_attn or get_platform().is_sm120)
