"""Putting the pages that an earlier server left in this rank's host memory into the radix tree."""

import heapq
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey

from sgl_dsv4_pools.geometry.host_budget import Area
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS as PAGE
from sgl_dsv4_pools.hicache.host_pools import HostIds
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.events import EventBacklog
from sgl_dsv4_pools.hicache.node.hashes import Keys, keys_of, page_hashes, swa_keys
from sgl_dsv4_pools.hicache.node.index import TierIndex


class Segment(NamedTuple):
    """Pages that end at a fork, at an SWA page or at a prompt's end."""

    parent: int | None  # the number of an earlier segment
    key: RadixKey
    hashes: list[str]
    blocks: HostIds
    swa_blocks: HostIds | None


def restore(
    cache: NodeCache, old: TierIndex, areas: list[Area], events: EventBacklog
) -> tuple[list[int], HostIds]:
    """The host pools must be empty. Returns the new nodes, and the blocks of their KV pages."""
    kv, swa = cache.full_kv_pool_host, cache.swa_kv_pool_host
    segments = list(_segments(old, _renumbered(old, areas), swa.width, cache.tree_core.is_eagle))
    kv_indices = kv.adopt([each.blocks for each in segments])
    swa_indices = iter(swa.adopt([s.swa_blocks for s in segments if s.swa_blocks is not None]))
    ends: list[int] = []
    nodes: list[int] = []
    for segment, indices in zip(segments, kv_indices, strict=True):
        root = cache.root_node_handle(segment.key.extra_key)
        parent = root if segment.parent is None else ends[segment.parent]
        node_id = cache.insert_host_pages(parent, segment.key, segment.hashes, indices)
        assert node_id is not None, "a tree of host pages alone refuses none"
        ends.append(node_id)
        swa_page = None if segment.swa_blocks is None else next(swa_indices)
        nodes += cache.attach_swa_page(node_id, swa_page)
        events.hold(cache.take_events())
    return nodes, np.concatenate([np.zeros(0, np.int64), *(each.blocks for each in segments)])


def _renumbered(old: TierIndex, areas: list[Area]) -> HostIds:
    """Each old block's number within its area, or -1 if a tier of this size does not have it."""
    numbers = []
    for before, now in zip(old.description.areas, areas, strict=True):
        kept = min(before.blocks, now.blocks) if before.start == now.start else 0
        numbers += [np.arange(kept), np.full(before.blocks - kept, -1)]
    return np.concatenate(numbers)


def _segments(old: TierIndex, numbers: HostIds, width: int, is_bigram: bool) -> Iterator[Segment]:
    """Parents before their children, and otherwise the oldest first, as the tree will evict."""
    rows = old.rows.copy()
    held = np.flatnonzero((rows[:, 2] > 0) & (numbers >= 0))
    held = held[old.find(rows[held, :2]) == held]  # of two blocks with one key, one
    swa_pages = _swa_pages(old, held, rows[held, :2], numbers, width) if width else {}
    children = defaultdict(list)
    for block, parent in zip(held.tolist(), old.find(old.parents[held]).tolist(), strict=True):
        children[parent].append(block)

    # Each is a serial number, a first block, the segment before it, and that one's key and hash.
    waiting: list[tuple[int, int, int | None, list[str | None], str | None]] = []
    for block in held[old.namespaces[held] != b""].tolist():
        if namespace := _namespace(old.namespaces[block]):
            heapq.heappush(waiting, (rows[block, 2], block, None, namespace, None))
    number = 0
    while waiting:
        _, block, parent, namespace, prior_hash = heapq.heappop(waiting)
        blocks = [block]
        while blocks[-1] not in swa_pages and len(children[blocks[-1]]) == 1:
            blocks.append(children[blocks[-1]][0])
        tokens = array("q", old.tokens[blocks, :PAGE].astype(np.int64).tobytes())
        tokens.extend([int(old.tokens[blocks[-1], PAGE])] if is_bigram else [])
        key = RadixKey(tokens, namespace[0], is_bigram, cache_salt=namespace[1])
        hashes = page_hashes(key, prior_hash)
        if not np.array_equal(keys_of(hashes), rows[blocks, :2]):  # damaged, or not text
            continue
        yield Segment(parent, key, hashes, numbers[blocks], swa_pages.get(blocks[-1]))
        for child in children[blocks[-1]]:
            heapq.heappush(waiting, (rows[child, 2], child, number, namespace, hashes[-1]))
        number += 1


def _swa_pages(
    old: TierIndex, held: HostIds, keys: Keys, numbers: HostIds, width: int
) -> dict[int, HostIds]:
    """The new blocks of each whole SWA page, by the old block of its KV page."""
    blocks = old.find(swa_keys(keys, width)).reshape(-1, width)
    is_whole = ((blocks >= 0) & (numbers[blocks] >= 0)).all(1)
    return dict(zip(held[is_whole].tolist(), numbers[blocks[is_whole]], strict=True))


def _namespace(text: bytes) -> list[str | None] | None:
    """The extra key and the cache salt. None if they are damaged."""
    try:
        extra_key, cache_salt = parts = json.loads(text)
    except (ValueError, TypeError):
        return None
    return [extra_key, cache_salt] if all(isinstance(p, str | None) for p in parts) else None
