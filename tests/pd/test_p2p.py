"""Copying into decode's pool. On a CPU, memory files stand in for CUDA's handles."""

from dataclasses import replace

import pytest
from support import MTP, V41
from support.connectors import eventually, hand_over, on_all
from support.servers import DSPARK

from sgl_dsv4_pools.protocol.offers import FABRIC

pytestmark = pytest.mark.connectors


@pytest.fixture
def cluster(cluster):
    cluster.spec = replace(cluster.spec, mapped=True)
    return cluster


def sent(prefill):
    return [prefill.call(f"{path}_bytes") > 0 for path in ("mapped", "gathered")]


def test_kv_and_state_go_page_to_page_under_the_rule_of_reuse_until_decode_dies(cluster):
    prefill, decode = cluster.prefill(flags=MTP), cluster.decode(plugin=True, flags=MTP)
    prefill.call("note_batches")
    for chunks in (1, 3):
        request = cluster.request(num_chunks=chunks, last_page_tokens=255)
        assert hand_over([prefill], [decode], request) == [True]
    assert (sent(prefill), prefill.call("batches")) == ([True, False], [])

    on_all([prefill, decode], "open", request := cluster.request())
    prefill.call("stall_next_write")
    prefill.call("send", request)
    assert prefill.call("wait_until_stalled")
    decode.call("abort", request.room)
    assert not eventually(lambda: decode.call("may_reuse_pages", request.room), within_s=2)
    prefill.call("resume_write")
    assert eventually(lambda: decode.call("may_reuse_pages", request.room))
    assert decode.call("stays_clear", 0.5)

    assert prefill.call("pools_mapped") == 1
    decode.stop()
    assert eventually(lambda: prefill.call("pools_mapped") == 0, within_s=5)
    assert hand_over([prefill], [cluster.decode(flags=MTP)], cluster.request()) == [True]
    assert sent(prefill) == [True, True]


def test_dsparks_state_arrives_beside_mapped_pages(cluster):
    """It has a row of 8 bytes, and here SWA pages of another size than the target's."""
    cluster.spec = replace(
        cluster.spec,
        shape=V41,
        flags=[DSPARK, "--speculative-num-draft-tokens=6"],
        variables={"SGLANG_DSV4_KV_LAYOUT": "v41"},
    )
    prefill, decode = cluster.prefill(), cluster.decode(plugin=True)
    assert hand_over([prefill], [decode], cluster.request(last_page_tokens=255)) == [True]
    assert sent(prefill) == [True, False]
    assert "not mapping" not in prefill.log
    stock = cluster.decode()
    assert hand_over([prefill], [stock], cluster.request(last_page_tokens=255)) == [True]
    assert sent(prefill) == [True, True]


@pytest.mark.parametrize(
    ("changes", "logged"),
    [
        ({"handles": True}, "not mapping decode rank"),
        pytest.param({"nonce": bytes(16)}, "did not come back", marks=pytest.mark.slow),
        pytest.param({"machine": bytes(16)}, "", marks=pytest.mark.slow),
        pytest.param({"kind": FABRIC}, "", marks=pytest.mark.slow),
    ],
    ids=["bad handles", "lost bytes", "another machine", "fabric unasked"],
)
def test_a_pool_that_cannot_be_mapped_gets_the_gather(cluster, changes, logged):
    prefill, decode = cluster.prefill(), cluster.decode(plugin=True)
    decode.call("change_offer", changes)
    for _ in range(2):
        assert hand_over([prefill], [decode], cluster.request(last_page_tokens=9)) == [True]
    assert (sent(prefill), prefill.call("pools_mapped")) == ([False, True], 0)
    assert logged in prefill.log
    assert prefill.log.count("not mapping") == bool(logged)


@pytest.mark.gpu
def test_the_steps_that_map_a_fabric_handle_map_local_memory():
    from contextlib import ExitStack

    import torch
    from cuda.bindings import driver

    from sgl_dsv4_pools.device import ipc
    from sgl_dsv4_pools.device.tensors import page_rows
    from sgl_dsv4_pools.geometry.regions import Region

    device, size, kind = torch.ones(1, device="cuda").device, 2 << 20, driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    with ExitStack() as undo:
        first = ipc.map_physical(undo, *ipc.call("cuMemCreate", size, kind, 0), size)
        second = ipc.map_physical(undo, *ipc.call("cuMemRetainAllocationHandle", first), size)
        page_rows(Region(first, size, size), device).fill_(7)
        assert (page_rows(Region(second, size, size), device) == 7).all()
        assert ipc.allocation_at(second + 5) == (second, size)
