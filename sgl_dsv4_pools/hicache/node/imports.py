"""Requests that wait for a neighbour's pages, as every rank of a TP group keeps them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import count

import torch
from sglang.srt.mem_cache.common import storage_prefetch_end
from sglang.srt.mem_cache.radix_cache import RadixKey

from sgl_dsv4_pools.compat.node import NodeReq
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS as PAGE
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.hashes import page_hashes
from sgl_dsv4_pools.hicache.radix_cache import HostLocks


@dataclass
class Import:
    """Positions count pages from the prompt's start."""

    req: NodeReq
    key: RadixKey  # the whole pages that a hit may cover
    hit: int  # what this rank's cache gave it on arrival
    kv_pages: int  # of which this rank had the KV, with or without an SWA page
    prior_hash: str | None
    span: range = range(0)  # the pages for which blocks are reserved
    kv_indices: torch.Tensor | None = None
    swa_indices: torch.Tensor | None = None

    @cached_property
    def hashes(self) -> list[str]:
        """Of the pages after the hit."""
        return page_hashes(self.key[self.hit * PAGE :], self.prior_hash)


class Imports:
    def __init__(self, cache: NodeCache) -> None:
        self._cache, self._numbers = cache, count(1)
        self._arrived: list[NodeReq] = []
        self.new: dict[int, Import] = {}  # of this step
        self.held: dict[int, Import] = {}

    def note_arrival(self, req: NodeReq) -> None:
        self._arrived.append(req)

    def holds(self, req: NodeReq) -> bool:
        return any(each.req is req for each in self.held.values())

    def match_arrivals(self, has_neighbours: bool) -> None:
        """A match splits nodes and marks them as used, so all ranks must make the same ones."""
        arrived, self._arrived = self._arrived, []
        found = filter(None, map(self._matched, arrived if has_neighbours else ()))
        self.new = {next(self._numbers): each for each in found}

    def hold(self, number: int) -> None:
        self.held[number] = self.new[number]

    def reserve(self, number: int, span: range) -> None:
        """It is released if there is no room."""
        cache, each = self._cache, self.held[number]
        self._free(each)  # of a copy that failed
        each.span, each.kv_indices = span, cache.allocate_host(cache.full_kv_pool_host, len(span))
        if each.kv_indices is None:
            self.release(number)
        elif cache.keeps_swa_pages:
            each.swa_indices = cache.allocate_host(cache.swa_kv_pool_host, 1)
            if each.swa_indices is None:
                self.release(number)

    def release(self, number: int) -> None:
        self._free(self.held.pop(number))

    def commit(self, number: int) -> list[int]:
        """Returns the nodes that it added to. The tree may have changed since the arrival."""
        cache, each = self._cache, self.held[number]
        assert each.kv_indices is not None
        start, stop = each.span.start, each.span.stop
        found = cache.look_up(each.key[: stop * PAGE])
        present, node_id = found.full_kv_hit_length // PAGE, found.last_visited_node_id
        locks: HostLocks = []
        # Written through, a prefix must be whole in the host tier. An SWA page needs its KV page.
        if (
            present >= start
            and node_id is not None
            and (present == stop or not cache.is_write_back)
        ):
            locks = cache.back_up_path(node_id)
        if start <= present < stop:
            parent = cache.root_node_handle(each.key.extra_key) if node_id is None else node_id
            surplus = (present - start) * PAGE
            each.kv_indices, new = each.kv_indices[:surplus], each.kv_indices[surplus:]
            hashes = each.hashes[present - each.hit : stop - each.hit]
            key = each.key[present * PAGE : stop * PAGE]
            node_id = cache.insert_host_pages(parent, key, hashes, new)
        added = []
        if present >= start and node_id is not None and cache.is_backuped(node_id):
            added = cache.attach_swa_page(node_id, each.swa_indices)
            each.swa_indices = None
        cache.unlock_host(locks)
        self.release(number)
        return added

    def _free(self, each: Import) -> None:
        if each.kv_indices is not None:
            self._cache.full_kv_pool_host.free(each.kv_indices)
        if each.swa_indices is not None:
            self._cache.swa_kv_pool_host.free(each.swa_indices)
        each.kv_indices = each.swa_indices = None

    def _matched(self, req: NodeReq) -> Import | None:
        is_text = req.multimodal_inputs is None and req.input_embeds is None
        if not is_text or req.positional_embed_overrides is not None or req.session is not None:
            return None
        cache = self._cache
        req.refresh_fill_ids()
        tokens = req.full_untruncated_fill_ids
        end = storage_prefetch_end(cache, req, req._compute_max_prefix_len(len(tokens)))
        key = RadixKey.from_req(req, tokens, is_bigram=cache.tree_core.is_eagle, limit=end)
        if not len(key := key.page_aligned(PAGE)):
            return None
        found = cache.look_up(key)
        if (hit_tokens := cache.length_to(found.best_match_node)) == len(key):
            return None
        prior_hash = cache.tree_core.get_last_hash_value(found.best_match_node)
        return Import(req, key, hit_tokens // PAGE, found.full_kv_hit_length // PAGE, prior_hash)
