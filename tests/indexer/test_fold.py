"""Without a GPU, the kernels run under Triton's interpreter."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support.connectors import DEVICE

from sgl_dsv4_pools.geometry.indexer_scratch import Fold, plan_fold
from sgl_dsv4_pools.indexer import scorers
from sgl_dsv4_pools.indexer.bank import PlanBank
from sgl_dsv4_pools.indexer.fold import select_keys
from sgl_dsv4_pools.kernels.scores import PAGE_BYTES, Queries, score_pages, scores_reference
from sgl_dsv4_pools.kernels.top_k import Selection, slots_reference, top_k_reference
from sgl_dsv4_pools.testing.rigs.indexer import fill_keys, random_queries, selects_the_top

ROUTES = ("two-level", "whole-span", "streaming")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fold_for(route, k, rows, keys, tile):
    tiles = -(-keys // tile)
    if route == "streaming":
        return Fold(route, k, rows, tile, tile, 4)
    return Fold("two-level", k, rows, keys if route == "whole-span" else tile, tile, tiles)


def batch(lengths, group=1, first_page=0):
    """Rows with scattered pages, the last `first_page` rows into a pool."""
    requests, width = len(lengths) // group, -(-max(lengths) // 64)
    pages = torch.empty(
        (first_page + requests * width, PAGE_BYTES), dtype=torch.uint8, device=DEVICE
    )
    fill_keys(pages[first_page:])
    table = first_page + torch.randperm(requests * width, device=DEVICE).view(requests, width)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    table = table.int().repeat_interleave(group, 0)
    return Queries(*random_queries(len(lengths), DEVICE), lengths, table, group), pages


def outputs(rows, k):
    return Selection(*torch.full((2, rows, k), 7, dtype=torch.int32, device=DEVICE))


@pytest.mark.parametrize("group", [1, 2, 3, 4, 6])
def test_scores_match_the_reference_up_to_each_rows_length(group):
    lengths = [first + row for first in (0, 62, 190) for row in range(group)]
    queries, pages = batch(lengths, group)
    wanted = scores_reference(queries, pages)
    for first_key in (0, 64):
        out = torch.full_like(wanted[:, first_key:], torch.nan).contiguous()
        score_pages(queries, pages, first_key, out)
        seen = torch.arange(first_key, wanted.shape[1], device=DEVICE) < queries.lengths[:, None]
        torch.testing.assert_close(out[seen], wanted[:, first_key:][seen], rtol=0, atol=0.25)


SCORES = {
    "normal": lambda shape: torch.randn(shape),
    "ties": lambda shape: torch.randint(-3, 3, shape).float(),
    "signed-zeros": lambda shape: torch.randn(shape) * 0,
    "any-magnitude": lambda shape: torch.randn(shape) * 10 ** (torch.rand(shape) * 70 - 35),
    "rising": lambda shape: torch.arange(shape[1]).float().expand(shape).contiguous(),
}


@pytest.mark.parametrize(
    ("route", "kind"),
    [
        (route, kind)
        for route in ROUTES
        for kind in SCORES
        if DEVICE == "cuda" or route == "streaming" or kind == "ties"
    ],
)
def test_selection_is_exact_and_ties_go_to_the_earlier_key(route, kind):
    k, tile, keys = 512, 8192, 16448
    lengths = [0, 1, k - 1, k, k + 1, 4096, 4097, tile, tile + 1, tile + 4105, keys]
    scores = SCORES[kind]((len(lengths), keys)).to(DEVICE)
    table = torch.randperm(len(lengths) * keys // 64).view(len(lengths), -1).int().to(DEVICE)
    # Any scorer will do: this one has no keys, and finds its rows in `weights`.
    queries = Queries(scores, scores, torch.tensor(lengths).int().to(DEVICE), table)

    def scorer(some, pages, span, spare):
        return some.weights[:, span.start : span.stop].contiguous()

    out = outputs(len(lengths), k)
    select_keys(fold_for(route, k, 4, keys, tile), scorer, queries, scores, out)
    wanted = top_k_reference(scores, queries.lengths, k)
    assert torch.equal(out.keys, wanted)
    assert torch.equal(out.slots, slots_reference(wanted, table))


@pytest.mark.parametrize("route", ROUTES)
def test_scorer_and_fold_together_on_a_ragged_verify_batch(route):
    queries, pages = batch([n + row for n in (10, 126, 317) for row in range(4)], group=4)
    fold, out = fold_for(route, 32, 8, 320, 128), outputs(12, 32)
    scratch = torch.full((fold.scratch_bytes // 4,), -1, dtype=torch.int32, device=DEVICE)
    select_keys(fold, scorers.triton_paged, queries, pages, out, scratch)
    assert selects_the_top(queries, pages, out.slots)
    assert not selects_the_top(queries, pages, out.slots.roll(1, 0))


def test_the_bank_gives_the_smallest_plan_that_covers_and_starts_with_257_requests():
    bank = PlanBank([1, 4], 257, 1 << 18, 512, 16 << 20, torch.device("cpu"))
    assert [bank.choose(n, 4).capacity for n in (1, 3, 17, 29, 257)] == [1, 4, 28, 64, 256]
    assert bank.choose(257, 1).capacity == 257
    assert bank.choose(1, 2) is None
    assert bank.scratch.nbytes <= 16 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 1024])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("scorer", ["triton_paged", "deep_gemm_paged", "deep_gemm_dense"])
def test_long_rows_in_pages_past_2_gib(scorer, route, k):
    if scorer != "triton_paged":
        pytest.importorskip("deep_gemm")
    lengths = [1, 63, 64, 65, k, k + 1, 32767, 32768, 32769, 65536, 262143, 262144]
    group = len(lengths) if scorer == "deep_gemm_dense" else 4 if scorer == "triton_paged" else 1
    queries, pages = batch(lengths, group, first_page=(1 << 31) // PAGE_BYTES + 1)
    out = outputs(len(lengths), k)
    select_keys(
        fold_for(route, k, 12, 262144, 32768), getattr(scorers, scorer), queries, pages, out
    )
    assert selects_the_top(queries, pages, out.slots)


@pytest.mark.gpu
@pytest.mark.parametrize("cap_mib", [4, 64])
def test_a_graph_follows_new_lengths_and_pages_and_allocates_nothing(cap_mib):
    queries, pages = batch([100_000 + row for _ in range(6) for row in range(4)], group=4)
    keys = queries.page_table.shape[1] * 64
    bank = PlanBank([4], 4, keys, 512, cap_mib << 20, pages.device)  # too small: it splits
    out, plan = outputs(24, 512), bank.choose(6, 4)
    assert plan.fold == plan_fold(16, keys, 512, cap_mib << 20, group=4)

    def run():
        select_keys(plan.fold, scorers.triton_paged, queries, pages, out, bank.scratch)

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = allocations()
        run()
        assert allocations() == before
    for firsts in ([0, 5, 600, 40_000, 99_000, 64], [70_000, 3, 32_766, 1, 9, 100_000]):
        queries.lengths.copy_((torch.tensor(firsts)[:, None] + torch.arange(4)).flatten())
        queries.page_table.copy_(queries.page_table.roll(4, 0).flip(1))
        before = allocations()
        graph.replay()
        assert allocations() == before
        assert selects_the_top(queries, pages, out.slots)


def test_deep_gemms_dense_scorer_is_told_its_options_by_name(monkeypatch):
    def in_another_order(q, kv, weights, ks, ke, max_seqlen_k=0, clean_logits=True):
        return max_seqlen_k, clean_logits

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_mqa_logits=in_another_order))
    queries = Queries(None, None, torch.tensor([100]), torch.tensor([[1, 0]]))
    pages = torch.zeros(2, 8448, dtype=torch.uint8)
    assert scorers.deep_gemm_dense(queries, pages, range(128), None) == (128, False)
