"""Neighbours' hits and the host folder, as a feature of a scheduler."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult
from sglang.srt.mem_cache.cpp_utils.native_hash import get_native_hash
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_lora, get_model, get_parallel

from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.compat.node import NodeAdder, NodeBatch, NodeReq, NodeScheduler
from sgl_dsv4_pools.config.features import HOST_DIR, NEIGHBOURS, UNSHARED
from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.device.ranks import this_rank
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.fetcher import Load
from sgl_dsv4_pools.hicache.node.files import TierFiles
from sgl_dsv4_pools.hicache.node.folder import TierFolder
from sgl_dsv4_pools.hicache.node.hashes import chained_hashes
from sgl_dsv4_pools.hicache.node.tier import NodeTier
from sgl_dsv4_pools.hicache.storage.checkpoint import fingerprint
from sgl_dsv4_pools.hicache.storage.weight_names import name_of

logger = logging.getLogger(__name__)

_UNCHUNKED_TOKENS = 8192  # about what a step computes without chunked prefill


class NodeTierFeature(Feature):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tier: NodeTier | None = None
        self._has_run = self._has_prefilled = False
        self._adders_with_a_hold = WeakSet[NodeAdder]()  # SGLang makes one for each step
        self._names: dict[str, str] = {}
        path = None if HOST_DIR in context.off else context.settings.host_dir
        try:
            host_dir = TierFolder.given(Path(path), OPTIONS["host_dir"].flag) if path else None
        except ConfigError as error:
            raise StartupError(f"dsv4-pools: {error}") from None
        model, rank = get_model().model_path, get_parallel().dp_rank or 0
        self._files = TierFiles(host_dir, TierFolder.of_this_launch(), model, rank)
        context.tier_files, context.cache_class = self._files, NodeCache

    def hooks(self) -> Iterator[Hook]:
        yield NodeScheduler._prefetch_kvcache, "BEFORE", self._note_arrival
        yield NodeScheduler.run_batch, "BEFORE", self._note_batch
        yield NodeAdder.add_one_req, "AROUND", self._add_unless_held

    def start(self) -> None:
        context, ranks = self.context, this_rank()
        cache, copy = context.scheduler.tree_cache, context.host_copy
        reason = None
        if copy is None or not isinstance(cache, NodeCache) or cache.disable:
            reason = "see the host tier's line"
        elif copy.sizes.sharers != get_parallel().attn_tp_size:
            reason = UNSHARED
        if not (reason := ranks.first_of(reason)):
            self._adapters = _describe_adapters()
            tier = NodeTier(
                cache, copy, self._files, self._author, self._load, context.metric_labels
            )
            if not (reason := tier.start(ranks, NEIGHBOURS in context.active)):
                self._tier = tier
        # With neither a store nor events, stock SGLang never compiles its page hash.
        if isinstance(cache, NodeCache) and not (
            cache.enable_storage or cache.tree_core.kv_events.enabled
        ):
            get_native_hash.register(RadixKey, chained_hashes)
        if reason:
            self._files.abandon()
            for feature in (NEIGHBOURS, HOST_DIR):
                context.turn_off(feature, reason)
        elif self._files.why_unnamed:
            context.turn_off(HOST_DIR, self._files.why_unnamed)

    def _author(self) -> str | None:
        name = self.context.sole_author()
        if name and name not in self._names:
            self._names[name] = name_of([name, self._adapters])
        return name and self._names[name]

    @property
    def _chunk(self) -> int:
        scheduler: NodeScheduler = self.context.scheduler
        return scheduler.chunked_prefill_size or _UNCHUNKED_TOKENS

    def _load(self) -> Load:
        scheduler: NodeScheduler = self.context.scheduler
        assert self._tier
        imports = self._tier.imports
        has_queue = len(scheduler.waiting_queue) > len(imports.held) + len(imports.new)
        has_backlog = has_queue or scheduler.chunked_req is not None
        may_sleep = scheduler.idle_sleeper is not None
        load = Load(not self._has_run, self._has_prefilled, has_backlog, self._chunk, may_sleep)
        self._has_run = self._has_prefilled = False
        return load

    def _note_batch(self, _: object, batch: NodeBatch, *__: object, **___: object) -> None:
        self._has_run = True
        self._has_prefilled |= batch.is_extend_in_batch or batch.forward_mode.is_extend()

    def _note_arrival(self, _: object, req: NodeReq, storage_hit_end: int | None = None) -> None:
        if self._tier and not req.is_retracted and not req.storage_prefetch_retry_attempts:
            self._tier.note_arrival(req)

    def _add_unless_held(
        self, stock: Callable[..., object], adder: NodeAdder, req: NodeReq, *args: Any, **more: Any
    ) -> object:
        """Only short requests pass a held one, which would wait for all of a long one's chunks."""
        if self._tier and self._tier.imports.holds(req):
            self._adders_with_a_hold.add(adder)
            return AddReqResult.CONTINUE
        if self._adders_with_a_hold and adder in self._adders_with_a_hold:
            uncached = len(req.full_untruncated_fill_ids) - req.prefix_len - req.host_hit_length
            if uncached > self._chunk:
                return AddReqResult.CONTINUE
        return stock(adder, req, *args, **more)


def _describe_adapters() -> list[object]:
    """SGLang names a start-up adapter after its path, which may later hold another one."""
    described: list[object] = []
    for adapter in get_lora().lora_paths or ():
        config = Path(adapter.lora_path, "adapter_config.json")
        files = fingerprint(adapter.lora_path) if config.exists() else None
        this_launch = TierFolder.of_this_launch().path.name
        described.append([files.digest, config.read_text()] if files else this_launch)
    return described
