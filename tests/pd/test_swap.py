"""A retracted request's way to host memory and back, as the ranks of a TP group make it."""

import multiprocessing
import os

import pytest
import torch
from support.connectors import DEVICE, eventually

from sgl_dsv4_pools.device.host_memory import create_file, open_file
from sgl_dsv4_pools.device.ranks import Ranks
from sgl_dsv4_pools.geometry.sharding import WHOLE, PageShard
from sgl_dsv4_pools.pd.decode import arena as arenas
from sgl_dsv4_pools.pd.decode.arena import Arena, Extents, share_arena
from sgl_dsv4_pools.pd.decode.swap import Buffers, Holding, RequestRows, Swap

MIB, PAGES, WORLD = 1 << 20, 24, 2
CPU = torch.device("cpu")


def random_rows(seed, widths=(37440, 1728, 16)):
    generator = torch.Generator().manual_seed(seed)
    shapes = ((PAGES, width) for width in widths)
    return [
        torch.randint(256, s, dtype=torch.uint8, generator=generator).to(DEVICE) for s in shapes
    ]


@pytest.mark.parametrize("holding", Holding)
def test_every_rank_gets_its_own_bytes_back_in_other_pages(holding):
    arena = share_arena(Ranks(), [0], 4 * MIB, torch.device(DEVICE))
    assert arena.why_not_ready(arena.size) is None
    old, new = ([torch.tensor(ids, device=DEVICE)] for ids in ([3, 4, 9, 2, 11], [7, 1, 8, 6, 10]))
    is_sharded = holding is Holding.SHARDED
    shards = [PageShard(rank, WORLD) if is_sharded else WHOLE for rank in range(WORLD)]
    contents = [random_rows(rank if holding is Holding.APART else 0) for rank in range(WORLD)]
    ranks = [[torch.zeros_like(rows) for rows in each] for each in contents]
    swaps = []
    for rank, (shard, buffers, content) in enumerate(zip(shards, ranks, contents, strict=True)):
        owned = old[0][shard.owns(old[0])]
        for rows, whole in zip(buffers, content, strict=True):
            rows[shard.local(owned)] = whole[owned]
        swaps.append(Swap([Buffers(buffers, holding, 0)], arena.bytes, rank, WORLD, shard))
        swaps[-1].copy(old, 1280, to_host=True)
    for swap, shard, buffers, content in zip(swaps, shards, ranks, contents, strict=True):
        for rows in buffers:
            rows.zero_()
        swap.copy(new, 1280, to_host=False)
        is_owned = shard.owns(new[0])
        for rows, whole in zip(buffers, content, strict=True):
            expected = torch.zeros_like(rows)
            expected[shard.local(new[0][is_owned])] = whole[old[0][is_owned]]
            assert torch.equal(rows, expected)
    assert not arena.bytes[:1280].any()
    assert not arena.bytes[1280 + swaps[0].size_bytes([5]) :].any()


def test_a_row_that_is_too_narrow_for_the_kernel_follows_its_request_to_another_slot():
    (marks,) = random_rows(0, widths=[8])
    groups, before = [Buffers([marks], Holding.APART, 1)], marks.clone()
    with pytest.raises(ValueError, match="aligned"):
        Swap(groups, torch.zeros(MIB, dtype=torch.uint8))
    old, new = ([None, torch.tensor([slot], device=DEVICE)] for slot in (3, 5))
    saved = RequestRows(groups).save(old)
    marks.zero_()
    RequestRows(groups).restore(new, saved)
    assert torch.equal(marks[5], before[3])
    assert not marks[3].any()


def test_freed_room_is_used_again():
    extents = Extents()
    for size in (10, 20, 30):
        extents.take(extents.find(size))
    extents.free(range(10, 30))
    assert (extents.find(20), extents.find(21), extents.end) == (range(10, 30), range(60, 81), 60)


def test_the_scheduler_does_not_wait_for_much_memory():
    arena = share_arena(Ranks(), [0], 256 * MIB, CPU)
    assert "not ready" in arena.why_not_ready(200 * MIB)
    assert eventually(lambda: arena.why_not_ready(200 * MIB) is None)


def keep_until_told(handle, pipe):
    arena = Arena(2 * MIB, open_file(handle), CPU)
    arena.extents.take(extent := range(MIB))
    pipe.send(arena.why_not_ready(MIB))
    pipe.recv()
    arena.extents.free(extent)
    pipe.recv()


@pytest.mark.skipif(DEVICE == "cuda", reason="forks")
def test_unused_memory_goes_back_once_no_rank_has_it_pinned(monkeypatch, cleanup):
    monkeypatch.setattr(arenas, "KEEP_S", 0.2)
    handle, (ours, theirs) = create_file(), multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(
        target=keep_until_told, args=(handle, theirs)
    )
    other.start()
    cleanup.callback(other.kill)
    arena = Arena(2 * MIB, open_file(handle), CPU)
    assert (ours.recv(), arena.why_not_ready(MIB)) == (None, None)
    assert eventually(lambda: not arena.ready_bytes)
    assert not eventually(lambda: not os.fstat(handle.descriptor).st_blocks, within_s=0.5)
    ours.send("free")
    assert eventually(lambda: not os.fstat(handle.descriptor).st_blocks)
