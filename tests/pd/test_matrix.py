"""Mismatched pairs, through real pools and connectors."""

import pytest
from support import MTP, V41
from support.connectors import eventually, hand_over, on_all
from support.matrix import OPTIONS, SHAPE, outcome, start_cell

pytestmark = pytest.mark.connectors
SIDES = ("prefill", "decode")
CELLS = [
    (name, side) for name in OPTIONS for side in SIDES if (name, side) != ("speculation", "decode")
]


def errors(cluster, prefill, decode):
    request = cluster.request(8, 4, 2)
    on_all([prefill, decode], "set_patience", 20)
    on_all([prefill, decode], "open", request)
    prefill.call("send", request)
    return [error for _, error in on_all([prefill, decode], "wait", request.room)]


@pytest.mark.parametrize(("name", "side"), CELLS)
def test_a_mismatch_is_refused_by_name_before_any_byte_moves(cluster, name, side):
    prefill, decode = start_cell(cluster, OPTIONS[name], side)
    for _ in range(2):
        for text in (*errors(cluster, prefill, decode), prefill.log, decode.log):
            assert all(word in text for word in OPTIONS[name].words), text
    assert decode.call("verify", [])
    assert on_all([prefill, decode], "lost_threads") == [[], []]


@pytest.mark.parametrize("cluster", ["nixl"], indirect=True)
def test_stock_delivers_wrong_bytes_for_one(cluster):
    peers = start_cell(cluster, OPTIONS["indexer-format"], "prefill", False, False)
    assert outcome(cluster, *peers) == "Success, wrong bytes"


@pytest.mark.parametrize("name", ["indexer-format", "state-dtype", "online-c128"])
def test_a_stock_decode_is_judged_by_its_sizes_while_others_are_served(cluster, name):
    prefill, odd = start_cell(cluster, OPTIONS[name], "decode", decode_plugin=False)
    good = cluster.decode(shape=SHAPE)
    assert all(OPTIONS[name].words[-1] in error for error in errors(cluster, prefill, odd))
    assert odd.call("verify", [])
    assert hand_over([prefill], [good], cluster.request()) == [True]
    assert prefill.log.count("a decode peer has no plugin") == 1


def test_a_stock_prefill_is_served_or_refused_by_what_it_publishes(cluster):
    prefill, odd = start_cell(cluster, OPTIONS["kv-layout"], "decode", prefill_plugin=False)
    good = cluster.decode(shape=SHAPE, plugin=True)
    # Decode is first, so the stock prefill ignores its first abort.
    odd.call("open", request := cluster.request())
    prefill.call("open", request)
    on_prefill, on_decode = (error for _, error in on_all([prefill, odd], "wait", request.room))
    assert on_prefill
    assert "SGLANG_DSV4_KV_LAYOUT" in on_decode
    for _ in range(2):
        assert hand_over([prefill], [good], cluster.request()) == [True]
    assert good.log.count("a prefill peer has no plugin") == 1


@pytest.mark.parametrize("cluster", ["nixl"], indirect=True)
def test_differing_backends_are_refused(cluster):
    prefill, decode = cluster.prefill(), cluster.decode(plugin=True, backend="mooncake")
    for error in errors(cluster, prefill, decode):
        assert "nixl on prefill, mooncake on decode" in error


def test_a_restarted_prefill_is_checked_again(cluster):
    prefill, decode = start_cell(cluster, OPTIONS["state-dtype"], "prefill")
    assert "state dtype" in errors(cluster, prefill, decode)[1]
    prefill.stop()
    assert eventually(lambda: not decode.call("refused_prefills"))  # a real restart takes longer
    prefill = cluster.prefill(shape=SHAPE)
    assert hand_over([prefill], [decode], cluster.request()) == [True]

    prefill.stop()
    prefill = cluster.prefill(shape=SHAPE, **OPTIONS["indexer-format"].changes)
    prefill.call("device_name")
    decode.call("open", request := cluster.request())  # goes to the old process's port
    assert "has exited" in decode.call("wait", request.room)[1]
    assert "indexer format" in errors(cluster, prefill, decode)[1]


@pytest.mark.parametrize("shape", [SHAPE, V41], ids=["v4", "v41"])
def test_speculation_on_decode_alone_gets_its_live_state_rows(cluster, shape):
    prefill, decode = (
        cluster.prefill(shape=shape),
        cluster.decode(shape=shape, plugin=True, flags=MTP),
    )
    for slot, length in enumerate((3, 9, 14, 127, 128, 131, 205, 256), 1):
        decode.call("soil_draft_window")
        request = cluster.request(slot=slot, last_page_tokens=length)
        on_all([prefill, decode], "open", request)
        prefill.call("send", request)
        assert [error for _, error in on_all([prefill, decode], "wait", request.room)] == [None] * 2
        sent, arrived = on_all([prefill, decode], "live_state", slot, length)
        assert arrived == sent
        assert any(sent) or (shape == V41 and length % 2 == 0)
        assert decode.call("kv_arrived", request)
        assert decode.call("draft_pages_cleared") == [slot]


def test_a_dense_drafts_kv_entries_pair_when_they_are_equal(cluster):
    same, other = ({"TEST_DRAFT_PAGE_BYTES": size} for size in ("1024", "2048"))
    prefill = cluster.prefill(variables=same)
    good, odd = (cluster.decode(plugin=True, variables=variables) for variables in (same, other))
    assert hand_over([prefill], [good], cluster.request()) == [True]
    assert "the draft's KV" in errors(cluster, prefill, odd)[1]
