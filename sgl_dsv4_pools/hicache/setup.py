"""One rank's host tier, in the shape of the SGLang functions that it stands in for."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import (
    _DeepSeekV4Strategy,
    register_stack_strategy,
)
from sglang.srt.runtime_context import get_memory, get_parallel

from sgl_dsv4_pools.compat import sglang_0_5
from sgl_dsv4_pools.compat.api_check import StartupError
from sgl_dsv4_pools.compat.hicache import CacheInitParams, HiCacheDraftPlan
from sgl_dsv4_pools.config.features import HOST_EXCHANGE, HOST_SHARING, SWA_TRIM
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.hicache import why_unmappable, why_untrimmed
from sgl_dsv4_pools.device.ranks import Ranks, this_rank
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import GB, HostPlan, HostRank, HostRequest, pinning_bytes
from sgl_dsv4_pools.hicache.broadcast_load import why_no_exchange
from sgl_dsv4_pools.hicache.controller import build_stack
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers
from sgl_dsv4_pools.hicache.metrics import publish
from sgl_dsv4_pools.hicache.radix_cache import HostCache, evicts_by_lru
from sgl_dsv4_pools.hicache.settings import (
    draft_pools,
    has_sidecar_draft,
    host_request,
    setting,
    unserved_storage,
    untested,
    why_own_path,
)
from sgl_dsv4_pools.hicache.shared_region import CopyFiles, HostCopy, map_host_copy
from sgl_dsv4_pools.hicache.storage.objects import unserved_layout
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

logger = logging.getLogger(__name__)

_STORAGE_ARGUMENTS = (
    "storage_backend",
    "storage_backend_extra_config",
    "prefetch_threshold",
    "model_name",
)


class HostTier(_DeepSeekV4Strategy):
    """Our pools; or SGLang's, sized by our budget; or SGLang's own path. `sizing` decides."""

    def __init__(
        self,
        request: HostRequest,
        ranks: Callable[[], Ranks],
        unshared_because: str | None = None,
        no_exchange_because: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._request, self._ranks = request, ranks
        self._unshared_because, self._labels = unshared_because, labels
        self._no_exchange_because, self._has_tried_exchange = no_exchange_because, False
        self.plan: HostPlan | None = None
        self.copy: HostCopy | None = None
        self.is_decided = False
        self.files: CopyFiles | None = None
        self.untrimmed_because: str | None = None
        self.cache_class: type = HostCache
        self._more_alone = 0  # GPU bytes beyond the budget, were each rank to pin its own copy

    def less_pinning(self, available_bytes: int, *_: object, **__: object) -> int:
        """After `_profile_available_bytes`, which every rank calls before it has pools."""
        parallel = get_parallel()
        on_node = max(parallel.tp_size * parallel.pp_size // parallel.nnodes, 1)
        is_alone = self._unshared_because or why_own_path() or unserved_storage()
        sharers = 1 if is_alone else min(parallel.attn_tp_size, on_node)
        cost = pinning_bytes(self._request, sharers, available_bytes, self._may_exchange())
        self._more_alone = pinning_bytes(self._request, 1, available_bytes) - cost
        if available_bytes <= cost:
            raise StartupError(
                f"dsv4-pools: pinning the host tier takes {cost >> 20} MiB of each GPU, and only "
                f"{available_bytes >> 20} MiB are left for the KV cache. Lower --hicache-size, or "
                "pass --dsv4-pools-disable host-sharing."
            )
        logger.info("dsv4-pools: %d MiB of GPU memory are left for pinning", cost >> 20)
        return available_bytes - cost

    def _may_exchange(self) -> bool:
        if not self._has_tried_exchange:
            ranks = self._ranks()
            # Nodes may differ in their variables, and the trial needs every rank.
            self._no_exchange_because = ranks.first_of(self._no_exchange_because)
            if not self._no_exchange_because:
                device = torch.device("cuda", torch.cuda.current_device())
                self._no_exchange_because = why_no_exchange(ranks, ranks.groups()[0], device)
            self._has_tried_exchange = True
        return not self._no_exchange_because

    @contextmanager
    def sizing(
        self,
        stock: Callable[..., AbstractContextManager[None]],
        params: CacheInitParams,
        draft_plan: HiCacheDraftPlan | None,
        *,
        enabled: bool,
    ) -> Iterator[None]:
        """Around `auto_size_hicache`, inside which SGLang builds its cache."""
        ranks, self.is_decided = self._ranks(), True
        # Only the last pipeline stage has drafts, and all stages must take one path.
        if reason := ranks.first_of(untested(params, draft_plan)):
            logger.info("dsv4-pools host tier: %s keeps SGLang's own path", reason)
            self._warn_of_own_copies()
            with stock(params, draft_plan, enabled=enabled):
                yield
            return
        try:
            self._size(ranks, params, draft_plan)
        except ConfigError as error:
            raise StartupError(f"dsv4-pools: {error}") from None
        # Our budget has replaced SGLang's check, whose reserve would refuse a small container.
        with sglang_0_5.unlimited_host_memory():
            yield

    def device_buffers(self, pool: TokenToKVPool, drafts: Sequence[TokenToKVPool]) -> DeviceBuffers:
        return DeviceBuffers.of(pool, drafts, trims=not self.untrimmed_because)

    def _size(
        self, ranks: Ranks, params: CacheInitParams, draft_plan: HiCacheDraftPlan | None
    ) -> None:
        allocator = params.token_to_kv_pool_allocator
        pool = allocator.get_kvcache()
        self.untrimmed_because = self.untrimmed_because or why_untrimmed(setting)
        self._buffers = self.device_buffers(pool, draft_pools(params, draft_plan))
        sizes = self._buffers.sizes(allocator)
        if fraction := self._request.memory_fraction:
            logger.info("dsv4-pools: the host tier may take %g of this machine's memory", fraction)
        if not evicts_by_lru(params):
            self._request = replace(self._request, stock_pools=True)
        # In this order, as an older SGLang cannot describe its layout.
        is_sidecar = has_sidecar_draft(draft_plan)
        unserved = unserved_storage() or unserved_layout(pool, self._buffers, is_sidecar)
        if reason := ranks.first_of(unserved):
            self._warn_of_own_copies()
            self.plan = ranks.agree(replace(self._request, stock_pools=True), sizes)
            logger.info(
                "dsv4-pools host tier: %s; SGLang's own host pools and copies, one a rank, for %s",
                _capacity(self.plan, sizes),
                reason,
            )
        else:
            reasons = self._unshared_because, self._no_exchange_because
            self.copy = map_host_copy(
                ranks, self._request, sizes, self._buffers, *reasons, self.files
            )
            self.plan = self.copy.plan
            failure = self.copy.no_exchange_because or self.copy.unshared_because
            if failure and self._has_tried_exchange and not self._no_exchange_because:
                raise ConfigError(
                    f"the GPUs' memory was budgeted for pinning a share each, but {failure}. "
                    f"Pass --dsv4-pools-disable {HOST_EXCHANGE}."
                )

    def _warn_of_own_copies(self) -> None:
        """Some causes show only in the pools, when the GPU's memory is spent."""
        if self._more_alone > 0:
            logger.warning(
                "dsv4-pools: each rank pins its own host copy, which takes %d MiB of its GPU "
                "beyond the budget. Pass --dsv4-pools-disable %s to have that counted.",
                self._more_alone >> 20,
                HOST_SHARING,
            )

    def page_counts(
        self, stock: Callable[..., tuple[int, int, int]], **arguments: object
    ) -> tuple[int, int, int]:
        """Around `_deepseek_v4_num_host_pages`: pages, SWA pages and c128 pages."""
        if self.plan is None:
            return stock(**arguments)
        return self.plan.pages, self.plan.swa_pages, self.plan.pages

    def create_cache(
        self, stock: Callable[..., object], context: object, *, cache_class: type | None = None
    ) -> object:
        """Around `create_unified_radix_cache`."""
        ours = self.cache_class if self.copy is not None else None
        return stock(context, cache_class=cache_class or ours)

    def register_draft(self, stock: Callable[..., None], **arguments: object) -> None:
        """Around `maybe_register_hicache_draft`. Our SWA pages hold the draft's already."""
        if self.copy is None:
            stock(**arguments)

    def matches(self, kvcache: object, components: object) -> bool:
        return self.copy is not None and super().matches(kvcache, components)

    def build(
        self, *, cache: HostCache, params: CacheInitParams, load_cache_event: object, **more: object
    ) -> object:
        copy = self.copy
        assert copy is not None
        storage = {}
        if more["storage_backend"]:
            storage = {name: more[name] for name in _STORAGE_ARGUMENTS}
        stack = build_stack(cache, params, self._buffers, copy, load_cache_event, storage)
        cache.reserved_swa_pages = copy.plan.reserved_swa_pages
        staging_bytes = stack.cache_controller.l2_transfer_engine.device_bytes
        logger.info(
            "dsv4-pools host tier: %s; %s, placed %s, ready in %.1f s; %.2f MiB of GPU staging; "
            "our copies serve --hicache-io-backend %s and --hicache-mem-layout %s",
            _capacity(copy.plan, copy.sizes),
            _sharing(copy),
            copy.placement,
            copy.seconds,
            staging_bytes / (1 << 20),
            get_memory().hicache_io_backend,
            get_memory().hicache_mem_layout,
        )
        if get_memory().hicache_write_policy != "write_back" and (
            copy.plan.pages < copy.sizes.device_pages
        ):
            logger.warning(
                "dsv4-pools: the host tier is smaller than the GPU's cache, so written through "
                "it mostly repeats it. Raise its size, or pass --hicache-write-policy write_back."
            )
        if self._labels is not None:
            cache.metrics = publish(copy, self._labels)
        return stack


