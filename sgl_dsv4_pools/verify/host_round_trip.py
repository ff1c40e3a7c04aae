"""A canary's KV pages and last SWA page, out to the host tier and back into spare pages."""

from typing import Any

import torch
from sglang.srt.mem_cache.l2_transfer import L2Transfer
from sglang.srt.mem_cache.unified_cache.components import ComponentType

from sgl_dsv4_pools.compat.sglang_0_5 import IS_OLDER
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import HostPool
from sgl_dsv4_pools.protocol.canary import HOST_PROOF, MAX_TOKENS, Canary

_PAGE = LOGICAL_PAGE_TOKENS


def prove_canary(cache: Any, req: Any) -> None:
    """Once its whole prompt is in the tree."""
    num_pages = req.kv.cache_protected_len // _PAGE
    if num_pages and Canary.of(req.origin_input_ids) and not hasattr(req, HOST_PROOF):
        setattr(req, HOST_PROOF, round_trip(cache, req, num_pages))


def round_trip(cache: Any, req: Any, pages: int) -> list[str] | None:
    """The entries that came back changed, or None if there was no room. The tree is untouched."""
    allocator, tokens = cache.token_to_kv_pool_allocator, pages * _PAGE
    pool = allocator.get_kvcache()
    if IS_OLDER or tokens > MAX_TOKENS:
        return None
    torch.get_device_module(pool.device).synchronize()
    slots = cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :tokens].long()
    kinds = [(ComponentType.FULL, cache.full_kv_pool_host, allocator, slots)]
    if cache.keeps_swa_pages:
        window = pool.translate_loc_from_full_to_swa(slots[-_PAGE:]).long()
        kinds = [
            (ComponentType.FULL, cache.full_kv_pool_host, allocator.full_attn_allocator, slots),
            (ComponentType.SWA, cache.swa_kv_pool_host, allocator.swa_attn_allocator, window),
        ]
    parts, hosts, devices, sources = zip(*kinds, strict=True)
    from sglang.srt.mem_cache.kv.alloc.demand import KVDemand  # older releases lack it

    cache.evict_for_alloc(KVDemand(tokens, dict.fromkeys(allocator.window_pool_names(), _PAGE)))
    targets = [device.alloc(len(source)) for device, source in zip(devices, sources, strict=True)]
    places = []
    for host, source, part in zip(hosts, sources, parts, strict=True):
        if host.available_size() < len(source):
            cache.evict_host(len(source), part)
        places.append(host.alloc(len(source)))
    try:
        if any(taken is None for taken in (*targets, *places)):
            return None
        _copy(cache, pool, hosts, places, sources, targets)
        return [name for changed in map(_changed, hosts, sources, targets) for name in changed]
    finally:
        for owner, taken in zip((*devices, *hosts), (*targets, *places), strict=True):
            if taken is not None:
                owner.free(taken)


def _changed(host: HostPool, source: torch.Tensor, target: torch.Tensor) -> list[str]:
    """Of the bytes that the tier keeps."""
    before, after = (slots[::_PAGE] // _PAGE for slots in (source, target))
    names = (
        "draft_window" if buffer.is_draft else f"{buffer.name}/{buffer.layer}"
        for buffer, _, mirror in host.pieces
        if not torch.equal(mirror.device[before], mirror.device[after])
    )
    return list(dict.fromkeys(names))


def _copy(cache: Any, pool: Any, hosts: Any, places: Any, sources: Any, targets: Any) -> None:
    engine = cache.cache_controller.l2_transfer_engine
    out, back = (
        [
            L2Transfer(host, pool, place, at)
            for host, place, at in zip(hosts, places, side, strict=True)
        ]
        for side in (sources, targets)
    )
    engine.submit_device_to_host(out).finish_event.synchronize()
    engine.submit_host_to_device(back, transfer_layer_id_max=0).finish_event.synchronize()
