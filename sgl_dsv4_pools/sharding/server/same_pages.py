"""A running check that the ranks give each request the same pages, as ownership assumes.

Replicated ranks may differ, so SGLang does not promise it. Free lists that have once parted stay
apart, so a check now and then finds any cause that start-up does not refuse.
"""

import zlib
from collections.abc import Callable

import torch

from sgl_dsv4_pools.compat.sharding import ShardingBatch, ShardingScheduler
from sgl_dsv4_pools.config.sharding import FLAG
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS

EVERY_STEPS = 128  # it waits for the GPU, which costs that step its overlap


class SamePages:
    def __init__(self, least_of_ranks: Callable[[int], int]) -> None:
        self._least_of_ranks, self._steps = least_of_ranks, 0

    def before_step(
        self, scheduler: ShardingScheduler, batch: ShardingBatch, *_: object, **__: object
    ) -> None:
        if not (requests := [req for req in batch.reqs if req.kv.holds_kv]):
            return
        self._steps += 1
        if self._steps % EVERY_STEPS:
            return
        table = scheduler.req_to_token_pool.req_to_token
        rows = [
            table[req.kv.req_pool_idx, : req.kv.kv_committed_len : LOGICAL_PAGE_TOKENS]
            for req in requests
        ]
        digest = zlib.crc32(torch.cat(rows).cpu().numpy())
        if self._least_of_ranks(digest) != digest:
            raise RuntimeError(
                "dsv4-pools: the ranks that shard the KV have given a request different pages, so "
                f"its answer would be wrong. Start without {FLAG}, and report this message."
            )
