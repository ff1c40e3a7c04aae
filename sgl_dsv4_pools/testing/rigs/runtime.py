"""SGLang's real pools and connectors in a process that has no model and no scheduler."""

import argparse
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from sglang.srt import runtime_context
from sglang.srt.disaggregation import utils as pd
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.mem_cache import deepseek_v4_memory_pool as stock
from sglang.srt.mem_cache.kv_cache_configurator import _get_dsv4_compress_state_dtypes
from sglang.srt.server_args import ServerArgs

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, WINDOW_TOKENS
from sgl_dsv4_pools.planning.replay.traces import MAX_TOKENS
from sgl_dsv4_pools.testing.rigs.host_spec import Prompt

NUM_SLOTS = 8  # SWA pages, request slots and metadata rows alike


def publish_settings(device: str, flags: Sequence[str] = (), rank: int = 0) -> Any:
    """Pools and connectors read their settings from this process-wide context."""
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    base = ["--model-path", "dummy", "--host", "127.0.0.1", "--device", device]
    parsed = parser.parse_args([*base, "--page-size", str(LOGICAL_PAGE_TOKENS), *flags])
    server_args = ServerArgs.from_cli_args(parsed)
    ranks = runtime_context.SpawnRanks(world_rank=rank, dp_rank=0, gpu_id=0)
    runtime_context.publish(server_args, role="scheduler", ranks=ranks)
    runtime_context.get_parallel().override_permanently(pp_group=None)
    return server_args


def build_pool(
    pool_class: type,
    shape: ModelShape,
    tokens: int,
    device: str,
    swa_pages: int = NUM_SLOTS,
    **more: Any,
) -> Any:
    """A pool of `tokens`, with its parts sized as SGLang's configurator sizes them."""
    c4_state_dtype, c128_state_dtype = _get_dsv4_compress_state_dtypes()
    arguments = {
        "compression_ratios": list(shape.ratios),
        "kv_source_layers": shape.kv_source_layers,
        "layer_num": len(shape.ratios),
        "full_size": tokens,
        "c4_size": tokens // 4,
        "c128_size": tokens // 128,
        "swa_size": swa_pages * LOGICAL_PAGE_TOKENS,
        "max_num_reqs": NUM_SLOTS,
        "c4_state_pool_size": swa_pages * stock.resolve_compress_state_ring_size(4),
        "c128_state_pool_size": 0,
        "c4_state_dtype": c4_state_dtype,
        "c128_state_dtype": c128_state_dtype,
        "page_size": LOGICAL_PAGE_TOKENS,
        "swa_page_size": LOGICAL_PAGE_TOKENS,
        "dtype": torch.float8_e4m3fn,
        "qk_nope_head_dim": shape.head_dim - 64,
        "qk_rope_head_dim": 64,
        "indexer_head_dim": shape.index_head_dim,
        "device": device,
        "enable_memory_saver": False,
    }
    return pool_class(**arguments | more)


def build_allocator(pool: Any) -> Any:
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator

    if pool.swa_kv_pool is None:  # under encoder replay
        sizes: tuple[int, ...] = (pool.full_size, LOGICAL_PAGE_TOKENS)
        return PagedTokenToKVPoolAllocator(*sizes, pool.dtype, pool.device, pool, need_sort=True)
    sizes = (pool.full_size, pool.swa_size, LOGICAL_PAGE_TOKENS)
    return SWATokenToKVPoolAllocator(*sizes, pool.dtype, pool.device, pool, need_sort=True)


def cache_context(server_args: Any, pool: Any, has_host_tier: bool, **options: Any) -> Any:
    """What SGLang's registry makes a radix cache from. `options` are more of its `params`."""
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

    allocator = build_allocator(pool)
    table = ReqToTokenPool(1, MAX_TOKENS + LOGICAL_PAGE_TOKENS, pool.device, False)
    window = None if pool.swa_kv_pool is None else WINDOW_TOKENS
    kv_storage_of(table, allocator).bind_window_retention(window, None)
    params = CacheInitParams(
        False, table, allocator, LOGICAL_PAGE_TOKENS, sliding_window_size=window, **options
    )
    return SimpleNamespace(
        server_args=server_args,
        params=params,
        is_hybrid_swa=window is not None,
        is_hybrid_ssm=False,
        model_config=None,
        enable_hierarchical_cache=has_host_tier,
        tp_worker=SimpleNamespace(register_hicache_layer_transfer_counter=lambda _: None),
    )


def describe_buffers(pool: Any, draft_pool: Any, metadata: Any) -> Any:
    """The `KVArgs` that a scheduler would hand its connector."""
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

    num_layers, ranks = len(pool.compression_ratios), runtime_context.get_parallel()
    allocator = build_allocator(pool)
    if draft_pool:
        draft_pool.register_mapping(pool.full_to_swa_index_mapping)
    storage = kv_storage_of(
        ReqToTokenPool(NUM_SLOTS, LOGICAL_PAGE_TOKENS, pool.device, False),
        allocator,
        draft_token_to_kv_pool=draft_pool,
        num_hidden_layers=num_layers,
    )
    args = KVArgs()
    args.engine_rank, args.pp_rank, args.system_dp_rank = ranks.tp_rank, ranks.pp_rank, 0
    args.gpu_id, args.ib_device, args.rust_http_port = 0, None, None
    args.prefill_start_layer = args.prefill_swa_start_layer = pool.stage_layer_ids[0]
    args.prefill_end_layer = pool.stage_layer_ids[-1] + 1
    args.page_size, args.kv_cache_dtype_str = LOGICAL_PAGE_TOKENS, "fp8_e4m3"
    args.kv_layout = pd.get_pd_kv_layout(pool)
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = pd.get_kv_transfer_buf_infos(storage)
    args.kv_layer_ids = list(storage.regions(storage.owner).layer_ids)
    args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens = metadata.get_buf_infos()
    pd.setup_state_kv_args(args, storage, draft_pool, num_layers)
    return args


def tokens_of(prompt: Prompt, number: int) -> "array[int]":
    """The tokens after its last whole page are like no other `number`'s."""
    runs, more = prompt
    pages = [np.arange(first, first + count) for first, count in runs] or [np.arange(0)]
    whole = np.repeat(np.concatenate(pages), LOGICAL_PAGE_TOKENS)
    return array("q", np.concatenate((whole, np.full(more, (1 << 50) + number))).tobytes())
