"""Other servers with --dsv4-pools-shard-kv, and those that are refused."""

import json
import os
import random
from contextlib import ExitStack

import pytest
from support import SMALL
from support.commands import run
from support.servers import (
    ON,
    SHARDED,
    TP2,
    assert_answers_as_cold,
    start,
)

from sgl_dsv4_pools.sharding.server.same_pages import EVERY_STEPS
from sgl_dsv4_pools.testing.pair import cold_answer, generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import (
    BUDGET_VARIABLE,
    FLIP_FILE_VARIABLE,
    environment,
    write_model,
)

pytestmark = [pytest.mark.servers, pytest.mark.slow]


@pytest.mark.parametrize(
    ("backend", "decode"),
    [("mooncake", SHARDED), ("nixl", [ON])],
)
def test_a_sharded_prefill(cleanup, folder, cold, backend, decode):
    assert_answers_as_cold(start(cleanup, folder, backend, SHARDED, decode), cold)


def test_a_sharded_single_server(folder, cold):
    with Server("single", folder, SHARDED) as server:
        wait_until_ready(server)
        assert [cold_answer(server, p) for p, _ in cold[0]] == [answer for _, answer in cold[0]]


@pytest.mark.parametrize(
    ("prefill", "decode", "cause"),
    [([], SHARDED, "cannot send each rank its own pages"), (SHARDED, [], "a stock decode")],
)
def test_a_stock_peer_is_refused_by_name(cleanup, folder, prefill, decode, cause):
    with pytest.raises(RunFailed, match=cause):
        start(cleanup, folder, "mooncake", prefill, decode).ask([5] * 600)


def test_what_cannot_shard_is_refused_by_name(folder):
    flags = ["--enable-hierarchical-cache", "--enable-streaming-session"]
    variable = "SGLANG_PP_PARALLEL_DEEPGEMM_WARMUP"
    with Server("single", folder, [*SHARDED, *flags, f"{variable}=1"]) as server:
        with pytest.raises(RunFailed):
            wait_until_ready(server)
        assert all(f"cannot run with {name}" in server.log for name in (*flags, variable))


_PARTED_FREE_LISTS = """
from sgl_dsv4_pools.testing.patching import patch_on_import
from sgl_dsv4_pools.testing.weightless.adaptations import install

def reverse_on_rank_1(paged):
    from sglang.srt.runtime_context import get_parallel

    def clear(self, stock=paged.PagedTokenToKVPoolAllocator.clear):
        stock(self)
        if get_parallel().attn_tp_rank:
            self.free_pages = self.free_pages.flip(0)

    paged.PagedTokenToKVPoolAllocator.clear = clear

install()
patch_on_import({"sglang.srt.mem_cache.allocator.paged": reverse_on_rank_1})
"""


def test_ranks_whose_page_ids_differ_stop_the_server(folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_PARTED_FREE_LISTS)
    paths = os.pathsep.join((str(tmp_path), environment("cpu")["PYTHONPATH"]))
    body = generate_body([9] * 600, new_tokens=EVERY_STEPS + 1)
    with Server("single", folder, [*SHARDED, f"PYTHONPATH={paths}"]) as server:
        wait_until_ready(server)
        with pytest.raises(RunFailed):
            server.request("POST", "/generate", json.dumps(body))
        assert "have given a request different pages" in server.log


def test_a_prompt_that_fits_only_when_sharded(cleanup, tmp_path):
    write_model(tmp_path / "model", SMALL)
    prompt = random_tokens(40_000, random.Random(0))
    long = ["--context-length=65536", "--max-total-tokens=65536"]
    tight = [*long, f"{BUDGET_VARIABLE}=24500000", "--swa-full-tokens-ratio=0.03"]
    tight += ["--max-running-requests=1"]
    with Server("single", tmp_path, long) as single:
        wait_until_ready(single)
        answer = cold_answer(single, prompt)
    with ExitStack() as stop, pytest.raises(RunFailed, match="exceeds"):
        start(stop, tmp_path, "mooncake", [ON, *long], [*TP2, *tight]).ask(prompt)
    pair = start(cleanup, tmp_path, "mooncake", [ON, *long], [*SHARDED, *tight])
    assert pair.ask(prompt).tokens == answer


@pytest.mark.parametrize(
    ("backend", "flipped"), [("nixl", ""), ("mooncake", ""), ("mooncake", "c4@1")]
)
def test_the_pair_command(tmp_path, backend, flipped):
    (flip := tmp_path / "flip").write_text(flipped)
    decode = f"--tp-size 2 --dsv4-pools-shard-kv {FLIP_FILE_VARIABLE}={flip}"
    done = run("pair", "--json", "--layers=6", "--backend", backend, "--decode-args", decode)
    assert done.status == bool(flipped)
    assert "did not start" not in done.json.get("error", "")
