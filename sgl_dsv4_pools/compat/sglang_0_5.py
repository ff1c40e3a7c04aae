"""What SGLang 0.5.21 and 0.5.23 lack, or spell otherwise, of all that the host tier uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import sglang

from sgl_dsv4_pools.compat.hicache import MooncakeStore
from sgl_dsv4_pools.compat.request import HiCacheReq
from sgl_dsv4_pools.config.releases import gets_every_feature

IS_OLDER = not gets_every_feature(sglang.__version__)
_UNLIMITED_BYTES = 1 << 62
Req = TypeVar("Req", bound=HiCacheReq)


def unlimited_host_memory() -> AbstractContextManager[None]:
    from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope

    return host_memory_budget_scope(_UNLIMITED_BYTES if IS_OLDER else (_UNLIMITED_BYTES, 0))


def available_host_bytes() -> int:
    from sglang.srt.mem_cache.host_memory import available_host_memory_bytes

    if IS_OLDER:
        return available_host_memory_bytes()
    return available_host_memory_bytes(allow_cgroup_fallback=True)


def num_dp_ranks(parallel: Any) -> int:
    """Replicas times attention-DP groups. On 0.5.21, `dp_size` counts whichever there are."""
    return getattr(parallel, "num_dp_ranks", parallel.dp_size)


def shards_cache_over_cp() -> bool:
    from sglang.srt.layers.cp import base

    return not IS_OLDER and base.is_cp_sharded_padded()


def has_local_buffer(mooncake: MooncakeStore) -> bool:
    """An older release has no setting for it, and always makes one."""
    return IS_OLDER or mooncake.config.local_buffer_size > 0


def watch_checkpoints(
    cache: object, around: Callable[[Callable[[], None], Req, int], None]
) -> None:
    """Call `around(checkpoint, req, tokens)` wherever a request's tokens go into the tree."""

    def watched(stock: Callable[..., None], req: Any, *rest: object, **more: Any) -> None:
        tokens = more["up_to"] if "up_to" in more else len(req.get_fill_ids())
        around(partial(stock, req, *rest, **more), req, tokens)

    is_split = not hasattr(cache, "checkpoint_into_tree")  # on 0.5.21
    for name in ("cache_unfinished_req", "insert_req") if is_split else ("checkpoint_into_tree",):
        setattr(cache, name, partial(watched, getattr(cache, name)))
