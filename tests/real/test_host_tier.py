import random

import pytest
from support.real import ask_all, differing, stock_answers, with_stock
from support.servers import ON, start, weights_of

from sgl_dsv4_pools.testing.pair import random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
EVICTING = [ON, "--enable-hierarchical-cache", "--hicache-size=1", "--max-total-tokens=4352"]
EVICTING += ["--swa-full-tokens-ratio=0.9"]


def assert_host_hits_are_stocks_gpu_hits(pair, stock):
    assert differing(ask_all(pair), stock.result()[0]) == []
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0


@pytest.mark.parametrize(
    ("backend", "write"), [("nixl", "write_through"), ("mooncake", "write_back")]
)
def test_one_rank(cleanup, tmp_path, real_model, stock, backend, write):
    prefill = [*EVICTING, f"--hicache-write-policy={write}"]
    assert_host_hits_are_stocks_gpu_hits(
        start(cleanup, tmp_path, backend, prefill, [ON], real_model), stock
    )


def test_tp2_prefill_with_one_host_copy_to_tp1_decode(cleanup, tmp_path, real_model):
    stock = stock_answers(cleanup, tmp_path, real_model, ["--tp-size=2"])
    pair = start(cleanup, tmp_path, "mooncake", [*EVICTING, "--tp-size=2"], [ON], real_model)
    assert_host_hits_are_stocks_gpu_hits(pair, stock)
    assert "shared by 2 ranks" in pair.prefill.log
    assert weights_of(pair.prefill) == weights_of(pair.decode) != {}


def test_a_load_long_enough_to_start_at_once(cleanup, tmp_path, real_model):
    rng = random.Random(0)
    first, evicting = random_tokens(36_300, rng), random_tokens(40_000, rng)
    asked = [first[:36_000], evicting, first]
    long = ["--context-length=65536", "--max-total-tokens=131072", "--chunked-prefill-size=8192"]
    stock = with_stock(cleanup, tmp_path, real_model, lambda pair: ask_all(pair, asked), long, long)
    prefill = [*long, *EVICTING, "--max-total-tokens=40960"]
    pair = start(cleanup, tmp_path, "mooncake", prefill, [ON, *long], real_model)
    assert differing(ask_all(pair, asked), stock.result()) == []
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') >= 32768
