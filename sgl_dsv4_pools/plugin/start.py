"""One scheduler's start: hook it, see that the hooks took, and say what is on."""

import logging
import time
from typing import Any

import sglang
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_memory,
    get_parallel,
    get_schedule,
)
from sglang.srt.utils import is_hip

from sgl_dsv4_pools import __version__
from sgl_dsv4_pools.compat import older, seams
from sgl_dsv4_pools.compat.pools import SWATokenToKVPoolAllocator
from sgl_dsv4_pools.compat.server import Scheduler, mend_release
from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.availability import ServerKind
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.releases import TESTED_RELEASES
from sgl_dsv4_pools.geometry.device import window_shortfall, windows_to_serve
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.plugin.hooks import Hooks, bypassed, rank_labels, require_v4

logger = logging.getLogger(__name__)


class Start:
    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self._scheduler, self._server = scheduler, _this_server()
        self._hooks = Hooks(settings, self._server, scheduler)
        self._active, self._off = self._hooks.active, self._hooks.off
        self._disabled = settings.disabled

    def apply_hooks(self) -> None:
        release = self._server.release
        seams.require_seams(self._active, release)
        if release not in TESTED_RELEASES:
            logger.warning(
                "dsv4-pools: SGLang %s is untested (tested: %s), but every name that we use "
                "is as expected",
                release,
                ", ".join(TESTED_RELEASES),
            )
        seams.apply_hook(Scheduler.init_model_config, "AFTER", require_v4)
        if features.POOLS not in self._active:
            return
        if get_parallel().dcp_size > 1:
            raise seams.StartupError(
                f"dsv4-pools: --dcp-size is {get_parallel().dcp_size}, but DeepSeek-V4's pools "
                "cannot serve decode context parallelism. Drop --dcp-size."
            )
        for feature in self._active:
            try:
                hooks = list(self._hooks.of(feature))
            except ImportError as error:
                raise seams.moved([feature], release, f"an import fails ({error})") from error
            for hook in hooks:
                seams.apply_hook(*hook)
        mend_release(release, get_device().device)

    def finish(self) -> None:
        scheduler = self._scheduler
        allocator = scheduler.token_to_kv_pool_allocator
        if features.POOLS in self._active:
            self._check_pool(allocator.get_kvcache())
        if features.HANDOFF in self._active:
            self._check_manager()
        if features.HOST in self._active:
            self._check_host_tier(scheduler.tree_cache)
        if features.STORAGE_CHECK in self._active and not self._hooks.storage_check.start():
            self._turn_off(features.STORAGE_CHECK, f"for {features.STORAGE}")
        if features.DECODE_CACHE in self._active:
            from sgl_dsv4_pools.pd.delta import refuse_dense_draft

            refuse_dense_draft(scheduler.disagg_decode_prealloc_queue)  # type: ignore[attr-defined]
        if features.SHARD in self._active:
            self._hooks.split.started()
        if features.RETRACTION in self._active and (reason := self._hooks.retractions.start()):
            self._turn_off(features.RETRACTION, reason)
        if features.BEST_FIT in self._active:
            self._hooks.start_best_fit()
        if features.WEIGHTS_CHECK in self._active:
            began = time.perf_counter()
            self._hooks.digest_weights()
            seconds, count = (
                time.perf_counter() - began,
                sum(map(str.isdecimal, self._hooks.weights)),
            )
            logger.info("dsv4-pools weights: digests of %d layers, in %.2f s", count, seconds)
        if features.POOLS in self._active and self._server.roles != {"decode"}:
            self._check_window_pool(allocator)
        self._report_features()

    def _check_pool(self, pool: object) -> None:
        from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

        if not isinstance(pool, TokenToKVPool):
            raise bypassed("KV pool", type(pool))
        pool.get_contiguous_buf_infos()  # validates, also on a server that has no peer
        pages = (
            "HiSparse keeps SGLang's own registration"
            if pool.is_hisparse
            else f"{pool.addressed_pages:,} pages an entry"
        )
        logger.info(
            "dsv4-pools layout: %s; %s; %.2f GiB", pool.layout.summary(), pages, pool.mem_usage
        )

    def _check_window_pool(self, allocator: SWATokenToKVPoolAllocator) -> None:
        if getattr(allocator.get_kvcache(), "request_window", None) is not None:
            return
        scheduler: Any = self._scheduler
        is_fitted = features.WINDOW_FIT in self._active
        needed = windows_to_serve(
            scheduler.chunked_prefill_size,
            scheduler.model_config.context_len,
            frees_late=get_memory().disable_radix_cache and not is_fitted,
            overlaps=not get_schedule().disable_overlap_schedule,
        )
        if reason := window_shortfall(allocator.size_swa // LOGICAL_PAGE_TOKENS, needed):
            if features.WINDOW_FIT not in self._disabled:
                raise seams.StartupError(f"dsv4-pools: {reason}")
            logger.warning("dsv4-pools: %s", reason)
        if is_fitted:
            from sgl_dsv4_pools.pools.windows import chunk_what_cannot_fit

            chunk_what_cannot_fit(scheduler, allocator.size_swa)

    def _check_manager(self) -> None:
        queue = getattr(self._scheduler, "disagg_prefill_bootstrap_queue", None)
        if queue is not None and not hasattr(queue.kv_manager, "dsv4_pools"):
            raise bypassed("KV manager", type(queue.kv_manager))
        from sgl_dsv4_pools.pd.send import relay

        if relay.library() is None:
            for feature in (features.HANDOFF, features.GATHER, features.MAPPED):
                self._turn_off(feature, "no C++ compiler")

    def _check_host_tier(self, cache: object) -> None:
        from sgl_dsv4_pools.host.cache import HostCache

        tier = self._hooks.tier
        if not tier.is_decided or (tier.copy is not None and not isinstance(cache, HostCache)):
            raise bypassed("prefix cache", type(cache))
        if tier.plan is None:
            self._turn_off(features.HOST, "see the host tier's line")
        if tier.copy is None or tier.copy.sizes.sharers == 1:
            self._turn_off(features.HOST_SHARING, "see the host tier's line")
        if tier.copy is None or not tier.copy.exchange:
            self._turn_off(features.HOST_EXCHANGE, "see the host tier's line")

    def _turn_off(self, feature: str, reason: str) -> None:
        if feature in self._active:
            self._active.remove(feature)
            self._off[feature] = reason

    def _report_features(self) -> None:
        from prometheus_client import Gauge

        staging = f" ({self._hooks.staging_bytes >> 20} MiB staging)"
        active = [feature + staging * (feature == features.GATHER) for feature in self._active]
        off = [f"{feature} ({reason})" for feature, reason in self._off.items()]
        logger.info(
            "dsv4-pools %s on SGLang %s: active: %s; off: %s",
            __version__,
            self._server.release,
            ", ".join(active) or "none",
            ", ".join(off) or "none",
        )
        labels = rank_labels()
        gauge = Gauge(
            "sglang:dsv4_pools_feature_active",
            "1 where this rank runs the feature.",
            (*labels, "feature"),
            multiprocess_mode="mostrecent",
        )
        for feature in features.FEATURES:
            gauge.labels(**labels, feature=feature).set(feature in self._active)


def _this_server() -> ServerKind:
    disagg, device = get_disagg(), get_device().device
    both = frozenset({"prefill", "decode"})
    roles = both & {disagg.disaggregation_mode}
    platform = "ROCm" if is_hip() else None if device in ("cuda", "cpu") else device.upper()
    return ServerKind(
        release=sglang.__version__,
        roles=both if roles and getattr(disagg, "enable_pd_role_switch", False) else roles,
        backend=disagg.disaggregation_transfer_backend,
        hisparse=get_memory().enable_hisparse,
        # Decode has no prefix cache; a host pool there serves retraction.
        hicache=get_memory().enable_hierarchical_cache and disagg.disaggregation_mode != "decode",
        attn_tp_size=get_parallel().attn_tp_size,
        decode_radix=getattr(disagg, "disaggregation_decode_enable_radix_cache", False),
        checksum=getattr(disagg, "disaggregation_enable_kv_checksum", False),
        dp_size=older.num_dp_ranks(get_parallel()),
        pp_size=get_parallel().pp_size,
        on_gpu=device == "cuda",
        untested_platform=platform,
        may_store=get_memory().enable_hierarchical_cache,
    )
