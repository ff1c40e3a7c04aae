"""Digests of a request's cached bytes, one for each entry, computed where the bytes are."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel, get_spec

from sgl_dsv4_pools.compat.checksum import VerifyScheduler
from sgl_dsv4_pools.device.collectives import GlooGroup
from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, pages_before_window
from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES
from sgl_dsv4_pools.pools.registration import as_regions
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.protocol.canary import Digests

DRAFT_ENTRY = "draft_window"  # numbered by stage
_BATCH_BYTES = 4 << 20
_MIXER = 0x2545F4914F6CDD1D
Items = Mapping[str, torch.Tensor]  # ids, by component


def include_draft(scheduler: VerifyScheduler) -> None:
    """A DSpark draft's SWA pages have the target's ids. Call this before the first digest."""
    if (get_spec().speculative_algorithm or "").upper() != "DSPARK":
        return
    if isinstance(draft := scheduler.draft_worker.primary_draft_kv_pool, TokenToKVPool):
        scheduler.token_to_kv_pool_allocator.get_kvcache().draft = draft


def request_items(pool: TokenToKVPool, slots: torch.Tensor, row: int, first_page: int) -> Items:
    """What a transfer of these token slots moves, to a decode that has `first_page` pages."""
    starts = slots[::LOGICAL_PAGE_TOKENS].long()
    items = {"kv": starts[first_page:] // LOGICAL_PAGE_TOKENS}
    first_swa_page = pages_before_window(len(slots))
    if pool.request_window is None:
        window = pool.translate_loc_from_full_to_swa(starts[first_swa_page:])
        items["window"] = window.long() // LOGICAL_PAGE_TOKENS
    else:  # encoder replay: the pages of its ring are sent as decode's SWA pages
        start = first_swa_page * LOGICAL_PAGE_TOKENS
        ids = pool.request_window.page_indices(row, start, len(slots))
        items["window"] = torch.as_tensor(ids).to(slots.device, torch.int64)
    if any(entry.component == "request" for entry in pool.layout.state_entries):
        ids = pool.request_state_transfer_indices(row, len(slots))
        items["request"] = torch.as_tensor(ids).to(slots.device, torch.int64)
    return items


def digests(pool: TokenToKVPool, items: Items) -> Digests:
    """Odd weights, so that no single flipped bit goes unseen."""
    torch.get_device_module(pool.device).synchronize()
    chosen = [
        (entry, rows) for entry, rows in entry_rows(pool) if len(items.get(entry.component, ()))
    ]
    sums = []
    for entry, rows in chosen:
        ids = items[entry.component]
        by_place = torch.arange(1, 2 * len(ids), 2, device=rows.device)
        if entry.name in SHARDED_ENTRIES:
            ids, by_place = pool.shard.local(ids), by_place * pool.shard.owns(ids)
        batches = ids.split(max(_BATCH_BYTES // entry.page_bytes, 1))
        weights = _weights(rows.shape[1], rows.device)
        by_item = torch.cat([rows.index_select(0, some).mul_(weights).sum(1) for some in batches])
        sums.append((by_item * by_place).sum())
    values = torch.stack(sums).tolist() if sums else []
    if pool.shard.world > 1:  # every rank calls, and the shards' sums add up to the whole's
        every = GlooGroup(get_parallel().attn_tp_group.cpu_group).all_gather_json(values)
        values = [
            sum(theirs[at] for theirs in every) if entry.name in SHARDED_ENTRIES else values[at]
            for at, (entry, _) in enumerate(chosen)
        ]
    return {f"{e.name}/{e.layer}": v % (1 << 64) for (e, _), v in zip(chosen, values, strict=True)}


@cache
def entry_rows(pool: Any) -> list[tuple[Entry, torch.Tensor]]:
    infos = {
        "kv": pool.get_contiguous_buf_infos(),
        "request": pool.get_request_state_buf_infos(),
        "window": pool.get_state_buf_infos(),
    }
    entries, device = (
        (*pool.layout.kv_entries, *pool.layout.state_entries),
        torch.device(pool.device),
    )
    named = [
        (entry, region)
        for component, fields in infos.items()
        for entry, region in zip(
            (e for e in entries if e.component == component), as_regions(*fields), strict=True
        )
    ]
    if pool.draft is not None:
        for stage, region in enumerate(as_regions(*pool.draft.get_state_buf_infos())):
            named.append((Entry(DRAFT_ENTRY, stage, region.item_bytes, "window"), region))
    return [(entry, page_rows(region, device).view(torch.int64)) for entry, region in named]


@cache
def _weights(count: int, device: torch.device) -> torch.Tensor:
    mixed = torch.arange(1, count + 1, device=device) * _MIXER
    return (mixed ^ (mixed >> 29)) | 1
