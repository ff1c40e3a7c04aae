"""What this server's settings ask of the host tier, and what they rule out."""

import os
from collections.abc import Sequence
from typing import Any

import sglang
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.runtime_context import get_exec, get_memory

from sgl_dsv4_pools.compat import sglang_0_5
from sgl_dsv4_pools.compat.hicache import CacheInitParams, HiCacheDraftPlan
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.hicache import why_stock_path, why_stock_pools
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.geometry.host_budget import HostRequest
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool


def setting(name: str) -> Any:
    """A variable, or a flag as SGLang has resolved it. An older release may lack the flag."""
    if not name.startswith("--"):
        return os.environ.get(name)
    field = name[2:].replace("-", "_")
    return getattr(get_memory(), field, None) or getattr(get_exec().features, field, None)


def why_own_path() -> str | None:
    return why_stock_path(setting, sglang.__version__)


def host_request(settings: Settings) -> HostRequest:
    memory = get_memory()
    # SGLang clears the fraction exactly when it is given a size or a ratio.
    is_sized = memory.hicache_host_memory_fraction is None
    wants_less = memory.hicache_host_memory_mode == "buffer_only"  # its default ratio is lower
    return HostRequest(
        size_gb=memory.hicache_size,
        ratio=memory.hicache_ratio if is_sized or wants_less else None,
        memory_fraction=memory.hicache_host_memory_fraction or settings.host_memory_fraction,
        swa_fraction=settings.host_window_fraction,
    )


def draft_pools(params: CacheInitParams, draft_plan: HiCacheDraftPlan | None) -> Sequence[Any]:
    """SGLang packs a draft beside the model's SWA pages, unless their sizes differ."""
    if draft_plan and has_sidecar_draft(draft_plan):
        return draft_plan.device_pools
    return params.mtp_draft_device_pools


def has_sidecar_draft(draft_plan: HiCacheDraftPlan | None) -> bool:
    return draft_plan is not None and draft_plan.mode.name == "SIDECAR"


def untested(params: CacheInitParams, draft_plan: HiCacheDraftPlan | None) -> str | None:
    """What keeps SGLang's own path."""
    has_other_draft = any(
        not isinstance(pool, TokenToKVPool) or pool.layout.kv_entries
        for pool in draft_pools(params, draft_plan)
    )
    cases = {
        "a draft with a cache of another kind": has_other_draft,
        "a cache sharded over CP ranks": sglang_0_5.shards_cache_over_cp(),
        f"a page of {params.page_size} tokens": params.page_size != LOGICAL_PAGE_TOKENS,
    }
    return why_own_path() or next((case for case, holds in cases.items() if holds), None)


def unserved_storage() -> str | None:
    """What, of the storage that is asked for, our pools cannot serve."""
    if not (backend := get_memory().hicache_storage_backend):
        return None
    if sglang_0_5.IS_OLDER:
        return f"a storage backend before SGLang {FULL_RELEASE}"
    if reason := why_stock_pools(setting):
        return reason
    return "Mooncake's standalone_storage" if backend == "mooncake" and _is_standalone() else None


def _is_standalone() -> bool:
    """Then another process maps the host pools, which must come from Mooncake's allocator."""
    from sglang.srt.mem_cache.storage.mooncake_store import mooncake_store

    text = get_memory().hicache_storage_backend_extra_config
    extra, *_ = HybridCacheController.parse_storage_backend_extra_config(text)
    return mooncake_store.load_mooncake_store_config(extra).standalone_storage
