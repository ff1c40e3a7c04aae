"""The table of hooks that turn the features on inside one scheduler."""

import json
import os
import signal
from collections.abc import Iterator
from functools import partial
from typing import Any

from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.runtime_context import get_device, get_parallel

from sgl_dsv4_pools.compat import attention, connectors, hicache, pools, server, split
from sgl_dsv4_pools.compat.seams import Hook, StartupError
from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.geometry.split import PageShard
from sgl_dsv4_pools.pd.backends import manager_class
from sgl_dsv4_pools.protocol.description import STATE_KEY
from sgl_dsv4_pools.protocol.weights import WeightDigests


class Hooks:
    def __init__(self, settings: Settings, kind: ServerKind, scheduler: server.Scheduler) -> None:
        self._settings, self._backend, self._scheduler = settings, kind.backend, scheduler
        self.off = reasons_off(settings, kind)
        self.active = [feature for feature in features.FEATURES if feature not in self.off]
        self.staging_bytes = settings.staging_bytes if features.GATHER in self.active else 0
        self.weights: WeightDigests = {}
        self._is_prefill = "prefill" in kind.roles

    def of(self, feature: str) -> Iterator[Hook]:
        """A feature's modules are imported only here: older releases lack their imports."""
        scheduler: Any = self._scheduler
        if feature == features.POOLS:
            yield pools.DeepSeekV4TokenToKVPool, "REPLACE", self._pool_class()
            if self._settings.shard_kv:  # also where that feature is off
                yield split.SplitScheduler.init_model_config, "AFTER", self.split.refuse
        elif feature in (features.HANDOFF, features.PAIRING):
            from sgl_dsv4_pools.pd.request import STEPS

            yield from STEPS[feature]
            if feature == features.PAIRING:
                yield server.SchedulerState.get_internal_state, "AFTER", self._add_description
            if feature == features.PAIRING or features.PAIRING in self.off:  # once for both
                self._manager = manager_class(self._backend)
                yield connectors.PDFunctions.get_kv_class, "AFTER", self._our_manager
        elif feature == features.GATHER:
            yield server.KVCacheConfigurator._profile_available_bytes, "AFTER", self._less_staging
        elif feature == features.BEST_FIT:
            yield pools.DecodeFunctions.alloc_for_decode_prealloc, "BEFORE", self._order_pages
        elif feature == features.HOST:
            from sgl_dsv4_pools.host.tier import tier_of_this_rank

            tier = self.tier = tier_of_this_rank(self._settings, self.off, rank_labels())
            if get_device().device == "cuda":
                yield (
                    server.KVCacheConfigurator._profile_available_bytes,
                    "AFTER",
                    tier.less_pinning,
                )
            yield hicache.SizingFunctions.auto_size_hicache, "AROUND", tier.sizing
            yield hicache.AssemblerFunctions._deepseek_v4_num_host_pages, "AROUND", tier.page_counts
            yield hicache.RegistryFunctions.create_unified_radix_cache, "AROUND", tier.create_cache
        elif feature == features.STORAGE_CHECK:
            from sgl_dsv4_pools.host.storage_check import StorageCheck
            from sgl_dsv4_pools.pd.weights import digest_weights

            self.storage_check = StorageCheck(scheduler, digest_weights)
            yield from self.storage_check.hooks()
        elif feature == features.INDEXER:
            from sgl_dsv4_pools.indexer import hooks as indexer

            backend = attention.DeepseekV4AttnBackend
            indexer.widen_page_table_kernel()
            yield backend.constructor, "AFTER", indexer.attacher(self._settings.scratch_bytes)
            yield backend.make_forward_metadata_from_raw_verify, "AFTER", indexer.plan_verify
            yield backend.make_forward_metadata_from_raw_decode, "AFTER", indexer.plan_decode
            yield backend.forward_c4_indexer, "AROUND", indexer.forward
        elif feature == features.WEIGHTS_CHECK:
            updater = server.SchedulerWeightUpdaterManager
            yield updater.update_weights_from_disk, "AFTER", self.digest_weights
            yield updater.update_weights_from_ipc, "AFTER", self.digest_weights
            yield updater.end_weight_update, "AFTER", self.digest_weights
        elif feature == features.RETRACTION:
            from sgl_dsv4_pools.host.retraction import Retractions

            limit_bytes = self._settings.retraction_bytes
            self.retractions = Retractions(scheduler, limit_bytes, rank_labels())
            yield from self.retractions.hooks()
        elif feature == features.DECODE_CACHE:
            from sgl_dsv4_pools.pd.delta import delta_hooks

            yield from delta_hooks(rank_labels())
        elif feature == features.LAYOUT_CHECK:
            from sgl_dsv4_pools.pd.layout_check import LayoutCheck

            yield from LayoutCheck(self._options).hooks()
            yield server.SchedulerState.get_internal_state, "AFTER", self._add_description
        elif feature == features.VERIFY:
            from sgl_dsv4_pools.pd.canaries import Canaries

            yield from Canaries().hooks()
        elif feature == features.CHECKSUM:
            from sgl_dsv4_pools.pd.checksum import Checksums
            from sgl_dsv4_pools.pd.trouble import trouble_of

            trouble = trouble_of(tuple(rank_labels().items()))
            yield from Checksums(scheduler, self._settings.checksum_share or 1, trouble).hooks()
        elif feature == features.EARLY_SEND:
            from sgl_dsv4_pools.pd.early import HostHitSend, SendBeforeCaching

            yield from HostHitSend().hooks()
            yield from SendBeforeCaching().hooks()
        elif feature == features.SHARD:
            yield from self.split.hooks()
        elif feature == features.WINDOW_FIT:
            from sgl_dsv4_pools.pools.windows import add_chunk

            yield server.PrefillAdder.add_chunked_req, "AROUND", partial(add_chunk, scheduler)

    def _pool_class(self) -> type:
        from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

        if not self._settings.shard_kv:
            return TokenToKVPool
        from sgl_dsv4_pools.split.pool import SplitPool
        from sgl_dsv4_pools.split.server import SplitServer

        scheduler: Any = self._scheduler
        shard = PageShard(get_parallel().attn_tp_rank, get_parallel().attn_tp_size)
        self.split = SplitServer(
            self._settings, shard, lambda: scheduler.model_config, _stop_server
        )
        return SplitPool.of(shard, self.split.peers_of)

    def digest_weights(self, *_: object, **__: object) -> None:
        from sgl_dsv4_pools.pd.weights import digest_weights

        updater: server.SchedulerWeightUpdaterManager = self._scheduler.weight_updater
        if "weights" not in updater.offload_tags:  # else they are not in memory
            self.weights = digest_weights(updater.tp_worker.model_runner.model.named_parameters())

    def start_best_fit(self) -> None:
        from sgl_dsv4_pools.pools.best_fit import BestFit

        allocator: Any = self._scheduler.token_to_kv_pool_allocator
        stream = self._scheduler.forward_stream if get_device().device == "cuda" else None
        agree = self.split.least_of_ranks if self._settings.shard_kv else int
        self._best_fit = BestFit(
            getattr(allocator, "full_attn_allocator", allocator), stream, agree
        )

    def _our_manager(self, found: type, transfer_backend: Any, class_type: Any) -> type:
        if (transfer_backend.value, class_type.name) != (self._backend, "MANAGER"):
            return found
        if not issubclass(self._manager, found):
            raise bypassed("KV manager", found)
        options = self._manager.options = self._options()
        if options.shard.world > 1 and self._is_prefill:
            from sgl_dsv4_pools.pd.shards import as_shard_sender

            if not options.description.fields.get("sends_shards"):
                raise StartupError(
                    "dsv4-pools: a prefill with --dsv4-pools-shard-kv needs the handoff's loop. "
                    "Install a C++ compiler, or name one in CXX."
                )
            return as_shard_sender(self._manager, options.shard)
        return self._manager

    def _options(self) -> Any:
        from sgl_dsv4_pools.pd.options import Options, describe
        from sgl_dsv4_pools.pd.send import relay

        pool = self._scheduler.token_to_kv_pool_allocator.get_kvcache()
        return Options(
            self.active,
            pool.layout,
            describe(
                pool, self._backend, features.HANDOFF in self.active and bool(relay.library())
            ),
            self.staging_bytes,
            rank_labels(),
            _stop_server,
            lambda: self.weights,
            self._settings.map_fabric,
            pool.shard,
            pool.addressed_pages,
        )

    def _add_description(self, reply: Any, *_: object, **__: object) -> None:
        options = self._options()
        state = reply.internal_state[STATE_KEY] = json.loads(options.description.encode())
        state |= {"weights": self.weights, "features": self.active}
        state["not_ready"] = options.trouble.why_not_ready()

    def _less_staging(self, available_bytes: int, *_: object, **__: object) -> int:
        if available_bytes <= self.staging_bytes:
            raise StartupError(
                f"dsv4-pools: {self.staging_bytes >> 20} MiB of staging would use up the "
                f"{available_bytes >> 20} MiB left for the KV cache. "
                "Lower --dsv4-pools-staging-mb or raise --mem-fraction-static."
            )
        return available_bytes - self.staging_bytes

    def _order_pages(self, *_: object, delta_len: int, **__: object) -> None:
        self._best_fit.prepare(delta_len)


def rank_labels() -> dict[str, str]:
    ranks = get_parallel()
    return {name: str(getattr(ranks, name) or 0) for name in ("tp_rank", "pp_rank", "dp_rank")}


def require_v4(_: None, scheduler: server.Scheduler) -> None:
    config = scheduler.model_config.hf_config
    if not is_deepseek_v4(config):
        raise StartupError(
            f"dsv4-pools: the model is {config.architectures[0]}, not DeepSeek-V4. "
            "Drop --enable-dsv4-pools (and SGLANG_ENABLE_DSV4_POOLS) for this model."
        )


def bypassed(what: str, found: type) -> StartupError:
    name = f"{found.__module__}.{found.__qualname__}"
    return StartupError(
        f"dsv4-pools: our hook did not apply: SGLang built its {what} as {name}. "
        "Remove the plugin that replaces it, or start without --enable-dsv4-pools."
    )


def _stop_server() -> None:
    """As SGLang's watchdog does. Every launcher, `Engine` too, shuts down on this signal."""
    os.kill(os.getppid(), signal.SIGQUIT)
