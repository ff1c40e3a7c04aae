"""Turning the features on inside one scheduler."""

import json
import logging
import os
import signal
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_device, get_disagg, get_memory, get_parallel
from sglang.srt.utils import is_hip

from sgl_dsv4_pools import __version__
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off
from sgl_dsv4_pools.config.features import (
    BEST_FIT,
    FEATURES,
    GATHER,
    HANDOFF,
    HOST,
    HOST_SHARING,
    INDEXER,
    PAIRING,
    POOLS,
)
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.releases import TESTED_RELEASES
from sgl_dsv4_pools.plugin import seams
from sgl_dsv4_pools.plugin.seams import StartupError
from sgl_dsv4_pools.protocol.description import STATE_KEY

logger = logging.getLogger(__name__)


class Rank:
    def __init__(self, settings: Settings, scheduler: Any = None) -> None:
        self._settings, self._scheduler = settings, scheduler
        self._server = _this_server()
        self._off = reasons_off(settings, self._server)
        self._active = [feature for feature in FEATURES if feature not in self._off]
        self._staging_bytes = settings.staging_bytes if GATHER in self._active else 0
        self._best_fit: Any = None
        self._host_tier: Any = None

    def apply_hooks(self) -> None:
        release = self._server.release
        seams.require_seams(self._active, release)
        if release not in TESTED_RELEASES:
            logger.warning(
                "dsv4-pools: SGLang %s is untested (tested: %s), but every hooked signature "
                "is as expected",
                release,
                ", ".join(TESTED_RELEASES),
            )
        seams.apply_hook(f"{seams.SCHEDULER}.init_model_config", HookType.AFTER, _require_v4)
        if POOLS not in self._active:
            return
        if get_parallel().dcp_size > 1:
            raise StartupError(
                f"dsv4-pools: --dcp-size is {get_parallel().dcp_size}, but DeepSeek-V4's pools "
                "cannot serve decode context parallelism. Drop --dcp-size."
            )
        from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

        hooks: list[tuple[str, str, HookType, Callable[..., Any]]] = [
            (POOLS, seams.TOKEN_POOL, HookType.REPLACE, TokenToKVPool),
            (HANDOFF, seams.KV_CLASS, HookType.AFTER, self._with_handoff),
            (PAIRING, seams.KV_CLASS, HookType.AFTER, self._with_pairing),
            (PAIRING, seams.DECODE_QUEUE, HookType.AFTER, _hold_pages_until_acknowledged),
            (PAIRING, seams.SCHEDULER_STATE, HookType.AFTER, self._publish_description),
            (GATHER, seams.KV_BUDGET, HookType.AFTER, self._budget_less_staging),
            (BEST_FIT, seams.DECODE_PREALLOC, HookType.BEFORE, self._order_free_pages),
        ]
        for feature, target, kind, hook in hooks:
            if feature in self._active:
                seams.apply_hook(target, kind, hook)
        if HOST in self._active:
            from sgl_dsv4_pools.plugin.host import hook_host_tier

            unshared_because = self._off.get(HOST_SHARING)
            self._host_tier = hook_host_tier(self._settings, unshared_because, _rank_labels())
        if INDEXER in self._active:
            from sgl_dsv4_pools.plugin.indexer import hook_indexer

            hook_indexer(self._settings.scratch_bytes)
        if release == "0.5.23" and get_device().device == "cpu":
            _avoid_pinning_on_cpu()

    def finish_start(self) -> None:
        scheduler = self._scheduler
        allocator = scheduler.token_to_kv_pool_allocator
        if POOLS in self._active:
            self._check_pool(allocator.get_kvcache())
        if HANDOFF in self._active:
            self._check_manager(getattr(scheduler, "disagg_prefill_bootstrap_queue", None))
        if HOST in self._active:
            self._check_host_tier(scheduler.tree_cache)
        if BEST_FIT in self._active:
            from sgl_dsv4_pools.pools.best_fit import BestFit

            stream = scheduler.forward_stream if get_device().device == "cuda" else None
            paged = getattr(allocator, "full_attn_allocator", allocator)
            self._best_fit = BestFit(paged, stream)
        self._report_features()

    def _with_handoff(self, found: type, transfer_backend: Any, class_type: Any) -> type:
        from sgl_dsv4_pools.plugin.connectors import with_handoff

        backend = self._server.backend
        if transfer_backend.value == backend and class_type.name == "MANAGER":
            ours = with_handoff(backend, self._staging_bytes, _rank_labels())
            if not issubclass(ours, found):
                raise _bypassed("KV manager", found)
            return ours
        return found

    def _with_pairing(self, found: type, transfer_backend: Any, class_type: Any) -> type:
        from sgl_dsv4_pools.plugin.connectors import paired_receiver, with_pairing

        backend = self._server.backend
        if transfer_backend.value == backend and class_type.name == "MANAGER":
            pool = self._scheduler.token_to_kv_pool_allocator.get_kvcache()
            return with_pairing(found, backend, pool, _stop_server)
        if transfer_backend.value == backend and class_type.name == "RECEIVER":
            return paired_receiver(found)
        return found

    def _publish_description(self, reply: Any, *_: Any, **__: Any) -> None:
        from sgl_dsv4_pools.plugin.connectors import describe

        pool = self._scheduler.token_to_kv_pool_allocator.get_kvcache()
        reply.internal_state[STATE_KEY] = json.loads(describe(pool, self._server.backend).encode())

    def _budget_less_staging(self, available_bytes: int, *_: Any, **__: Any) -> int:
        if available_bytes <= self._staging_bytes:
            raise StartupError(
                f"dsv4-pools: {self._staging_bytes >> 20} MiB of staging would use up the "
                f"{available_bytes >> 20} MiB left for the KV cache. "
                "Lower --dsv4-pools-staging-mb or raise --mem-fraction-static."
            )
        return available_bytes - self._staging_bytes

    def _order_free_pages(self, *_: Any, delta_len: int, **__: Any) -> None:
        self._best_fit.prepare(delta_len)

    def _check_pool(self, pool: Any) -> None:
        from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

        if not isinstance(pool, TokenToKVPool):
            raise _bypassed("KV pool", type(pool))
        pool.get_contiguous_buf_infos()  # validates, also on a server that has no peer
        pages = (
            "HiSparse keeps SGLang's own registration"
            if pool.is_hisparse
            else f"{pool.addressed_pages:,} pages an entry"
        )
        logger.info(
            "dsv4-pools layout: %s; %s; %.2f GiB", pool.layout.summary(), pages, pool.mem_usage
        )

    def _check_manager(self, prefill_queue: Any) -> None:
        from sgl_dsv4_pools.transfer.manager import HandoffManager

        if prefill_queue is not None and not isinstance(prefill_queue.kv_manager, HandoffManager):
            raise _bypassed("KV manager", type(prefill_queue.kv_manager))

    def _check_host_tier(self, cache: Any) -> None:
        from sgl_dsv4_pools.host.cache import HostCache

        tier = self._host_tier
        if not tier.is_decided or (tier.copy is not None and not isinstance(cache, HostCache)):
            raise _bypassed("prefix cache", type(cache))
        if tier.plan is None:
            self._turn_off(HOST, "see the host tier's line")
        if tier.copy is None or tier.copy.sizes.sharers == 1:
            self._turn_off(HOST_SHARING, "see the host tier's line")

    def _turn_off(self, feature: str, reason: str) -> None:
        if feature in self._active:
            self._active.remove(feature)
            self._off[feature] = reason

    def _report_features(self) -> None:
        from prometheus_client import Gauge

        staging = f" ({self._staging_bytes >> 20} MiB staging)"
        active = [feature + staging * (feature == GATHER) for feature in self._active]
        off = [f"{feature} ({reason})" for feature, reason in self._off.items()]
        logger.info(
            "dsv4-pools %s on SGLang %s: active: %s; off: %s",
            __version__,
            self._server.release,
            ", ".join(active) or "none",
            ", ".join(off) or "none",
        )
        labels = _rank_labels()
        gauge = Gauge(
            "sglang:dsv4_pools_feature_active",
            "1 where this rank runs the feature.",
            (*labels, "feature"),
            multiprocess_mode="mostrecent",
        )
        for feature in FEATURES:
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
        untested_platform=platform,
    )


