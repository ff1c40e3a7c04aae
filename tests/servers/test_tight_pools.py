"""Servers that are short of memory. Stock SGLang hangs or fails in each of these."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import ON, start

from sgl_dsv4_pools.testing.pair import cold_answer, generate_body
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = pytest.mark.servers
RETRACTING = ["SGLANG_TEST_RETRACT=1", "SGLANG_TEST_RETRACT_INTERVAL=2"]


def test_a_window_pool_of_under_two_chunks_and_retracted_requests(cleanup, folder, cold):
    prefill = [ON, "--disable-radix-cache", "--swa-full-tokens-ratio=0.1"]
    pair = start(cleanup, folder, "mooncake", prefill, [ON, *RETRACTING])

    def ask(number):
        body = generate_body(cold[0][number][0]) | {"rid": f"request-{number}-"}
        return pair.submit(body, timeout_s=60)[1].result()

    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(ask, range(len(cold[0]))))
    assert [reply["output_ids"] for reply in replies] == [answer for _, answer in cold[0]]
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0


@pytest.mark.slow
def test_a_window_pool_that_cannot_serve_stops_start_up(cleanup, folder):
    server = cleanup.enter_context(Server("single", folder, [ON, "--swa-full-tokens-ratio=0.04"]))
    with pytest.raises(RunFailed, match="did not start"):
        wait_until_ready(server)
    assert "has 512 tokens, and with fewer than 768 a long prompt would hang" in server.log


@pytest.mark.slow
def test_an_unchunked_prompt_that_could_never_fit_is_served(cleanup, folder, cold):
    words = [ON, "--swa-full-tokens-ratio=0.1", "--chunked-prefill-size=-1"]
    server = cleanup.enter_context(Server("single", folder, [*words, "--mem-fraction-static=0.5"]))
    wait_until_ready(server)
    for length in (1024, 1025):  # the longest that fits its 1,536 tokens, and one more
        assert server.generate(generate_body([length % 1000] * length), 30)["output_ids"]
    assert [cold_answer(server, prompt) for prompt, _ in cold[0]] == [a for _, a in cold[0]]
