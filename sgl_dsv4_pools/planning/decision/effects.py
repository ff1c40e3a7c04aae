"""What a deployment computes, sends and holds, with the plugin or without it."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from sgl_dsv4_pools.config.features import DECODE_CACHE
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.decision.nodes import NodeSharing
from sgl_dsv4_pools.planning.features import features_off
from sgl_dsv4_pools.planning.replay.decode import decode_saving
from sgl_dsv4_pools.planning.replay.ranks import PrefillRanks, RankCache, rank_caches


class Servers(NamedTuple):
    capacity: Capacity
    number: int
    has_plugin: bool

    @property
    def host(self) -> HostPlan:
        request = self.capacity.host_request
        if self.has_plugin and request:
            return self.capacity.host(request)
        return self.capacity.stock_host_as_asked()

    @property
    def caches(self) -> list[RankCache]:
        return rank_caches(self.capacity, self.number, self.host, self.has_plugin)


class Effects(NamedTuple):
    """None for what the deployment does not have. Tokens held are those of all its DP ranks."""

    computed_tokens: int | None = None  # for the mean request
    sent_bytes: int | None = None  # for the mean request, to each rank of a decode TP group
    restart_tokens: int | None = None
    misrouted_tokens: int | None = None
    prefill_gpu_tokens: int | None = None
    decode_gpu_tokens: int | None = None
    host_tokens: int | None = None
    host_node_bytes: int | None = None


def effects_of(fleet: Sequence[Servers], ranks: PrefillRanks, sharing: NodeSharing) -> Effects:
    prefills = [each for each in fleet if each.capacity.launch.role != "decode"]
    decodes = [each for each in fleet if each.capacity.launch.role == "decode"]
    effects = _prefill_effects(prefills, ranks, sharing) if prefills else Effects()
    if not decodes:
        return effects
    saving = decode_saving([(each.capacity, each.number) for each in decodes], ranks.traffic)
    is_cached = all(d.has_plugin and DECODE_CACHE not in features_off(d.capacity) for d in decodes)
    sent_bytes = saving.sent_bytes if is_cached else saving.whole_bytes
    return effects._replace(
        sent_bytes=sent_bytes // len(ranks.traffic.turns),
        decode_gpu_tokens=sum(cache.device.tokens for each in decodes for cache in each.caches),
    )


def computed_tokens(caches: Sequence[RankCache], ranks: PrefillRanks) -> int:
    """For the mean request."""
    return (ranks.traffic.prompt_tokens - ranks.hit_tokens(caches)) // len(ranks.traffic.turns)


def _prefill_effects(
    prefills: Sequence[Servers], ranks: PrefillRanks, sharing: NodeSharing
) -> Effects:
    caches, traffic = [cache for each in prefills for cache in each.caches], ranks.traffic
    effects = Effects(
        computed_tokens=computed_tokens(caches, ranks),
        prefill_gpu_tokens=sum(cache.device.tokens for cache in caches),
        host_tokens=sum(cache.host.tokens for cache in caches),
        host_node_bytes=sharing.node_bytes(
            (p.capacity.host_node_bytes(p.host, p.has_plugin), p.number) for p in prefills
        ),
    )
    if not ranks.hit_tokens(caches):
        return effects
    restart = ranks.restart_tokens(caches) // sum(each.number for each in prefills)
    if len(caches) == 1:
        return effects._replace(restart_tokens=restart)
    found = fmean(cache.neighbours / max(cache.dp_ranks - 1, 1) for cache in caches)
    misrouted = (traffic.prompt_tokens - found * ranks.hit_tokens(caches)) // len(traffic.turns)
    return effects._replace(restart_tokens=restart, misrouted_tokens=int(misrouted))
