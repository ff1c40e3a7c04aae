"""SGLang's `--disaggregation-enable-kv-checksum` for V4, on a share of the requests.

Its row of metadata carries our syndromes, and its own code fails a request that differs.
"""

import logging
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.disaggregation.decode import pre_alloc_fill_len

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.checksum import (
    ChecksumFunctions,
    KvChecksumComputer,
    MetadataBuffers,
    VerifyScheduler,
)
from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.pd.health import health_of
from sgl_dsv4_pools.protocol.canary import Digests, locate, syndromes
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.verify.canaries import items_of
from sgl_dsv4_pools.verify.digests import DRAFT_ENTRY, digests, include_draft

logger = logging.getLogger(__name__)

# Of the row's words; the second is 0 for a request that is not checked. A draft's entries have
# words of their own, which a release that does not digest them leaves at 0 and does not read.
_SYNDROMES, _DRAFT_SYNDROMES = slice(2, 5), slice(5, 8)
_DIFFERING = "_dsv4_pools_differing"
Stock = Callable[..., Any]


class Checksums(Feature):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._scheduler: VerifyScheduler = context.scheduler
        self._share = context.settings.checksum_share or 1
        self._health = health_of(tuple(context.metric_labels.items()))

    def hooks(self) -> Iterator[Hook]:
        yield KvChecksumComputer.compute, "REPLACE", lambda *_: 0  # what decode is told to expect
        yield MetadataBuffers.set_kv_checksum, "AROUND", self._write
        yield MetadataBuffers.get_kv_checksum, "AFTER", self._read
        yield VerifyScheduler._verify_kv_checksums, "BEFORE", self._compare
        yield ChecksumFunctions.prepare_abort, "AFTER", _name_entry

    def start(self) -> None:
        include_draft(self._scheduler)

    def _write(
        self, stock: Stock, buffers: MetadataBuffers, req: Any, _: int, signature: int
    ) -> None:
        is_chosen = zlib.crc32(str(req.bootstrap_room).encode()) < self._share * (1 << 32)
        stock(buffers, req, 0, signature if is_chosen else 0)
        if signature and is_chosen:
            ours = self._digests(req, len(req.origin_input_ids), req.disagg_decode_prefix_len)
            row = buffers.kv_checksum[req.metadata_buffer_index].view(torch.int64)
            for words, part in _by_words(ours):
                row[words] = torch.tensor(syndromes(list(part.values())))

    def _read(self, read: tuple[int, int], buffers: MetadataBuffers, idx: int) -> object:
        return buffers.kv_checksum[idx].view(torch.int64).tolist(), read[1]

    def _compare(self, _: object, batch: Any) -> None:
        for req in batch.reqs:
            if row := req.expected_kv_checksum:
                ours = self._digests(req, pre_alloc_fill_len(req), req.kv.cache_protected_len)
                entry = differing_entry(ours, row)
                req.expected_kv_checksum = int(entry is not None)
                if entry:
                    reason = f"KV checksum mismatch in {entry}"
                    logger.error("dsv4-pools: room %s: %s", req.bootstrap_room, reason)
                    self._health.failed(req.bootstrap_room, Cause.CHECKSUM.reason(reason))
                    setattr(req, _DIFFERING, reason)

    def _digests(self, req: Any, tokens: int, prefix_tokens: int) -> Digests:
        pool = self._scheduler.token_to_kv_pool_allocator.get_kvcache()
        return digests(pool, items_of(self._scheduler, req, tokens, prefix_tokens))


def differing_entry(ours: Digests, row: list[int]) -> str | None:
    """`row` is prefill's."""
    for words, part in _by_words(ours):
        if words is _DRAFT_SYNDROMES and not any(row[words]):
            continue
        if entry := locate(syndromes(list(part.values())), row[words], list(part)):
            return entry
    return None


def _by_words(every: Digests) -> Iterator[tuple[slice, Digests]]:
    drafts = {name: digest for name, digest in every.items() if name.startswith(DRAFT_ENTRY)}
    yield _SYNDROMES, {name: digest for name, digest in every.items() if name not in drafts}
    if drafts:
        yield _DRAFT_SYNDROMES, drafts


def _name_entry(_: None, req: Any, *__: object, **___: object) -> None:
    if reason := getattr(req, _DIFFERING, None):
        req.finished_reason.message = reason
