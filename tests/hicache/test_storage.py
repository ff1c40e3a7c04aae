"""Our pools over a storage backend hold SGLang's objects, byte for byte."""

import signal

import pytest
from support import ENCODER_REPLAY, MTP, SMALL, V41
from support.connectors import on_all
from support.host import conversations, start_ranks
from support.storage import PROMPTS, on_files

from sgl_dsv4_pools.geometry.host_budget import HostRequest


def store(ranks, ours, prompts):
    on_all(ranks, "start", ours, HostRequest(ratio=4) if ours else None)
    digests = [digest for digest, _ in on_all(ranks, "ask", prompts)[0]]
    on_all(ranks, "finish_storing")
    return digests


def read(ranks, ours, prompts):
    """With an empty cache: the digests, and the tokens that came through the host."""
    on_all(ranks, "start", ours, HostRequest(ratio=4) if ours else None)
    for prompt in prompts:
        on_all(ranks, "from_storage", prompt)
    answers = on_all(ranks, "ask", prompts)
    assert all(mine == answers[0] for mine in answers)
    return [digest for digest, _ in answers[0]], sum(served.from_host for _, served in answers[0])


@pytest.mark.parametrize(
    ("backend", "shape", "more"),
    [
        ("file", SMALL, MTP),
        ("file", V41, ()),
        ("fast_file", SMALL, MTP),
        pytest.param("fast_file", V41, ENCODER_REPLAY, marks=pytest.mark.slow),
    ],
    ids=["mtp", "v41", "fast_file", "encoder-replay"],
)
def test_files_are_stocks_and_each_reads_the_others(cleanup, tmp_path, backend, shape, more):
    flags, variables = on_files(tmp_path, backend)
    (rank,) = start_ranks(
        cleanup, tmp_path, shape=shape, flags=(*flags, *more), variables=variables
    )
    sizes = {}
    for ours in (False, True):
        wanted = store([rank], ours, PROMPTS)
        files = sorted((tmp_path / "store").rglob("*.bin"))
        sizes[ours] = {file: file.stat().st_size for file in files}
        assert read([rank], not ours, PROMPTS) == (wanted, 3 * 1536)
        rank.call("finish_storing")
        for file in (tmp_path / "store").rglob("*.bin"):
            file.unlink()
    assert sizes[True] == sizes[False]


@pytest.mark.parametrize("backend", ["file", "fast_file"])
def test_two_ranks_store_one_copy_whole_though_one_is_slow(cleanup, tmp_path, backend):
    flags, variables = on_files(tmp_path, backend)
    ranks = start_ranks(cleanup, tmp_path, 2, flags=flags, variables=variables)
    on_all(ranks, "start", True, HostRequest(ratio=4))
    ranks[1].call("slow_down")
    wanted = [digest for digest, _ in on_all(ranks, "ask", PROMPTS)[0]]
    on_all(ranks, "finish_storing")
    assert ranks[0].call("facts")["sharers"] == 2
    for ours in (True, False):
        assert read(ranks, ours, PROMPTS) == (wanted, 3 * 1536)


@pytest.mark.parametrize("backend", ["file", "fast_file"])
def test_damaged_files_cost_only_hits(cleanup, tmp_path, backend):
    flags, variables = on_files(tmp_path, backend)
    ranks = start_ranks(cleanup, tmp_path, flags=flags, variables=variables)
    wanted = store(ranks, True, PROMPTS)
    for file in (tmp_path / "store").rglob("*c4_state*"):
        file.write_bytes(b"short")
    assert read(ranks, True, PROMPTS) == (wanted, 0)
    ranks[0].call("finish_storing")
    plan = ranks[0].call("plan")
    assert ranks[0].call("free_after_evicting_everything")[2] == plan.blocks


def test_mooncake_store_to_and_from_stock_and_once_it_is_gone(cleanup, tmp_path, master):
    process, flags = master
    stock = start_ranks(cleanup, tmp_path, flags=flags())
    ours = start_ranks(cleanup, tmp_path, 2, flags=flags(0))
    others, last = conversations(3, 1, 1700, 0, seed=1), conversations(3, 1, 1700, 0, seed=2)
    wanted = store(stock, False, PROMPTS)
    assert read(ours, True, PROMPTS) == (wanted, 3 * 1536)
    wanted = store(ours, True, others)
    assert read(ours, True, others) == (wanted, 3 * 1536)
    for prompt in others:
        stock[0].call("from_storage", prompt)
    assert [(d, s.from_host) for d, s in stock[0].call("ask", others)] == [
        (d, 1536) for d in wanted
    ]

    wanted = [digest for digest, _ in stock[0].call("ask", last)]
    process.send_signal(signal.SIGKILL)
    on_all(ours, "from_storage", last[0])
    assert [digest for digest, _ in on_all(ours, "ask", last)[0]] == wanted
