"""Decode's prefix cache, so that prefill sends only the pages that decode lacks.

The tree holds only whole pages that prefill sent, and no SWA page. A request's SWA pages and
state come with its own transfer and stay its own, so no request reads one that was never sent.
"""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import Counter

from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.compat.decode import (
    CacheBuilderFunctions,
    DecodeCachePreallocQueue,
    DecodeCacheReceiver,
    DecodeCacheTransferQueue,
    DecodeRadixCache,
)
from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.compat.server import Req
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, pages_before_window

_FLAG = "--disaggregation-decode-enable-radix-cache"


class DecodePrefixCache(Feature):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        name, labels = "sglang:dsv4_pools_unsent_bytes_total", context.metric_labels
        text = "KV bytes that prefill was not asked for, as decode's cache had them."
        self._unsent = Counter(name, text, tuple(labels)).labels(**labels)

    def hooks(self) -> Iterator[Hook]:
        yield CacheBuilderFunctions.validate_decode_radix_cache, "BEFORE", _allow
        yield DecodeCachePreallocQueue._keep_insert_boundary, "REPLACE", lambda _: False
        yield DecodeRadixCache.checkpoint_into_tree, "AROUND", keep_sent_pages
        yield DecodeCacheTransferQueue._commit_transfer_to_req, "AFTER", _count_only_prefills_hits
        yield DecodeCacheReceiver.send_metadata, "BEFORE", self._count_unsent

    def start(self) -> None:
        queue: DecodeCachePreallocQueue = self.context.scheduler.disagg_decode_prealloc_queue
        if queue.kv_manager.kv_args.num_draft_entries:
            raise StartupError(
                f"dsv4-pools: {_FLAG} does not serve a draft model with pages of its own. "
                "Use V4's own MTP layer, or drop that flag."
            )

    def _count_unsent(
        self, receiver: Any, *_: object, decode_prefix_len: int = 0, **__: object
    ) -> None:
        page_bytes = sum(receiver.kv_mgr.kv_args.kv_item_lens)
        self._unsent.inc(decode_prefix_len // LOGICAL_PAGE_TOKENS * page_bytes)


def keep_sent_pages(
    checkpoint: Callable[..., None],
    cache: DecodeRadixCache,
    req: Req,
    *,
    up_to: int,
    **more: object,
) -> None:
    tokens = pages_before_window(len(req.origin_input_ids)) * LOGICAL_PAGE_TOKENS
    # With MTP a key is pairs of tokens, and so one shorter than its prompt.
    checkpoint(cache, req, up_to=min(up_to, tokens + cache.tree_core.is_eagle), **more)


def _count_only_prefills_hits(_: None, __: object, decode_req: Any) -> None:
    """SGLang would add decode's prefix to `cached_tokens`, though prefill has computed it again."""
    decode_req.req.already_computed = len(decode_req.req.origin_input_ids)


def _allow(*, token_to_kv_pool: Any, **_: object) -> None:
    if token_to_kv_pool.request_window is not None:
        raise StartupError(
            f"dsv4-pools: {_FLAG} does not serve a window that is kept by request. "
            "Drop it, or --enable-encoder-swa-bounded-replay."
        )
    token_to_kv_pool.shares_prefixes_on_decode = True
