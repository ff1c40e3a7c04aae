import random
from contextlib import ExitStack

import pytest
from support import MTP
from support.real import PROMPTS, ask_all, differing, with_stock
from support.servers import ON, start

from sgl_dsv4_pools.testing.pair import Answer, generate_body, random_tokens
from sgl_dsv4_pools.testing.real.reference import repeatable_answers

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
NEW_TOKENS = 64
# They end at every row of a c4 ring, and share no prefix: with MTP a hit has other edges.
APART = [random_tokens(n, random.Random(n)) for n in (*range(250, 266), 1021, 2302, 3071)]


def long_answers(pair):
    """Also the tokens that a verify step yields, on average."""
    replies = [pair.replies(generate_body(prompt, True, NEW_TOKENS)) for prompt in APART]
    steps = sum(decode["meta_info"]["spec_verify_ct"] for _, decode in replies)
    return [Answer.of(*both) for both in replies], len(APART) * (NEW_TOKENS - 1) / steps


@pytest.fixture(scope="module")
def stock(real_model, tmp_path_factory):
    def work(pair):
        return repeatable_answers(pair, PROMPTS), *long_answers(pair)

    with ExitStack() as cleanup:
        yield with_stock(cleanup, tmp_path_factory.mktemp("stock"), real_model, work, MTP, MTP)


def test_on_both_sides(cleanup, tmp_path, real_model, stock):
    pair = start(cleanup, tmp_path, "nixl", [ON, *MTP], [ON, *MTP], real_model)
    usual, (long, accepted) = ask_all(pair), long_answers(pair)
    print(f"acceptance length, MTP on both sides: {accepted:.3f}")
    assert differing(usual + long, stock.result()[0] + stock.result()[1]) == []
    assert accepted == stock.result()[2] > 1.1


@pytest.mark.parametrize("backend", ["nixl", "mooncake"])
def test_on_decode_alone(cleanup, tmp_path, real_model, stock, backend):
    long, accepted = long_answers(start(cleanup, tmp_path, backend, [ON], [ON, *MTP], real_model))
    print(f"acceptance length: {accepted:.3f} on decode alone, {stock.result()[2]:.3f} on both")
    assert differing(long, stock.result()[1]) == []
    assert accepted > 1.1
