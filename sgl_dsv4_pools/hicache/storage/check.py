"""Follows a scheduler's weights, so that a storage backend serves only the pages of those."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from sglang.srt.runtime_context import get_device, get_spec

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.compat.hicache import (
    BeginWeightUpdateReqOutput,
    StorageController,
    StorageScheduler,
    StorageUpdater,
)
from sgl_dsv4_pools.config.features import STORAGE, STORAGE_CHECK
from sgl_dsv4_pools.config.hicache import ENCODER_REPLAY
from sgl_dsv4_pools.device.ranks import this_rank
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.hicache.host_pools import HostPool
from sgl_dsv4_pools.hicache.settings import setting
from sgl_dsv4_pools.hicache.storage.checkpoint import Fingerprint, fingerprint
from sgl_dsv4_pools.hicache.storage.keys import Author, KeyedBackend
from sgl_dsv4_pools.hicache.storage.markers import marker_of
from sgl_dsv4_pools.hicache.storage.weight_names import WeightNames, digest_contents, name_of
from sgl_dsv4_pools.pd.weights import digest_weights
from sgl_dsv4_pools.protocol.weights import WeightDigests

logger = logging.getLogger(__name__)

Digester = Callable[[Iterable[tuple[str, torch.Tensor]]], WeightDigests]
# The numbers of a model's config that change its KV, though no tensor holds them.
_CONFIG_NUMBERS = (
    *("rope_theta", "compress_rope_theta", "rms_norm_eps", "index_topk"),
    *("num_experts_per_tok", "routed_scaling_factor", "swiglu_limit"),
)
_ROPE_NUMBERS = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")


class StorageCheckFeature(Feature):
    def hooks(self) -> Iterator[Hook]:
        self._check = StorageCheck(self.context.scheduler, digest_weights)
        return self._check.hooks()

    def start(self) -> None:
        self.context.sole_author = self._check.sole_author
        if not self._check.start(names_weights_anyway=self.context.tier_files is not None):
            self.context.turn_off(STORAGE_CHECK, f"for {STORAGE}")


class StorageCheck:
    def __init__(self, scheduler: StorageScheduler, digest_weights: Digester) -> None:
        self._scheduler, self._digest_weights = scheduler, digest_weights
        self._names: WeightNames | None = None
        self._versions = [0]  # of the weights that may have written what the cache holds
        self._flushed_at: int | None = None  # the count of forward passes, while it may be empty
        self._is_in_session = self._has_loaded = False
        self._nobody = Author(secrets.token_hex(), may_own=False)
        self._sole_authors: dict[tuple[int, ...], str | None] = {}
        self._scheduler_thread = threading.current_thread()

    def hooks(self) -> Iterator[Hook]:
        yield StorageController.attach_storage_backend, "AFTER", self._attached
        yield StorageScheduler.flush_cache, "AFTER", self._flushed
        yield StorageUpdater.update_weights_from_disk, "AROUND", self._update_from_disk
        yield StorageUpdater.flush_cache_after_weight_update, "BEFORE", self._note_load
        yield StorageUpdater.update_weights_from_ipc, "AFTER", self._updated_in_place
        yield StorageUpdater.begin_weight_update, "AFTER", self._began_session
        yield StorageUpdater.end_weight_update, "AFTER", self._ended_session

    def start(self, names_weights_anyway: bool = False) -> bool:
        """Every rank calls it before its first request. False if there can never be a backend."""
        controller: Any = getattr(self._scheduler.tree_cache, "cache_controller", None)
        takes_storage = controller is not None and getattr(controller, "takes_storage", True)
        if not (takes_storage or (controller and names_weights_anyway)):
            return False
        ranks = this_rank()
        began, self._names = time.perf_counter(), WeightNames(ranks.world)
        files = self._fingerprint()
        self._num_tensors = files.num_tensors if files else 0
        self._names.loaded(self._contents(), self._digest_weights(self._parameters()), files)
        ranks.wait_for_all()  # the name is known once all have stated their part
        logger.info(
            "dsv4-pools storage: the weights are known by %s, in %.2f s",
            f"the checkpoint's {files.num_tensors:,} tensors"
            if files
            else "their norms, KV projections and compressors alone",
            time.perf_counter() - began,
        )
        if controller.storage_backend is not None:
            self._attached(None, controller)
        return takes_storage

    def sole_author(self) -> str | None:
        """The name of the cache's weights and format, unless several sets of weights made it."""
        if self._names is None or self._is_in_session:
            return None
        if (versions := tuple(self._versions)) not in self._sole_authors:
            if (author := self._named(may_wait=False)) is self._nobody:
                return None
            self._sole_authors[versions] = author.name if author.may_own else None
        return self._sole_authors[versions]

    @cached_property
    def _cache_format(self) -> str:
        layout = self._scheduler.token_to_kv_pool_allocator.get_kvcache().layout
        return name_of([_format_of(layout), _numbers_of(self._scheduler.model_config.hf_config)])

    def _attached(self, _: None, controller: StorageController, *__: object, **___: object) -> None:
        if self._names is None:
            return
        hashes_pairs = self._scheduler.tree_cache.tree_core.is_eagle
        marker = marker_of(controller, "pairs" if hashes_pairs else "tokens")
        controller.storage_backend = KeyedBackend.around(
            controller.storage_backend, marker, self._author
        )

    def _author(self) -> Author:
        """An update that flushes nothing leaves the cache with pages of both weights."""
        if self._is_in_session:
            return self._nobody
        self._flushed_at = None  # a read fills the cache with no forward pass
        return self._named(may_wait=threading.current_thread() is not self._scheduler_thread)

    def _named(self, may_wait: bool) -> Author:
        assert self._names
        stated = (self._names.name(version, may_wait) for version in self._versions)
        names = [name for name, _ in groupby(stated)]
        if None in names:
            return self._nobody
        return Author(name_of([self._cache_format, *names]), may_own=len(names) == 1)

    def _flushed(self, has_flushed: bool, *_: object, **__: object) -> None:
        if has_flushed:
            self._versions, self._flushed_at = self._versions[-1:], self._scheduler.forward_ct

    def _update_from_disk(self, stock: Callable[..., object], *args: object) -> object:
        self._has_loaded = False
        reply = stock(*args)
        self._updated(from_disk=self._has_loaded)
        return reply

    def _note_load(self, *_: object, **__: object) -> None:
        """The reply does not tell: it is a failure too if only the flush was refused."""
        self._has_loaded = True

    def _updated_in_place(self, *_: object) -> None:
        self._updated(from_disk=False)

    def _began_session(self, reply: BeginWeightUpdateReqOutput, *_: object) -> None:
        self._is_in_session |= reply.success

    def _ended_session(self, *_: object) -> None:
        self._updated(from_disk=False)
        self._is_in_session = False

    def _updated(self, from_disk: bool) -> None:
        """After a failed update too, which may have changed some weights."""
        is_offloaded = "weights" in self._scheduler.weight_updater.offload_tags
        if self._names is None or is_offloaded:  # SGLang then refuses every update
            return
        files = self._fingerprint() if from_disk else None
        if files and files.num_tensors >= self._num_tensors:  # or older weights show through
            self._names.loaded(self._contents(), self._digest_weights(self._parameters()), files)
        else:
            self._names.changed(self._contents())
        # A neighbour or an earlier run fills the host tier with no forward pass.
        host_pool = getattr(self._scheduler.tree_cache, "full_kv_pool_host", None)
        has_host_pages = isinstance(host_pool, HostPool) and host_pool.num_held
        is_empty = self._flushed_at == self._scheduler.forward_ct and not has_host_pages
        earlier = [] if is_empty else self._versions
        self._versions = [*earlier, self._names.version]

    def _fingerprint(self) -> Fingerprint | None:
        runner = self._scheduler.weight_updater.tp_worker.model_runner
        config = runner.model_config
        return fingerprint(config.model_path, config.revision, runner.load_config.download_dir)

    def _contents(self) -> str:
        return digest_contents(self._parameters(), get_device().device)

    def _parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        updater = self._scheduler.weight_updater
        return updater.tp_worker.model_runner.model.named_parameters()


def _format_of(layout: Layout) -> list[object]:
    options, algorithm = layout.options, get_spec().speculative_algorithm or ""
    return [
        *(options.kv_layout, options.indexer_format, options.state_dtype, options.window_page_size),
        [layout.record_format(ratio) for ratio in sorted(set(layout.model.ratios) - {0})],
        [layout.layers.start, layout.layers.stop],  # Mooncake's keys hold only a stage's number
        algorithm.upper().replace("NEXTN", "EAGLE"),  # a draft's SWA pages lie beside the model's
        bool(setting("--enable-decoder-swa-bounded-replay")),  # SWA pages then lack later layers
        bool(setting(ENCODER_REPLAY)),  # KV pages then come from a window that was replayed
    ]


def _numbers_of(config: object) -> list[object]:
    scaling = getattr(config, "rope_scaling", None) or {}
    numbers = [getattr(config, name, None) for name in _CONFIG_NUMBERS]
    numbers += [scaling.get(name) for name in _ROPE_NUMBERS]
    return [float(number) if isinstance(number, int) else number for number in numbers]
