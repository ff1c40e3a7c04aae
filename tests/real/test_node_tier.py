import random

import pytest
from support.servers import ON

from sgl_dsv4_pools.testing.model import MTP
from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, Answer, generate_body, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]


def ask(server, prompt):
    reply = server.generate(generate_body(prompt, logprobs=True), REQUEST_TIMEOUT_S)
    return Answer.of(reply, reply)


@pytest.mark.parametrize(("write", "more"), [("write_back", MTP), ("write_through", ())])
def test_a_neighbours_hit_and_one_after_a_restart_are_a_local_hit(
    cleanup, tmp_path, real_model, host_dir, write, more
):
    words = [ON, "--enable-hierarchical-cache", f"--hicache-write-policy={write}", *more]
    words += [f"--dsv4-pools-host-dir={host_dir}", "--enable-metrics"]

    def start(name, flags):
        return cleanup.enter_context(Server(name, tmp_path, flags, real_model))

    local, first, second = servers = start("stock", more), start("a", words), start("b", words)
    wait_until_ready(*servers)
    rng = random.Random(0)
    moved, resumed = ([random_tokens(n, rng) for n in (2400, 3700, 5000)] for _ in range(2))
    for prompt in (*moved, *resumed):
        assert ask(first, prompt[:-600]) == ask(local, prompt[:-600])
    wanted = [ask(local, prompt) for prompt in (*moved, *resumed)]
    assert min(answer.cached_tokens for answer in wanted) > 1500

    assert [ask(second, prompt) for prompt in moved] == wanted[:3]
    assert second.metric("sglang:dsv4_pools_host_hit_tokens_total", "neighbour") > 8000
    first.stop_gently()
    wait_until_ready(first := start("restarted", words))
    assert [ask(first, prompt) for prompt in resumed] == wanted[3:]
    assert first.metric("sglang:dsv4_pools_host_hit_tokens_total", "earlier_run") > 8000
