from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import run
from support.connectors import eventually
from support.real import PROMPTS, ask_all, differing
from support.servers import ON, routed, start, start_router

from sgl_dsv4_pools.testing.pair import Answer, generate_body

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]
CACHE, CHECKSUM = (
    "--disaggregation-decode-enable-radix-cache",
    "--disaggregation-enable-kv-checksum",
)


@pytest.mark.parametrize("backend", ["nixl", "mooncake"])
def test_decodes_cache_changes_no_bit_and_verify_proves_it(
    cleanup, tmp_path, real_model, stock, backend
):
    prefill = [ON, CHECKSUM, "--enable-hierarchical-cache", "--hicache-size=1"]
    pair = start(cleanup, tmp_path, backend, prefill, [ON, CHECKSUM, CACHE], real_model)
    assert differing(ask_all(pair), stock.result()[0]) == []
    assert pair.decode.metric("sglang:dsv4_pools_unsent_bytes_total") > 0
    pytest.importorskip("sglang_router")
    router = start_router(cleanup, tmp_path, pair)
    assert eventually(lambda: routed(router, PROMPTS[0]), 90)
    with ThreadPoolExecutor(4) as clients:
        busy = [clients.submit(routed, router, prompt) for prompt in PROMPTS * 4]
        assert run("verify", f"127.0.0.1:{router.port}").status == 0
    assert all(answer.result() for answer in busy)


def test_a_retracted_request_goes_on_bit_for_bit(cleanup, tmp_path, real_model):
    """Only a batch is retracted, so every step is padded to one graph, of one size."""
    one_graph = [ON, "--cuda-graph-bs-decode=4"]
    forced = [*one_graph, "SGLANG_TEST_RETRACT=1", "SGLANG_TEST_RETRACT_INTERVAL=7"]
    pair = start(
        cleanup, tmp_path, "mooncake", [ON, "--prefill-max-requests=1"], forced, real_model
    )

    def ask(prompt):
        return Answer.of(*pair.replies(generate_body(prompt, True, 300)))

    prompts = PROMPTS[-4:]
    ask_all(pair, prompts)
    alone = list(map(ask, prompts))
    with ThreadPoolExecutor(4) as clients:
        assert differing(list(clients.map(ask, prompts)), alone) == []
    assert pair.decode.metric("sglang:dsv4_pools_retractions_total", 'outcome="resumed"') > 0
