"""One scheduler's start: hook it, see that the hooks took, and say what is on."""

import logging

import sglang
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.environ import envs
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_memory,
    get_parallel,
)
from sglang.srt.utils import is_hip

from sgl_dsv4_pools import __version__
from sgl_dsv4_pools.compat import api_check, sglang_0_5
from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.compat.model import MODEL_RUNNER
from sgl_dsv4_pools.compat.server import Scheduler, patch_release
from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.releases import TESTED_RELEASES, gets_every_feature
from sgl_dsv4_pools.plugin.registry import FEATURE_CLASSES, make_feature

logger = logging.getLogger(__name__)


class Startup:
    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        server = this_server()
        off = reasons_off(settings, server)
        self._context = Context(settings, server, scheduler, off, _rank_labels())
        self._features: list[Feature] = []

    def apply_hooks(self) -> None:
        context, release = self._context, self._context.server.release
        api_check.require_api(context.active, release)
        if release not in TESTED_RELEASES:
            logger.warning(
                "dsv4-pools: SGLang %s is untested (tested: %s), but every name that we use "
                "is as expected",
                release,
                ", ".join(TESTED_RELEASES),
            )
        api_check.apply_hook(Scheduler.init_model_config, "AFTER", _require_v4)
        if features.POOLS in context.off:
            return
        asked_for = {features.SHARD} if context.settings.shard_kv else set()
        wanted = (name for name in FEATURE_CLASSES if name in asked_for or name not in context.off)
        for name in {FEATURE_CLASSES[name]: name for name in wanted}.values():  # each class once
            try:
                self._features.append(make_feature(name, context))
            except ImportError as error:
                raise api_check.moved([name], release, f"an import fails ({error})") from error
        for feature in self._features:
            for hook in feature.hooks():
                api_check.apply_hook(*hook)
        patch_release(release, get_device().device)

    def finish(self) -> None:
        if self._features:
            api_check.require_api([MODEL_RUNNER], self._context.server.release)
        for feature in self._features:
            feature.start()
        self._report_features()

    def _report_features(self) -> None:
        from prometheus_client import Gauge

        context = self._context
        shown = {features.GATHER: f"{features.GATHER} ({context.staging_bytes >> 20} MiB staging)"}
        active = [shown.get(feature, feature) for feature in context.active]
        off = [f"{feature} ({reason})" for feature, reason in context.off.items()]
        logger.info(
            "dsv4-pools %s on SGLang %s: active: %s; off: %s",
            __version__,
            context.server.release,
            ", ".join(active) or "none",
            ", ".join(off) or "none",
        )
        labels = context.metric_labels
        gauge = Gauge(
            "sglang:dsv4_pools_feature_active",
            "1 where this rank runs the feature.",
            (*labels, "feature"),
            multiprocess_mode="mostrecent",
        )
        for feature in features.FEATURES:
            gauge.labels(**labels, feature=feature).set(feature not in context.off)


def this_server() -> ServerKind:
    disagg, device = get_disagg(), get_device().device
    both = frozenset({"prefill", "decode"})
    roles = both & {disagg.disaggregation_mode}
    platform = "ROCm" if is_hip() else None if device in ("cuda", "cpu") else device.upper()
    is_full = gets_every_feature(sglang.__version__)
    always_misses = is_full and envs.SGLANG_RADIX_FORCE_MISS.get()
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
        dp_size=sglang_0_5.num_dp_ranks(get_parallel()),
        attn_cp_size=get_parallel().attn_cp_size,
        pp_size=get_parallel().pp_size,
        on_gpu=device == "cuda",
        untested_platform=platform,
        may_store=get_memory().enable_hierarchical_cache,
        reuses_prefixes=not (get_memory().disable_radix_cache or always_misses),
        rust_server=is_full and envs.SGLANG_RUST_SERVER.get(),
    )


def _rank_labels() -> dict[str, str]:
    ranks = get_parallel()
    return {name: str(getattr(ranks, name) or 0) for name in ("tp_rank", "pp_rank", "dp_rank")}


def _require_v4(_: None, scheduler: Scheduler) -> None:
    config = scheduler.model_config.hf_config
    if not is_deepseek_v4(config):
        raise api_check.StartupError(
            f"dsv4-pools: the model is {config.architectures[0]}, not DeepSeek-V4. "
            "Drop --enable-dsv4-pools (and SGLANG_ENABLE_DSV4_POOLS) for this model."
        )
