"""The device pools and decode's page allocation, as features of a scheduler."""

import logging
from collections.abc import Iterator
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.compat.feature import Feature, bypassed
from sgl_dsv4_pools.compat.pools import DecodeFunctions, DeepSeekV4TokenToKVPool
from sgl_dsv4_pools.config.features import WINDOW_FIT
from sgl_dsv4_pools.pools.best_fit import BestFit
from sgl_dsv4_pools.pools.swa_size import check_swa_pool
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool

logger = logging.getLogger(__name__)


class Pools(Feature):
    def hooks(self) -> Iterator[Hook]:
        if get_parallel().dcp_size > 1:
            raise StartupError(
                f"dsv4-pools: --dcp-size is {get_parallel().dcp_size}, but DeepSeek-V4's pools "
                "cannot serve decode context parallelism. Drop --dcp-size."
            )
        yield DeepSeekV4TokenToKVPool, "REPLACE", self.context.pool_class or TokenToKVPool

    def start(self) -> None:
        context = self.context
        pool = context.scheduler.token_to_kv_pool_allocator.get_kvcache()
        if not isinstance(pool, TokenToKVPool):
            raise bypassed("KV pool", type(pool))
        pool.get_contiguous_buf_infos()  # validates, also on a server that has no peer
        if pool.is_hisparse:
            pages = "HiSparse keeps SGLang's own registration"
        else:
            pages = f"{pool.addressed_pages:,} pages an entry"
        logger.info(
            "dsv4-pools layout: %s; %s; %.2f GiB", pool.layout.summary(), pages, pool.mem_usage
        )
        if context.server.roles != {"decode"} and pool.request_window is None:
            is_fitted = WINDOW_FIT not in context.off
            check_swa_pool(context.scheduler, is_fitted, WINDOW_FIT in context.settings.disabled)


class BestFitFeature(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield DecodeFunctions.alloc_for_decode_prealloc, "BEFORE", self._order_pages

    def start(self) -> None:
        scheduler = self.context.scheduler
        allocator: Any = scheduler.token_to_kv_pool_allocator
        stream = scheduler.forward_stream if self.context.server.on_gpu else None
        pages = getattr(allocator, "full_attn_allocator", allocator)
        self._best_fit = BestFit(pages, stream, self.context.least_of_ranks)

    def _order_pages(self, *_: object, delta_len: int, **__: object) -> None:
        self._best_fit.prepare(delta_len)
