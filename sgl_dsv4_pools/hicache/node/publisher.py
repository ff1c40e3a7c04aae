"""Keeping a tier's index in step with its radix tree."""

import json
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
from sglang.srt.mem_cache.unified_cache.components import ComponentType

from sgl_dsv4_pools.compat.node import StorageBackupSpec
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import HostIds
from sgl_dsv4_pools.hicache.node.cache import NodeCache
from sgl_dsv4_pools.hicache.node.hashes import Keys, keys_of, swa_keys
from sgl_dsv4_pools.hicache.node.index import NAMESPACE_BYTES, TierIndex

_MOST_ENDS = 1 << 17


class _Pending(NamedTuple):
    blocks: HostIds
    keys: Keys
    uses: HostIds  # how often each block had been freed
    has_landed: Callable[[], bool]
    then: Callable[[], None] | None = None


class Publisher:
    """Only the first of the ranks that share a host copy has one."""

    def __init__(self, index: TierIndex, cache: NodeCache) -> None:
        self._index, self._tree, self._engine = index, cache.tree_core, cache.copy_engine
        self._kv, self._swa = cache.full_kv_pool_host, cache.swa_kv_pool_host
        self._uses = np.zeros(len(index.rows), np.int64)
        self._pending: deque[_Pending] = deque()
        self._serials = count(1)
        self._ends: OrderedDict[int, int] = OrderedDict()  # the node that ends with each key

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def note_freed(self, blocks: HostIds | slice) -> None:
        self._uses[blocks] += 1

    def note_end(self, node_id: int) -> None:
        """A prompt or a chunk ends here, so a neighbour may ask for the pages up to here."""
        if last_hash := self._tree.get_last_hash_value(node_id):
            self._index.hint(keys := keys_of([last_hash]))
            self._remember(int(keys[0, 0]), node_id)

    def node_ending_with(self, key: int) -> int | None:
        return self._ends.get(key)

    def queue(self, node_id: int) -> None:
        """Publish what the node has in the host tier, once the backups so far have landed."""
        spec = self._tree.build_storage_backup_spec(node_id, False)
        if spec is None or not spec.hash_value:
            return
        keys, blocks = keys_of(spec.hash_value), self._kv.block_numbers(spec.host_value)
        if self._index.description.keeps_tokens:
            self._describe(node_id, spec, blocks, keys)
        if not self._swa.width:
            self._remember(int(keys[-1, 0]), node_id)
        for transfer in spec.comp_xfers.get(ComponentType.SWA, ()):
            ends = keys_of(transfer.keys)
            swa_blocks = self._swa.block_numbers(transfer.host_indices)
            if self._index.description.keeps_tokens:
                self._index.parents[swa_blocks], self._index.namespaces[swa_blocks] = 0, b""
            keys = np.concatenate((keys, swa_keys(ends, self._swa.width)))
            blocks = np.concatenate((blocks, swa_blocks))
            for key in ends[:, 0].tolist():
                self._remember(key, node_id)
        self._pending.append(_Pending(blocks, keys, self._uses[blocks], self._engine.backup_mark()))

    def then(self, call: Callable[[], None]) -> None:
        """Once all that is queued has been published."""
        none = np.zeros(0, np.int64)
        self._pending.append(_Pending(none, none.reshape(0, 2), none, lambda: True, call))

    def publish_landed(self) -> None:
        while self._pending and self._pending[0].has_landed():
            blocks, keys, uses, _, then = self._pending.popleft()
            is_new = (self._uses[blocks] == uses) & (self._index.rows[blocks, 2] == 0)
            self._index.publish(blocks[is_new], keys[is_new], next(self._serials))
            if then:
                then()

    def _remember(self, key: int, node_id: int) -> None:
        self._ends[key] = node_id
        self._ends.move_to_end(key)
        if len(self._ends) > _MOST_ENDS:
            self._ends.popitem(last=False)

    def _describe(self, node_id: int, spec: StorageBackupSpec, blocks: HostIds, keys: Keys) -> None:
        """What a restarted server needs to put these pages into its tree."""
        index, tree = self._index, self._tree
        tokens = np.asarray(spec.token_ids)
        page_tokens = LOGICAL_PAGE_TOKENS + tree.is_eagle  # a pair reaches into the next page
        pages = np.lib.stride_tricks.sliding_window_view(tokens, page_tokens)
        index.tokens[blocks, :page_tokens] = pages[::LOGICAL_PAGE_TOKENS]
        index.parents[blocks[1:]], index.namespaces[blocks] = keys[:-1], b""
        if before := tree.get_last_hash_value(tree.get_parent_node_id(node_id)):
            index.parents[blocks[0]] = keys_of([before])[0]
        else:
            namespace = json.dumps(tree.prefetch_anchor_info(node_id)).encode()
            index.parents[blocks[0]] = 0
            index.namespaces[blocks[0]] = namespace if len(namespace) <= NAMESPACE_BYTES else b""
