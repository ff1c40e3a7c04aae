"""Decode's prefix cache, so that prefill sends only the pages that decode lacks.

The tree holds only whole pages that prefill sent, and no window. A request's window and state
come with its own handoff and stay its own, so no request can read one that was never sent.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import Counter

from sgl_dsv4_pools.compat.decode import (
    DecodeCache,
    DeltaQueue,
    DeltaReceiver,
    DeltaTransfers,
    SharedPool,
)
from sgl_dsv4_pools.compat.seams import Hook, StartupError
from sgl_dsv4_pools.compat.server import Req
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, pages_before_window

_FLAG = "--disaggregation-decode-enable-radix-cache"


def delta_hooks(labels: Mapping[str, str]) -> Iterator[Hook]:
    text = "KV bytes that prefill was not asked for, as decode's cache had them."
    unsent = Counter("sglang:dsv4_pools_unsent_bytes_total", text, tuple(labels)).labels(**labels)

    def count(receiver: Any, *_: object, decode_prefix_len: int = 0, **__: object) -> None:
        page_bytes = sum(receiver.kv_mgr.kv_args.kv_item_lens)
        unsent.inc(decode_prefix_len // LOGICAL_PAGE_TOKENS * page_bytes)

    yield SharedPool.validate_decode_radix_cache, "BEFORE", _allow
    yield DeltaQueue._keep_insert_boundary, "REPLACE", lambda _: False
    yield DecodeCache.checkpoint_into_tree, "AROUND", keep_sent_pages
    yield DeltaTransfers._commit_transfer_to_req, "AFTER", _count_only_prefills_hits
    yield DeltaReceiver.send_metadata, "BEFORE", count


def keep_sent_pages(
    checkpoint: Callable[..., None], cache: DecodeCache, req: Req, *, up_to: int, **more: object
) -> None:
    tokens = pages_before_window(len(req.origin_input_ids)) * LOGICAL_PAGE_TOKENS
    # With MTP a key is pairs of tokens, and so one shorter than its prompt.
    checkpoint(cache, req, up_to=min(up_to, tokens + cache.tree_core.is_eagle), **more)


def refuse_dense_draft(queue: DeltaQueue) -> None:
    if queue.kv_manager.kv_args.num_draft_entries:
        raise StartupError(
            f"dsv4-pools: {_FLAG} does not serve a draft model with pages of its own. "
            "Use V4's own MTP layer, or drop that flag."
        )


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
