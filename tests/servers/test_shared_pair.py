"""A TP2 prefill with a host tier and a TP1 decode, each loading its own copy of a checkpoint."""

from contextlib import ExitStack

import pytest
from support.connectors import eventually
from support.servers import (
    TWO_RANKS,
    assert_answers_as_cold,
    check_live,
    checkpoint,
    is_ready,
    serving,
    start,
    update_weights,
    weights_of,
)
from support.surface import missing_metrics

from sgl_dsv4_pools.testing.pair import generate_body
from sgl_dsv4_pools.testing.process import RunFailed

pytestmark = pytest.mark.servers
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-size=1", "--max-total-tokens=4096"]
HOST_TIER += ["--swa-full-tokens-ratio=0.9"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    prefill = [*serving(folder / "here", 0), *HOST_TIER, TWO_RANKS, "--tp-size=2"]
    with ExitStack() as cleanup:
        yield start(cleanup, folder, "mooncake", prefill, serving(folder / "there", 0))


def test_host_hits_from_two_ranks_answer_as_cold(pair, cold):
    assert_answers_as_cold(pair, cold)
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0
    assert "shared by 2 ranks" in pair.prefill.log


def test_the_released_metrics_are_served(pair):
    assert missing_metrics(pair.prefill.request("GET", "/metrics")) == set()
    assert "sglang:dsv4_pools_held_pages{" in pair.decode.request("GET", "/metrics")


def test_a_half_finished_rollout_is_refused_by_name(pair, cold, tmp_path):
    assert weights_of(pair.prefill) == weights_of(pair.decode) != {}
    (prompt, answer), body = cold[0][3], generate_body(cold[0][3][0])
    assert pair.ask(prompt).tokens == answer
    for seed, (first, second) in enumerate([("prefill", "decode"), ("decode", "prefill")], 1):
        update_weights(getattr(pair, first), other := checkpoint(tmp_path / first, seed))
        for reply in pair.submit(body, timeout_s=30):
            with pytest.raises(RunFailed, match=r"HTTP 500.*disagree on the weights, in 6 of"):
                reply.result()
        (error,) = check_live(pair).findings("error")
        assert "disagree on the weights" in error["message"]
        assert not eventually(lambda: is_ready(pair.prefill) or is_ready(pair.decode), 2.5)
        update_weights(getattr(pair, second), other)
        # With no request, as a probe would have taken the traffic away.
        assert eventually(lambda: is_ready(pair.prefill) and is_ready(pair.decode))
        assert pair.ask(prompt).tokens == answer
        assert check_live(pair).json["findings"] == []


@pytest.mark.slow
def test_other_weights_are_served_on_purpose(cleanup, tmp_path, cold):
    decode = [*serving(tmp_path / "there", 1), "--dsv4-pools-disable=weights-check"]
    assert_answers_as_cold(
        start(cleanup, tmp_path, "nixl", serving(tmp_path / "here", 0), decode), cold
    )
