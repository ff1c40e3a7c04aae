import pytest
import torch
from support.connectors import DEVICE

from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.kernels import shard_fetch, shard_select
from sgl_dsv4_pools.kernels.shard_select import TopKIndices
from sgl_dsv4_pools.kernels.top_k import slots_reference, top_k_reference

K, WORLD = 32, 3


@pytest.fixture(autouse=True)
def on_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


def addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors])


def test_a_ranks_own_pages_past_one_block_of_columns():
    table = torch.stack([1 + torch.randperm(1100) for _ in range(4)]).int()
    lengths = torch.tensor([0, 64, 129, 1100 * 64 - 3], dtype=torch.int32)
    for shard in (PageShard(rank, WORLD) for rank in range(WORLD)):
        expected = shard_select.own_pages_reference(table, lengths, shard)
        assert all(map(torch.equal, shard_select.own_pages(table, lengths, shard), expected))


@pytest.mark.parametrize("levels", [3, 1 << 20])
@pytest.mark.parametrize("as_scores", [True, False])
def test_merged_candidates_are_the_top_k_of_all_keys_ties_included(levels, as_scores):
    table = torch.stack([1 + torch.randperm(7) for _ in range(4)]).int()
    lengths = torch.tensor([0, 5, 200, 448], dtype=torch.int32)
    scores, barriers = torch.randint(levels, (4, 448)).float(), torch.tensor([5])
    outboxes, candidates = torch.zeros((WORLD, 2, 4, K), dtype=torch.int64), []
    for rank in range(WORLD):
        own = shard_select.own_pages_reference(table, lengths, PageShard(rank, WORLD))
        local = scores.gather(1, slots_reference(torch.arange(448).repeat(4, 1), own.columns))
        keys = top_k_reference(local, own.lengths, K)
        ranks = local.gather(1, keys.clamp(min=0).long()).view(torch.int32)
        values = local if as_scores else ranks
        shard_select.write_candidates(
            values, keys, own.columns, outboxes[rank], barriers.data_ptr()
        )
        candidates.append(
            shard_select.candidates_reference(ranks, slots_reference(keys, own.columns))
        )
    assert torch.equal(outboxes[:, 1], torch.stack(candidates))
    barriers += 1
    merged = TopKIndices(*torch.zeros((2, 4, K), dtype=torch.int32))
    shard_select.merge_candidates(addresses(outboxes), 4 * K, barriers.data_ptr(), table, merged)
    wanted = shard_select.merge_candidates_reference(torch.stack(candidates), table)
    assert all(map(torch.equal, merged, wanted))
    assert torch.equal(merged.slots, slots_reference(top_k_reference(scores, lengths, K), table))


@pytest.mark.parametrize(("widths", "group"), [((576, 8), 3), ((528, 0), 1)])
def test_fetched_records_and_pages(widths, group):
    pools = list(torch.randint(256, (WORLD, 4, 64 * sum(widths) + 64), dtype=torch.uint8))
    table = torch.stack([1 + torch.randperm(9)[:2] for _ in range(2)]).repeat_interleave(3, 0)
    keys = top_k_reference(torch.rand(6, 128), torch.tensor([126, 127, 128, 3, 4, 5]), K)
    slots = slots_reference(keys, table).int()
    top_k = TopKIndices(keys.masked_fill(keys < 0, shard_select.NO_KEY), slots)
    slab, expected = torch.zeros((2, 3, pools[0].shape[1]), dtype=torch.uint8)
    places = torch.empty_like(slots)
    shard_fetch.fetch_records(addresses(pools), widths, top_k, group, slab, places)
    wanted = shard_fetch.fetch_records_reference(pools, widths, slots, group, expected)
    assert torch.equal(places, wanted)
    assert torch.equal(slab, expected)
    pages = torch.tensor([9, 1, 5])
    shard_fetch.fetch_pages(addresses(pools), pages, slab)
    assert torch.equal(slab, shard_fetch.fetch_pages_reference(pools, pages))
