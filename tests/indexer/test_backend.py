"""Through SGLang's own `forward_c4_indexer`, with its metadata classes and real pools."""

import pytest
import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from support.connectors import DEVICE

from sgl_dsv4_pools.compat import api_check
from sgl_dsv4_pools.config.features import INDEXER
from sgl_dsv4_pools.indexer import backend as ours
from sgl_dsv4_pools.indexer.hooks import OURS
from sgl_dsv4_pools.testing.rigs.indexer import StubBackend, hook_forward
from sgl_dsv4_pools.testing.rigs.runtime import publish_settings

EXTEND, DECODE, VERIFY = ForwardMode.EXTEND, ForwardMode.DECODE, ForwardMode.TARGET_VERIFY
MIB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def hooked():
    api_check.require_api([INDEXER], "1.0.1")
    hook_forward()


@pytest.fixture(autouse=True)
def routes(monkeypatch):
    """The routes that our indexer took."""
    publish_settings(DEVICE)
    torch.manual_seed(0)
    if DEVICE == "cpu":
        monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
    taken, select_keys = [], ours.select_keys

    def spy(fold, scorer, queries, *args, **kwargs):
        taken.append(f"{fold.route} {getattr(scorer, '__name__', 'pairs')} {queries.group}")
        select_keys(fold, scorer, queries, *args, **kwargs)

    monkeypatch.setattr(ours, "select_keys", spy)
    monkeypatch.setattr(ours.scorers, "prefers_pairs", lambda _: False)
    return taken


def selection(backend, cap_bytes):
    backend.use_ours(cap_bytes)
    backend.build_metadata()
    backend.slots.fill_(7)
    backend.run_layer()
    parts = (part for part in (backend.slots, backend.keys) if part is not None)
    return torch.stack([part.sort().values for part in parts])


def assert_same_with_the_flag_on(backend, cap_bytes, least_shared):
    off, on = selection(backend, None), selection(backend, cap_bytes)
    assert backend.is_right()
    assert torch.equal(off == -1, on == -1)
    found = off.gather(-1, torch.searchsorted(off, on).clamp(max=off.shape[-1] - 1)) == on
    assert found.float().mean() >= least_shared  # the rest tie within rounding


@pytest.mark.skipif(DEVICE == "cuda", reason="SGLang's torch scorer is for CPUs")
@pytest.mark.parametrize(
    ("mode", "new", "route"),
    [
        (VERIFY, 4, "two-level triton_paged 4"),
        (DECODE, 1, "two-level triton_paged 1"),
        (EXTEND, 3, "two-level triton_paged 1"),
    ],
)
def test_small_batches(routes, monkeypatch, mode, new, route):
    backend = StubBackend(DEVICE, 3, 1100, 2048, k=64, verify_rows=4)
    backend.set_batch(mode, [1100, 20, 515], [new] * 3)
    selection(backend, 4 * MIB)
    assert routes == []  # the full scores fit
    monkeypatch.setattr(ours, "full_scores_bytes", lambda *_: 1 << 40)
    assert_same_with_the_flag_on(backend, 4 * MIB, 0.98)
    assert routes == [route]


def test_a_bank_is_made_only_for_what_the_server_runs():
    backend = StubBackend(DEVICE, 257, 256, 1 << 15)
    backend.use_ours(256 * MIB)
    assert getattr(backend, OURS).bank.scratch.numel() == 0
    backend.speculative_num_draft_tokens = 4
    backend.use_ours(16 * MIB)
    assert getattr(backend, OURS).bank.choose(257, 4).capacity == 256
    publish_settings(DEVICE, ["--disaggregation-mode", "prefill"])
    backend.use_ours(16 * MIB)
    assert getattr(backend, OURS).bank.scratch.numel() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 1024])
@pytest.mark.parametrize(
    ("mode", "seq_lens", "new", "cap_mib", "taken"),
    [
        (EXTEND, [4000], [4000], 256, []),
        (EXTEND, [163840], [8192], 256, ["rows deep_gemm_dense 1"]),
        (EXTEND, [1 << 20], [8192], 256, ["two-level deep_gemm_dense 1"]),
        (EXTEND, [300001], [700], 16, ["streaming deep_gemm_dense 1"]),
        (
            EXTEND,
            [9, 400000, 3000, 200000],
            [9, 1000, 3000, 30],
            256,
            [
                f"rows {name} 1"
                for name in ("triton_paged", *["deep_gemm_dense"] * 2, "triton_paged")
            ],
        ),
        (VERIFY, [4, 2050, 131073, 1 << 20], [4] * 4, 256, ["rows triton_paged 4"]),
        (VERIFY, [4, 2050, 131073, 1 << 20], [4] * 4, 4, ["two-level triton_paged 4"]),
        (VERIFY, [*range(4, 26000, 100)], [4] * 260, 256, ["rows triton_paged 4"]),
        (DECODE, [*range(4, 26000, 100)], [1] * 260, 256, ["rows triton_paged 1"]),
        (DECODE, [9000] * 8, [1] * 8, 256, []),
    ],
)
def test_the_flag_changes_no_selection(routes, mode, seq_lens, new, cap_mib, taken, k):
    pytest.importorskip("deep_gemm")
    backend = StubBackend(DEVICE, len(new), max(seq_lens), 1 << 20, k=k, verify_rows=4)
    backend.set_batch(mode, seq_lens, new)
    assert_same_with_the_flag_on(backend, cap_mib * MIB, 0.9999)
    assert routes == taken


@pytest.mark.gpu
def test_pairs_on_a_batch_with_no_key_yet_as_at_graph_capture(routes, monkeypatch):
    pytest.importorskip("deep_gemm")
    monkeypatch.setattr(ours.scorers, "prefers_pairs", lambda _: True)
    backend = StubBackend(DEVICE, 32, 256, 1 << 17, verify_rows=2)
    backend.set_batch(VERIFY, [3] * 32, [2] * 32)
    assert (selection(backend, 256 * MIB) == -1).all()
    assert routes == ["rows pairs 2"]


@pytest.mark.gpu
@pytest.mark.parametrize("pairs", [False, True])
def test_a_captured_verify_step_follows_new_lengths_and_pages(routes, monkeypatch, pairs):
    pytest.importorskip("deep_gemm")
    monkeypatch.setattr(ours.scorers, "prefers_pairs", lambda _: pairs)
    backend = StubBackend(DEVICE, 9, 300000, 1 << 20, verify_rows=4)
    backend.set_batch(VERIFY, [4, 5, 257, 1025, 2050, 2052, 70001, 131073, 300000], [4] * 9)
    assert_same_with_the_flag_on(backend, 256 * MIB, 0.9999)
    assert routes == [f"rows {'pairs' if pairs else 'triton_paged'} 4"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        backend.build_metadata()
        backend.run_layer()
    for _ in range(3):
        firsts = torch.randint(1, 299990, (9, 1)) >> torch.randint(10, (9, 1))
        backend.row_tokens.copy_((firsts + torch.arange(1, 5)).flatten())
        backend.scatter_pages()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        graph.replay()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        assert backend.is_right(samples=36)
        table = backend.forward_metadata.indexer_metadata.page_table
        assert torch.equal(table[::4], backend.req_to_token[:, ::256] // 256)
