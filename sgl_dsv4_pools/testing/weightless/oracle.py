"""Writes checkable bytes into SGLang's pools, and digests all that attention would read.

Every byte written depends on the tokens, the position, the layer and the buffer. The
digest depends on the sequence alone, not on how it was chunked, cached or handed over,
unless a byte was lost, stale or misplaced on the way.
"""

import zlib
from typing import Any

import torch

from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, WINDOW_TOKENS
from sgl_dsv4_pools.geometry.sharding import WHOLE
from sgl_dsv4_pools.testing.weightless.records import as_records, pattern, store, swa_records

_SUM_BYTES = 8


class OracleStep:
    """One request's new tokens in one forward pass.

    `slots` holds the pool index of every position so far. `flip` names a kind of buffer
    in which to flip one bit after reading it, to show that the check can fail.
    """

    def __init__(
        self, pool: Any, request: int, slots: torch.Tensor, tokens: torch.Tensor, flip: str = ""
    ) -> None:
        self._pool, self._request, self._tokens, self._flip = pool, request, tokens, flip
        self._slots = slots
        self._window_slots = pool.translate_loc_from_full_to_swa(slots).long()
        self._start, self._end = len(slots) - len(tokens), len(slots)
        self._positions = torch.arange(self._end, device=slots.device)

    def run_layer(self, layer: int) -> int:
        pool, ratio = self._pool, self._pool.compression_ratios[layer]
        # Every window page that a later request may resume from keeps its last tokens.
        new = self._page_tails(WINDOW_TOKENS)
        window = swa_records(pool, layer)
        values = self._tokens[new - self._start]
        store(window, self._window_slots[new], pattern("window", layer, values, new, window))
        digest = self._read("window", window, self._window_slots[-WINDOW_TOKENS:])
        if not ratio or pool.source_layer_of(layer) != layer:
            return digest

        name = f"c{ratio}"
        state = None if ratio == 1 else pool.get_attention_compress_states(layer)
        records = as_records(pool.get_extra_key_buffer(layer), pool.get_extra_key_page_size(layer))
        sums, part = self._block_sums(f"{name}_state", layer, ratio, state)
        digest += part + self._compress(name, layer, ratio, records, sums)
        if ratio == 4:
            state = pool.get_indexer_compress_states(layer)
            sums, part = self._block_sums("c4_indexer_state", layer, ratio, state)
            digest += part
        if ratio != 128:
            keys = pool.get_index_k_with_scale_buffer(layer)
            records = as_records(keys, pool.get_index_k_page_size(ratio))
            digest += self._compress(f"{name}_indexer", layer, ratio, records, sums)
        return digest

    def _block_sums(self, name: str, layer: int, ratio: int, state: Any) -> tuple[Any, int]:
        """For each new position, a running sum over its block; and the state's digest.

        A block that began before this step continues from the sum in its state row.
        """
        start, end = self._start, self._end
        if state is None:
            return self._tokens, 0
        rows = as_records(state.kv_score_buffer.kv_score, 1)
        lead = start % ratio
        terms = self._tokens * (self._positions[start:] % ratio + 1)
        padded = torch.nn.functional.pad(terms, (lead, -end % ratio))
        if lead:
            row = self._state_rows(state, self._positions[start - 1 : start])
            padded[:1] = rows[row, 0, :_SUM_BYTES].view(torch.int64)[0]
        sums = padded.view(-1, ratio).cumsum(1).flatten()[lead : lead + end - start]

        ring = state.ring_size
        live_from = max((end - 1) // ratio * ratio - (4 if ratio == 4 else 0), end - ring, 0)
        kept = self._positions[max(start, live_from) :]
        if not state.request_scoped:
            kept = self._page_tails(ring)
        data = pattern(name, layer, sums[kept - start], kept, rows)
        data[:, :_SUM_BYTES] = sums[kept - start, None].view(torch.uint8)
        store(rows, self._state_rows(state, kept), data)
        return sums, self._read(name, rows, self._state_rows(state, self._positions[live_from:]))

    def _compress(self, name: str, layer: int, ratio: int, records: Any, sums: Any) -> int:
        closing = self._positions[ratio - 1 :: ratio]  # the last position of each whole block
        slots = self._slots[closing] // ratio
        new = closing[self._start // ratio :]
        data = pattern(name, layer, sums[new - self._start], new, records)
        if ratio == 4 and getattr(self._pool, "shard", WHOLE).world > 1:
            return self._through_shards(name, layer, records, slots, data)
        store(records, slots[self._start // ratio :], data)
        return self._read(name, records, slots)

    def _through_shards(self, name: str, layer: int, records: Any, slots: Any, new: Any) -> int:
        """`flip` may name a shard too, as in "c4@1"."""
        # Only now, as this model also runs in stock SGLang and in releases without sharding.
        from sgl_dsv4_pools.testing.weightless.shards import fetch_pages

        shard, size = self._pool.shard, records.shape[1]
        own = shard.local_slots(slots)
        store(records, own[len(own) - len(new) :], new)
        if not len(slots):
            return 0
        pages = as_records(fetch_pages(self._pool, name, layer, slots[::size] // size), size)
        digest = zlib.crc32(pages.flatten(0, 1)[: len(slots)].cpu().numpy())
        if self._flip in (name, f"{name}@{shard.rank}") and own.any():
            records[own.max() // size, own.max() % size, -1] ^= 1
        return digest

    def _page_tails(self, count: int) -> torch.Tensor:
        """The new positions among the last `count` of their page or of the sequence."""
        new = self._positions[self._start :]
        in_tail = new % LOGICAL_PAGE_TOKENS >= LOGICAL_PAGE_TOKENS - count
        return new[in_tail | (new >= self._end - count)]

    def _state_rows(self, state: Any, positions: torch.Tensor) -> torch.Tensor:
        if state.request_scoped:
            return state.translate_from_req_position_to_state_loc(self._request, positions)
        return state.translate_from_swa_loc_to_state_loc(self._window_slots[positions])

    def _read(self, name: str, records: torch.Tensor, slots: torch.Tensor) -> int:
        page, slot = slots // records.shape[1], slots % records.shape[1]
        digest = zlib.crc32(records[page, slot].cpu().numpy())
        if name == self._flip and len(slots):
            records[page[-1], slot[-1], -1] ^= 1
        return digest