def _rank_labels() -> dict[str, str]:
    ranks = get_parallel()
    return {name: str(getattr(ranks, name) or 0) for name in ("tp_rank", "pp_rank", "dp_rank")}


def _hold_pages_until_acknowledged(_: None, queue: Any, *__: Any, **___: Any) -> None:
    """SGLang reuses a failed request's pages after 30 s, though a slow prefill may yet write."""
    if not envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.is_set():
        waiting_s = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        queue.deferred_kv_release_timeout = max(queue.deferred_kv_release_timeout, waiting_s)


def _avoid_pinning_on_cpu() -> None:
    """This release's Mooncake sender asks for pinned memory, which fails without a GPU."""
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    MooncakeKVSender.supports_host_tensor_indices = False


def _stop_server() -> None:
    """As SGLang's watchdog does. Every launcher, `Engine` too, shuts down on this signal."""
    os.kill(os.getppid(), signal.SIGQUIT)


def _require_v4(_: None, scheduler: Any) -> None:
    config = scheduler.model_config.hf_config
    if not is_deepseek_v4(config):
        raise StartupError(
            f"dsv4-pools: the model is {config.architectures[0]}, not DeepSeek-V4. "
            "Drop --enable-dsv4-pools (and SGLANG_ENABLE_DSV4_POOLS) for this model."
        )


def _bypassed(what: str, found: type) -> StartupError:
    name = f"{found.__module__}.{found.__qualname__}"
    return StartupError(
        f"dsv4-pools: our hook did not apply: SGLang built its {what} as {name}. "
        "Remove the plugin that replaces it, or start without --enable-dsv4-pools."
    )