def tier_of_this_rank(
    settings: Settings, off: Mapping[str, str], labels: Mapping[str, str]
) -> HostTier:
    """`off` holds the features that are off, each with its reason."""
    no_exchange = off.get(HOST_EXCHANGE) or why_unmappable(setting)
    tier = HostTier(host_request(settings), this_rank, off.get(HOST_SHARING), no_exchange, labels)
    tier.untrimmed_because = off.get(SWA_TRIM)
    register_stack_strategy(tier)
    return tier


def _capacity(plan: HostPlan, sizes: HostRank) -> str:
    split = " (one pool, so its split follows the traffic)" if plan.swa_page_blocks else ""
    return (
        f"{sizes.region_bytes(plan) / sizes.sharers / GB:,.3f} GB a rank, {plan.tokens:,} tokens "
        f"({plan.pages / sizes.device_pages:.2f}x the device's), {plan.swa_pages:,} windows{split}"
    )


def _sharing(copy: HostCopy) -> str:
    if copy.sizes.sharers > 1:
        part = "its share" if copy.exchange else f"all of it: {copy.no_exchange_because}"
        return (
            f"one copy of {copy.memory.size / GB:,.3f} GB shared by {copy.sizes.sharers} ranks "
            f"(each pins and loads {part})"
        )
    why = copy.unshared_because
    return "one copy a rank" + (f" (not shared: {why})" if why else "")
