"""What this test model changes in a server, with the plugin or without. No kernel is replaced."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.testing.patching import patch_on_import
from sgl_dsv4_pools.testing.real.setup import (
    READ_BYTES,
    SPOIL_FILE_VARIABLE,
    TIME_PREFILL_VARIABLE,
    UNREAD_BYTES,
)


def install() -> None:
    patches = {
        "sglang.srt.layers.attention.dsv4.indexer": _order_selected_keys,
        "sglang.srt.layers.attention.dsv4.v41_indexer": _order_v41_selected_keys,
        "sglang.srt.managers.scheduler": _let_ranks_share_gpus,
    }
    if SPOIL_FILE_VARIABLE in os.environ:
        patches["sglang.srt.model_executor.model_runner"] = _spoil_before_each_step
    elif TIME_PREFILL_VARIABLE in os.environ:
        patches["sglang.srt.model_executor.model_runner"] = _time_each_prefill
    patch_on_import(patches)


def _time_each_prefill(model_runner: Any) -> None:
    import torch

    forward = model_runner.ModelRunner.forward

    @functools.wraps(forward)
    def timed(runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not batch.forward_mode.is_extend():
            return forward(runner, batch, *args, **kwargs)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = forward(runner, batch, *args, **kwargs)
        end.record()
        end.synchronize()
        print(f"prefill took {start.elapsed_time(end):.3f} ms", flush=True)
        return result

    model_runner.ModelRunner.forward = timed


def _order_selected_keys(indexer: Any) -> None:
    """SGLang's top-k returns keys in any order, and attention's last bits follow that order.

    They are put in order of position: their slots depend on where the pages happen to lie.
    """
    import torch

    select = indexer.C4Indexer.forward

    @functools.wraps(select)
    def select_in_order(layer: Any, *args: Any, **kwargs: Any) -> None:
        core = kwargs["attn_backend"].forward_metadata.core_metadata
        slots, wanted = core.c4_sparse_page_indices, core.c4_sparse_raw_indices
        keys = core.c4_sparse_raw_indices = torch.full_like(slots, -1) if wanted is None else wanted
        try:
            select(layer, *args, **kwargs)
        finally:
            core.c4_sparse_raw_indices = wanted
        _sort_by_position(keys, slots)

    indexer.C4Indexer.forward = select_in_order


def _order_v41_selected_keys(indexers: Any) -> None:
    """As for V4, in prefill. In decode SGLang has two top-k kernels, and one already repeats.

    The other, DeepSelect, breaks ties in any way, so it is declared unsupported.
    """
    from sglang.srt.layers.attention.dsv4.v41_indexer.dense_blocks import DenseBlocksBackend

    def in_order(select: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(select)
        def select_in_order(indexer: Any, inputs: Any, *args: Any) -> Any:
            candidates = select(indexer, inputs, *args)
            _sort_by_position(inputs.out_raw_indices, inputs.out_page_indices)
            return candidates

        return select_in_order

    indexers.FullTopKIndexer.topk_prefill = in_order(indexers.FullTopKIndexer.topk_prefill)
    DenseBlocksBackend.publish_prefill = in_order(DenseBlocksBackend.publish_prefill)
    DenseBlocksBackend.consume_prefill = in_order(DenseBlocksBackend.consume_prefill)
    indexers.full_topk.is_deep_select_supported = lambda: False


def _sort_by_position(keys: Any, slots: Any | None) -> None:
    """In place, with the padding of -1 last. Sparse prefill has no slots."""
    is_padding = (keys if slots is None else slots) < 0
    order = keys.masked_fill(is_padding, 1 << 30).argsort(dim=-1, stable=True)
    keys.copy_(keys.gather(-1, order))
    if slots is not None:
        slots.copy_(slots.gather(-1, order))


def _let_ranks_share_gpus(scheduler: Any) -> None:
    """NCCL takes two ranks on one GPU if each seems to be on a host of its own."""
    import torch

    run = scheduler.run_scheduler_process

    @functools.wraps(run)
    def run_on_a_gpu_that_exists(
        server: Any, ports: Any, gpu: int, *args: Any, **kwargs: Any
    ) -> None:
        gpus = torch.cuda.device_count()
        if server.tp_size * server.pp_size > gpus * server.nnodes:
            os.environ |= {"NCCL_HOSTID": f"rank-{gpu}", "NCCL_IB_DISABLE": "1"}
            gpu %= gpus
        run(server, ports, gpu, *args, **kwargs)

    scheduler.run_scheduler_process = run_on_a_gpu_that_exists


def _spoil_before_each_step(model_runner: Any) -> None:
    """Shows that the comparison can fail. Clearing each byte's lowest bit makes no NaN."""
    forward = model_runner.ModelRunner.forward
    pools: dict[int, Any] = {}  # the model's and its draft's

    @functools.wraps(forward)
    def spoil_and_forward(runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        name = Path(os.environ[SPOIL_FILE_VARIABLE]).read_text().strip()
        pools[id(runner)] = pool = runner.token_to_kv_pool
        if name in (UNREAD_BYTES, READ_BYTES):
            if batch.forward_mode.is_extend_without_speculative() and not runner.is_draft_worker:
                _spoil_hits(runner, batch, pools.values(), name)
        elif name and name.startswith("draft_") == runner.is_draft_worker:
            wanted = name.removeprefix("draft_")
            next(rows for entry, rows in _entries(pool) if entry.name == wanted).bitwise_and_(0xFE)
        return forward(runner, batch, *args, **kwargs)

    model_runner.ModelRunner.forward = spoil_and_forward


def _spoil_hits(runner: Any, batch: Any, pools: Iterable[Any], part: str) -> None:
    """In the SWA page at which each prefix ends. A byte of 0xFF makes a NaN in every format."""
    from sgl_dsv4_pools.pools.token_pool import layout_of

    has_prefix = batch.extend_prefix_lens > 0
    requests, ends = batch.req_pool_indices[has_prefix], batch.extend_prefix_lens[has_prefix]
    slots = runner.req_to_token_pool.req_to_token[requests, ends - 1].long()
    pages = runner.token_to_kv_pool.translate_loc_from_full_to_swa(slots) // LOGICAL_PAGE_TOKENS
    for pool in pools:
        for entry, rows in _entries(pool):
            if entry.component == "window":
                start = layout_of(pool).unread_bytes(entry)
                if part == UNREAD_BYTES:
                    rows[pages, :start] = 0xFF
                else:
                    rows[pages, start:] &= 0xFE


def _entries(pool: Any) -> list[tuple[Entry, Any]]:
    """Each with its rows of pages."""
    import torch

    from sgl_dsv4_pools.device.tensors import page_rows
    from sgl_dsv4_pools.pools.registration import as_regions
    from sgl_dsv4_pools.pools.token_pool import layout_of

    layout = layout_of(pool)
    infos = (
        pool.get_contiguous_buf_infos,
        pool.get_state_buf_infos,
        pool.get_request_state_buf_infos,
    )
    regions = (region for info in infos for region in as_regions(*info()))
    entries = zip((*layout.kv_entries, *layout.state_entries), regions, strict=False)
    return [(entry, page_rows(region, torch.device(pool.device))) for entry, region in entries]
