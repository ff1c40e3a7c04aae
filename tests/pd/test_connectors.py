"""Our managers under SGLang's real senders, against stock decode processes."""

from dataclasses import replace
from itertools import chain

import pytest
from support import MTP, V41
from support.connectors import DEVICE, hand_over, on_all

from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.testing.network import free_port

pytestmark = pytest.mark.connectors
only_mooncake = pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
only_tcp = pytest.mark.skipif(DEVICE != "cpu", reason="needs Mooncake over TCP")


def test_scattered_chunks_arrive_with_mtp(cluster):
    prefill, decode = cluster.prefill(flags=MTP), cluster.decode(flags=MTP)
    for chunks in (1, 4):
        request = cluster.request(num_chunks=chunks, last_page_tokens=255)
        assert hand_over([prefill], [decode], request) == [True]
    assert prefill.call("gathered_bytes") > 0

    # The check can fail: this decode believes that other pages were sent.
    on_all([prefill, decode], "open", request := cluster.request())
    prefill.call("send", request)
    assert on_all([prefill, decode], "wait", request.room)[1][1] is None
    assert not decode.call("verify", [replace(request, source=request.source[::-1])])


def test_v41_to_a_wider_decode(cluster):
    prefill = cluster.prefill(shape=V41)
    decodes = [cluster.decode(shape=V41, flags=("--tp-size", "2"), rank=rank) for rank in (0, 1)]
    assert hand_over([prefill], decodes, cluster.request(last_page_tokens=255)) == [True, True]
    assert prefill.call("gathered_bytes") > 0


@pytest.mark.parametrize(
    "cluster", [pytest.param("nixl", marks=pytest.mark.slow), "mooncake"], indirect=True
)
def test_2000_concurrent_handoffs_through_4_mib_lose_no_byte_and_no_slot(cluster):
    shape, rng = ModelShape((4, 128)), cluster.rng
    prefill = cluster.prefill(shape=shape)
    decodes = [cluster.decode(shape=shape, num_pages=8000) for _ in range(3)]
    requests, next_page = [[], [], []], [1, 1, 1]
    for number in range(2000):
        peer, pages = number % 3, rng.randrange(50, 80) if number % 25 == 0 else rng.randrange(1, 9)
        request = cluster.request(pages, rng.randint(1, pages), 1, slot=number % 8 + 1)
        gap_at, first = rng.randint(1, pages), next_page[peer]
        target = [first + page + (page >= gap_at) for page in range(pages)]
        requests[peer].append(
            replace(request, target=target, num_chunks=min(pages, number % 2 + 1))
        )
        next_page[peer] += pages + 1
        on_all([prefill, decodes[peer]], "open", requests[peer][-1])

    prefill.call("send_all", sorted(chain(*requests), key=lambda request: request.room))
    for decode, its_requests in zip(decodes, requests, strict=True):
        for request in its_requests:
            assert [error for _, error in on_all([prefill, decode], "wait", request.room)] == [
                None
            ] * 2
        assert decode.call("verify", its_requests)
    assert prefill.call("staging_is_free")
    assert prefill.call("gathered_bytes") > 100e6


@only_tcp
@only_mooncake
def test_a_scattered_16k_chunk_fails_stock_tcp_and_not_ours_even_without_staging(cluster):
    flash, port = PRESETS["flash"], free_port()
    ours = cluster.prefill(shape=flash, staging_mb=0)
    stock = cluster.prefill(shape=flash, plugin=False, port=port)
    decode = cluster.decode(shape=flash)
    assert hand_over([ours], [decode], cluster.request(64, 64, 64)) == [True]
    (outcome,) = hand_over([stock], [decode], replace(cluster.request(64, 64, 64), port=port))
    assert "Failed to send kv chunk" in outcome


@only_tcp
@only_mooncake
def test_the_custom_memory_pool_branch(cluster):
    variables = {"SGLANG_MOONCAKE_CUSTOM_MEM_POOL": "True"}
    prefill, decode = cluster.prefill(variables=variables), cluster.decode(variables=variables)
    assert hand_over([prefill], [decode], cluster.request(60, 12, 12)) == [True]
    assert 0 < prefill.call("gathered_bytes") < 60 * 95_232
    prefill.call("note_batches")
    assert hand_over([prefill], [decode], cluster.request(60, 1, 1)) == [True]
    assert len(prefill.call("batches")) == 1  # SGLang posts one for each entry


@only_mooncake
@pytest.mark.parametrize("pool", [None, pytest.param("True", marks=only_tcp)])
def test_an_untested_mooncake_gets_its_synchronous_write_and_a_warning(cluster, pool):
    variables = {"SGLANG_MOONCAKE_CUSTOM_MEM_POOL": pool} if pool else {}
    prefill = cluster.prefill(variables=variables | {"TEST_MOONCAKE_RELEASE": "9.9"})
    assert hand_over([prefill], [cluster.decode(variables=variables)], cluster.request()) == [True]
    assert prefill.call("gathered_bytes") == 0
    assert bool(prefill.call("direct_bytes")) is not bool(pool)
    assert "is not a tested release (9.9)" in prefill.log


@only_mooncake
def test_a_failed_batch_is_tried_again_as_often_as_mooncake_would(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    prefill.call("fail_mooncakes_next_tries", 2)
    assert hand_over([prefill], [decode], cluster.request(8, 1, 1)) == [True]
    prefill.call("fail_mooncakes_next_tries", 3)
    assert hand_over([prefill], [decode], cluster.request(8, 1, 1)) != [True]
    assert "Mooncake could not finish the write" in prefill.log


@only_mooncake
def test_a_hisparse_decode_gets_sglangs_path_request_by_request(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    request = cluster.request()
    assert hand_over([prefill], [decode], replace(request, hisparse=True)) == [True]
    assert prefill.call("gathered_bytes") == 0
    assert hand_over([prefill], [decode], cluster.request()) == [True]
    assert prefill.call("gathered_bytes") > 0
