"""The host tier, as a feature of a scheduler."""

from collections.abc import Iterator

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.feature import Feature, bypassed
from sgl_dsv4_pools.compat.hicache import (
    AssemblerFunctions,
    DraftFunctions,
    RegistryFunctions,
    SizingFunctions,
)
from sgl_dsv4_pools.compat.server import KVCacheConfigurator
from sgl_dsv4_pools.config.features import HOST, HOST_EXCHANGE, HOST_SHARING, SWA_TRIM
from sgl_dsv4_pools.hicache.radix_cache import HostCache
from sgl_dsv4_pools.hicache.setup import tier_of_this_rank

_WHY = "see the host tier's line"


class HostTierFeature(Feature):
    def hooks(self) -> Iterator[Hook]:
        context = self.context
        tier = self._tier = tier_of_this_rank(context.settings, context.off, context.metric_labels)
        tier.files, tier.cache_class = context.tier_files, context.cache_class or HostCache
        if context.server.on_gpu:
            yield KVCacheConfigurator._profile_available_bytes, "AFTER", tier.less_pinning
        yield SizingFunctions.auto_size_hicache, "AROUND", tier.sizing
        yield AssemblerFunctions._deepseek_v4_num_host_pages, "AROUND", tier.page_counts
        yield RegistryFunctions.create_unified_radix_cache, "AROUND", tier.create_cache
        yield DraftFunctions.maybe_register_hicache_draft, "AROUND", tier.register_draft

    def start(self) -> None:
        tier, cache = self._tier, self.context.scheduler.tree_cache
        if not tier.is_decided or (tier.copy is not None and not isinstance(cache, HostCache)):
            raise bypassed("prefix cache", type(cache))
        self.context.host_copy = tier.copy
        if tier.plan is None:
            self.context.turn_off(HOST, _WHY)
        if tier.copy is None or tier.untrimmed_because:
            self.context.turn_off(SWA_TRIM, tier.untrimmed_because or _WHY)
        if tier.copy is None or tier.copy.sizes.sharers == 1:
            self.context.turn_off(HOST_SHARING, _WHY)
        if tier.copy is None or not tier.copy.exchange:
            self.context.turn_off(HOST_EXCHANGE, _WHY)
