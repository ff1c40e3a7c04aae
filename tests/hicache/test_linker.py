"""Neighbours beside stock SGLang's cache linker on Mooncake Store, in the same host memory."""

import random
import time
from contextlib import ExitStack

import pytest
from support import SMALL
from support.host import conversations
from support.servers import ON

from sgl_dsv4_pools.testing.pair import generate_body
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import write_model

pytestmark = [pytest.mark.slow, pytest.mark.servers, pytest.mark.timeout(1800)]
PROMPTS = conversations(12, 5, 2100, 400)
LINKER = ("--enable-unified-cache-external-linker", "--unified-cache-external-linker-config")
SETTLE_S = 0.3  # for the linker's writes, which follow a request


def served(folder, words):
    """Each turn goes to one of two servers at random. Their answers, hits and host bytes."""
    rng, words = random.Random(0), [*words, "--max-total-tokens=8192", "--enable-metrics"]
    with ExitStack() as cleanup:
        servers = [cleanup.enter_context(Server(name, folder, words)) for name in "ab"]
        wait_until_ready(*servers)
        replies = []
        for prompt in PROMPTS:
            replies.append(rng.choice(servers).generate(generate_body(prompt, new_tokens=1), 120))
            time.sleep(SETTLE_S)
        host_bytes = int(servers[0].metric("sglang:dsv4_pools_host_bytes"))
    hits = sum(reply["meta_info"]["cached_tokens"] for reply in replies) / sum(map(len, PROMPTS))
    return [reply["output_ids"] for reply in replies], hits, host_bytes


@pytest.mark.parametrize("ratio", [1, 2, 8])
def test_both_give_the_same_answers_and_hit_across_servers(tmp_path, host_dir, master, ratio):
    write_model(tmp_path / "model", SMALL)
    tier = ["--enable-hierarchical-cache", "--hicache-write-policy=write_back"]
    tier += [f"--hicache-ratio={ratio}", f"--dsv4-pools-host-dir={host_dir}"]
    answers, hits, host_bytes = served(tmp_path, [ON, *tier])
    _, store_flags = master
    config = next(word for word in store_flags(host_bytes) if word.startswith("{"))
    linked_answers, linked_hits, _ = served(tmp_path, [*LINKER, config])
    print(f"{host_bytes / 1e6:.0f} MB a server: the linker hits {linked_hits:.1%}, ours {hits:.1%}")
    assert answers == linked_answers
    assert ratio < 8 or min(hits, linked_hits) > 0.6
