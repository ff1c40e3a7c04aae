"""The host tier in real servers."""

import contextlib
import os
import random
import re
import time
from pathlib import Path

import psutil
import pytest
from support.commands import run
from support.connectors import DEVICE, eventually
from support.host import shared_bytes
from support.servers import ON, TWO_RANKS, assert_answers_as_cold, start

from sgl_dsv4_pools.testing.pair import cold_answer, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed, group_members
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless

pytestmark = pytest.mark.servers

EVICTING = ["--max-total-tokens=4096", "--swa-full-tokens-ratio=0.9", "--enable-metrics"]
HICACHE = [ON, "--enable-hierarchical-cache", *EVICTING]
STOCK_COPIES = ["--hicache-io-backend=direct", "--hicache-mem-layout=layer_first"]


def serve(cleanup, folder, words):
    server = Server("single", folder, words, Weightless(DEVICE))
    cleanup.callback(server.stop)
    wait_until_ready(server)
    return server


def assert_hits_as_cold(server, cold, source="host"):
    assert [cold_answer(server, prompt) for prompt, _ in cold[0]] == [a for _, a in cold[0]]
    assert server.metric("sglang:cached_tokens_total", f'cache_source="{source}') > 0


def tier_gb(server):
    return float(re.search(r"host tier: ([\d.]+) GB a rank", server.log)[1])


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a device a rank")
def test_two_ranks_answer_from_one_copy(cleanup, folder, cold):
    words = [*HICACHE, TWO_RANKS, "--tp-size=2", "--hicache-size=1"]
    server = serve(cleanup, folder, [*words, "--hicache-write-policy=write_back"])
    assert_hits_as_cold(server, cold)
    assert "shared by 2 ranks" in server.log
    assert "the host tier may take" not in server.log  # no fraction was typed
    sizes = ("--tp=2", "--tokens=4096", "--host-gb=1", EVICTING[1], "--max-running-requests=4")
    plan = run("plan", "--json", "--model", folder / "model", *sizes).json
    assert f" {plan['host_tokens']:,} tokens" in server.log
    assert f" {plan['host_windows']:,} windows" in server.log
    assert shared_bytes(group_members(server.pid)) == plan["host_bytes_per_node"]
    allocated = server.metric("sglang:kv_cache_memory_usage_gb", 'tp_rank="0"') * (1 << 30)
    assert allocated == plan["device_bytes"]
    assert 1.98e9 <= shared_bytes(group_members(server.pid)) <= 2e9
    assert 1.98e9 <= server.metric("sglang:dsv4_pools_host_bytes") <= 2e9
    for name in ("load_back", "hicache_backup"):
        assert server.metric(f"sglang:{name}_bytes_total") > 0
        assert server.metric(f"sglang:{name}_duration_seconds_sum") > 0
    children = psutil.Process(server.pid).children(recursive=True)
    max((p for p in children if "scheduler" in p.name()), key=lambda p: p.pid).kill()
    assert eventually(lambda: not server.is_running, 120)
    assert re.search("sigquit|crashed", server.log, re.I)


@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_one_rank_with_a_size(cleanup, folder, cold, write):
    server = serve(
        cleanup, folder, [*HICACHE, "--hicache-size=1", f"--hicache-write-policy={write}"]
    )
    assert_hits_as_cold(server, cold)
    assert 0.99 <= tier_gb(server) <= 1
    server.request("POST", "/flush_cache")
    assert_hits_as_cold(server, cold)


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a device a rank")
@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_backups_long_enough_to_start_at_once(cleanup, folder, write):
    words = [*HICACHE, TWO_RANKS, "--tp-size=2", "--hicache-size=1", "--max-total-tokens=49152"]
    words += ["--context-length=40960", "--chunked-prefill-size=40960"]
    server = serve(cleanup, folder, [*words, f"--hicache-write-policy={write}"])
    prompts = [random_tokens(36_000, random.Random(seed)) for seed in range(2)]
    assert_hits_as_cold(server, [[(prompt, cold_answer(server, prompt)) for prompt in prompts]])


