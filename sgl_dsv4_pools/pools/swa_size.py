"""Refusing an SWA pool so small that a prompt would hang the server."""

import logging
from typing import Any

from sglang.srt.runtime_context import get_memory, get_schedule

from sgl_dsv4_pools.compat.api_check import StartupError
from sgl_dsv4_pools.geometry.device_budget import swa_pages_to_serve, swa_shortfall
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS

logger = logging.getLogger(__name__)


def check_swa_pool(scheduler: Any, is_fitted: bool, only_warns: bool) -> None:
    """`is_fitted` says whether the hooks of `swa_fit.py` are on."""
    needed = swa_pages_to_serve(
        scheduler.chunked_prefill_size,
        scheduler.model_config.context_len,
        frees_late=get_memory().disable_radix_cache and not is_fitted,
        overlaps=not get_schedule().disable_overlap_schedule,
    )
    num_pages = scheduler.token_to_kv_pool_allocator.size_swa // LOGICAL_PAGE_TOKENS
    if reason := swa_shortfall(num_pages, needed):
        if not only_warns:
            raise StartupError(f"dsv4-pools: {reason}")
        logger.warning("dsv4-pools: %s", reason)
