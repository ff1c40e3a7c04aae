"""Context-parallel prefill, each rank in a process of its own."""

import pytest
from sglang.srt.disaggregation.base.conn import KVPoll
from support.connectors import RELEASE_TIMEOUT, eventually, hand_over, on_all
from support.matrix import SHAPE

pytestmark = pytest.mark.connectors
SHARDED = {"SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER": "1"}


def start(cluster, cp_size, tp_size, sharded, plugin=True):
    common = {"shape": SHAPE, "plugin": plugin}
    flags = ("--tp-size", str(cp_size), "--attn-cp-size", str(cp_size))
    on_prefill, on_decode = (SHARDED, {}) if sharded else ({}, SHARDED)  # decode's is ignored
    on_decode = on_decode | {RELEASE_TIMEOUT: "3"}  # for which a dead shard's pages are held
    prefills = [
        cluster.prefill(flags=flags, rank=rank, variables=on_prefill, **common)
        for rank in range(cp_size)
    ]
    decodes = [
        cluster.decode(flags=("--tp-size", str(tp_size)), rank=rank, variables=on_decode, **common)
        for rank in range(tp_size)
    ]
    return prefills, decodes


@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "replicated"])
@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("cp_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_every_byte_arrives_and_state_comes_from_rank_0(cluster, cp_size, tp_size, sharded):
    prefills, decodes = start(cluster, cp_size, tp_size, sharded)
    on_all(prefills[1:], "scramble_state")
    for request in (
        cluster.request(num_chunks=3, last_page_tokens=77),
        cluster.request(1, 1, 1),  # most shards have no page of this one
    ):
        assert hand_over(prefills, decodes, request) == [True] * tp_size
    gathered = on_all(prefills, "gathered_bytes")
    assert [size > 0 for size in gathered] == [True, *[sharded] * (cp_size - 1)]


@pytest.mark.parametrize("cluster", ["mooncake"], indirect=True)
def test_on_stock_the_second_shard_is_never_asked(cluster):
    prefills, (decode,) = start(cluster, 2, 1, sharded=True, plugin=False)
    prefills[1].call("set_patience", 2)
    on_all([prefills[0], decode], "open", request := cluster.request())
    with pytest.raises(RuntimeError, match=f"still reports {KVPoll.Bootstrapping}"):
        prefills[1].call("open", request)


def test_a_late_shard_delays_success_and_a_dead_one_fails_it(cluster):
    (first, second), (decode,) = start(cluster, 2, 1, sharded=True)

    def first_shard_only():
        request = cluster.request(1, 1, 1)
        on_all([first, second, decode], "open", request)
        first.call("send", request)
        assert first.call("wait", request.room)[1] is None
        assert not eventually(
            lambda: decode.call("poll", request.room) != KVPoll.WaitingForInput, 2.5
        )
        return request

    request = first_shard_only()
    second.call("send", request)
    assert decode.call("wait", request.room)[1] is None
    assert decode.call("verify", [request])

    request = first_shard_only()
    second.stop()
    assert eventually(lambda: decode.call("poll", request.room) == KVPoll.Failed)
    assert eventually(lambda: decode.call("may_reuse_pages", request.room))