@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_pd_prefill(cleanup, folder, cold, write):
    words = [*HICACHE, "--hicache-size=1", f"--hicache-write-policy={write}"]
    pair = start(cleanup, folder, "mooncake", [*words, TWO_RANKS, "--tp-size=2"], [ON])
    assert_answers_as_cold(pair, cold)
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0


@pytest.mark.parametrize("parallel", [["--pp-size=2"], ["--tp-size=2", "--attn-dp-size=2"]])
def test_pipeline_stages_and_dp_attention(cleanup, folder, cold, parallel):
    server = serve(cleanup, folder, [*HICACHE, TWO_RANKS, "--hicache-size=1", *parallel])
    assert [cold_answer(server, prompt) for prompt, _ in cold[0]] == [a for _, a in cold[0]]
    lines = re.findall(r"([\d,]+) tokens .* one copy a rank,", server.log)
    assert lines == [lines[0]] * 2


def join_cgroup(group):
    """With this process's children, as one of them forks the servers."""
    for process in (psutil.Process(), *psutil.Process().children()):
        with contextlib.suppress(ProcessLookupError):
            (group / "cgroup.procs").write_text(str(process.pid))


@pytest.fixture
def memory_limit(tmp_path):
    """Has servers start in a cgroup of 6 GB, below this process's own."""
    paths = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    kind, limit = ("memory", "limit_in_bytes") if "memory" in paths else ("", "max")
    group = Path(f"/sys/fs/cgroup/{kind}{paths[kind]}/{tmp_path.name}-{os.getpid()}")
    try:
        group.mkdir()
        (group / f"memory.{limit}").write_text("6000000000")
    except OSError as error:
        if group.is_dir():
            group.rmdir()
        pytest.skip(f"cannot make a memory cgroup here: {error}")
    join_cgroup(group)
    yield
    join_cgroup(group.parent)
    deadline = time.monotonic() + 30
    while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
        time.sleep(0.1)  # a killed process leaves once its memory is given back
    group.rmdir()


@pytest.mark.parametrize(
    ("words", "most_gb"),
    [([], 1), ([TWO_RANKS, "--tp-size=2", "--hicache-host-memory-fraction=0.0035"], 0.0105)],
)
def test_no_size_under_a_memory_limit(memory_limit, cleanup, folder, cold, words, most_gb):
    server = serve(cleanup, folder, [*HICACHE, *words])
    assert_hits_as_cold(server, cold)
    assert 0 < tier_gb(server) <= most_gb


def test_a_typed_fraction_bounds_a_size(memory_limit, cleanup, folder):
    words = [*HICACHE, "--hicache-size=1", "--hicache-host-memory-fraction=0.1"]
    with pytest.raises(RunFailed, match="did not start"):
        serve(cleanup, folder, words)
    log = (folder / "single.log").read_text()
    assert "--hicache-host-memory-fraction 0.1 of 6.00 GB over 1 rank allows 0.60 GB" in log


def test_file_storage_reads_what_stock_wrote(cleanup, folder, cold):
    store = f"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR={folder / 'store'}"
    words = [
        *("--enable-hierarchical-cache", *EVICTING, *STOCK_COPIES, store),
        *("--hicache-storage-backend=file", "--hicache-storage-prefetch-policy=wait_complete"),
    ]
    stock = serve(cleanup, folder, [*words, "--hicache-ratio=4"])
    assert_hits_as_cold(stock, cold)
    stock.stop()
    ours = serve(cleanup, folder, [*words, ON, "--hicache-size=1"])
    assert_hits_as_cold(ours, cold, "storage")
    assert "SGLang's own host pools" not in ours.log
    assert 0.99 <= tier_gb(ours) <= 1
