"""Decode's prefix cache, and its retractions to host memory."""

import itertools
import json
import random
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import SMALL
from support.connectors import DEVICE, WITH_TESTS, eventually
from support.servers import ON, RETRACTING, TWO_RANKS, abort, holds_no_page, route, start

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.bench.decode import RANK
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import pages_before_window
from sgl_dsv4_pools.testing.pair import generate_body, random_tokens
from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.rigs.host_spec import HostSpec
from sgl_dsv4_pools.testing.rigs.process_object import Peer
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless, write_model

pytestmark = pytest.mark.servers
CACHE = "--disaggregation-decode-enable-radix-cache"
KEY = "--api-key=key"
UNSENT = "sglang:dsv4_pools_unsent_bytes_total"
NEW_TOKENS = 12
RNG = random.Random(0)
TRUNKS = [random_tokens(length, RNG) for length in (1100, 2600, 2700, 2800)]
# Repeats, forks, and ends about a page's edge and about the window's.
FORKS = [
    *(TRUNKS[0], TRUNKS[0], TRUNKS[0] + random_tokens(500, RNG), TRUNKS[0][:3]),
    *(TRUNKS[0][: 768 + more] for more in (-1, 0, 1, 3, 127, 128, 129)),
    *(TRUNKS[0][:kept] + random_tokens(40, RNG) for kept in (512, 600, 768, 1024)),
]
CROWD = [trunk[:kept] + random_tokens(30, RNG) for kept in (1000, 2560) for trunk in TRUNKS] * 2


def body(prompt, **more):
    return generate_body(prompt, new_tokens=NEW_TOKENS) | more


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    """Whether a reply has a cold stock server's answer."""
    folder = tmp_path_factory.mktemp("right")
    write_model(folder / "model", SMALL)
    with Server("single", folder, ["--disable-radix-cache"], Weightless(DEVICE)) as server:
        wait_until_ready(server)
        unique = {tuple(prompt): prompt for prompt in (*FORKS, *CROWD, *TRUNKS)}
        answers = {key: server.generate(body(p), 300)["output_ids"] for key, p in unique.items()}
    return lambda prompt, reply: reply["output_ids"] == answers[tuple(prompt)]


def serving(tmp_path_factory, backend, prefill, decode):
    folder = tmp_path_factory.mktemp("pair")
    write_model(folder / "model", SMALL)
    with ExitStack() as cleanup:
        yield start(cleanup, folder, backend, prefill, decode)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Decode holds three of the long prompts, and its host memory a short one."""
    small = ["--max-total-tokens=8192", "--swa-full-tokens-ratio=0.9"]
    decode = [
        ON,
        CACHE,
        KEY,
        "--admin-api-key=key",
        *small,
        *RETRACTING,
        "--dsv4-pools-retraction-mb=4",
    ]
    yield from serving(tmp_path_factory, "nixl", [ON, KEY, "--chunked-prefill-size=1024"], decode)


def answers(pair, prompts, clients=1, **more):
    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(lambda p: pair.replies(body(p, **more))[1], prompts))


def retractions(pair, outcome):
    labels = (f'outcome="{outcome}"', 'tp_rank="0"')
    return pair.decode.metric("sglang:dsv4_pools_retractions_total", *labels)


def assert_nothing_is_held(pair):
    assert eventually(lambda: holds_no_page(pair.decode), 30)
    assert pair.decode.metric("sglang:dsv4_pools_retraction_bytes") == 0


def test_forks_answer_as_cold_and_only_new_pages_move(pair, right):
    assert_nothing_is_held(pair)
    sent = "sglang:dsv4_pools_handoff_bytes_total"
    before = pair.decode.metric(UNSENT), pair.prefill.metric(sent)
    assert all(map(right, FORKS, answers(pair, FORKS)))
    kept, hits = set(), 0
    for prompt in FORKS:
        pages = range(1, pages_before_window(len(prompt)) + 1)
        prefixes = {tuple(prompt[: 256 * page]) for page in pages}
        kept, hits = kept | prefixes, hits + len(kept & prefixes)
    page_bytes, pages = Layout(SMALL).page_bytes, sum(-(-len(p) // 256) for p in FORKS)
    assert pair.decode.metric(UNSENT) - before[0] == hits * page_bytes > 0
    assert pair.prefill.metric(sent) - before[1] == (pages - hits) * page_bytes


@pytest.mark.skipif(DEVICE == "cuda", reason="forks")
def test_the_benchmarks_replay_saves_what_servers_do(pair, cleanup, tmp_path):
    assert_nothing_is_held(pair)
    prompts, unsent = CROWD[1:6:4] + FORKS, pair.decode.metric(UNSENT)
    answers(pair, prompts)
    # As wide as the ids of the replay's part pages: the tree keeps narrow prompts apart.
    ids = defaultdict(itertools.count(1 << 40).__next__)
    recorded = [
        ([(ids[tuple(p[:end])], 1) for end in range(256, len(p) + 1, 256)], len(p) % 256)
        for p in prompts
    ]
    spec = HostSpec(ModelShape((128,)), 32, 16, tmp_path / "meet", variables=WITH_TESTS)
    cleanup.callback((peer := Peer("cache", RANK, spec, tmp_path)).stop)
    replayed = peer.call("unsent_pages", recorded) * Layout(SMALL).page_bytes
    assert pair.decode.metric(UNSENT) - unsent == replayed > 0


def test_another_salt_shares_nothing(pair, right):
    answers(pair, TRUNKS[:1])
    unsent = pair.decode.metric(UNSENT)
    assert right(TRUNKS[0], answers(pair, TRUNKS[:1], cache_salt="other")[0])
    assert pair.decode.metric(UNSENT) == unsent


def test_a_crowd_is_right_through_evictions_and_both_kinds_of_retraction(pair, right):
    def both_happened():
        assert all(map(right, CROWD, answers(pair, CROWD, clients=6)))
        return retractions(pair, "resumed") and retractions(pair, "recomputed_full")

    assert eventually(both_happened, 120)
    assert_nothing_is_held(pair)


def test_aborts_leave_nothing(pair, right):
    def ask(number):
        prompt = CROWD[number % len(CROWD)]
        outcome, replies = route(pair, body(prompt), random.Random(number), 0.5, 0.8)
        return right(prompt, replies[1].result()) if replies else outcome

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(ask, range(32))) == {True, "aborted"}
    assert_nothing_is_held(pair)


def test_a_flush_during_a_transfer_is_refused(pair, right):
    answers(pair, [TRUNKS[1][:2200]])
    unsent = pair.decode.metric(UNSENT)
    pair.prefill.send_signal(signal.SIGSTOP)
    replies = pair.submit(body(TRUNKS[1]))
    try:
        assert eventually(lambda: pair.decode.metric(UNSENT) > unsent)
        assert not holds_no_page(pair.decode)
    finally:
        pair.prefill.send_signal(signal.SIGCONT)
    assert right(TRUNKS[1], replies[1].result())


@pytest.mark.parametrize("way", ["abort", "pause"])
def test_a_request_that_waits_in_host_memory_gives_it_back(pair, way):
    """A forced retraction lasts one step, so pauses are tried until one falls on it."""
    assert_nothing_is_held(pair)
    long = {"sampling_params": {"temperature": 0, "max_new_tokens": 3000, "ignore_eos": True}}
    prompts = [random_tokens(300, RNG) for _ in range(2)]
    replies = [pair.submit(body(p, rid=f"long-{way}{n}") | long) for n, p in enumerate(prompts)]
    dropped = retractions(pair, "dropped")

    def abort_both():
        for number in range(2):
            abort(pair.decode, f"long-{way}{number}")

    def is_caught():
        pair.decode.request("POST", "/pause_generation", json.dumps({"mode": "in_place"}))
        pair.decode.request("GET", "/server_info")  # answered once the scheduler has paused
        if pair.decode.metric("sglang:dsv4_pools_retraction_bytes"):
            return True
        pair.decode.request("POST", "/continue_generation", "{}")
        return False

    assert eventually(is_caught, 60)
    if way == "pause":
        pair.decode.request("POST", "/pause_generation", json.dumps({"mode": "retract"}))
    else:
        abort_both()
    assert eventually(lambda: retractions(pair, "dropped") > dropped)
    abort_both()
    pair.decode.request("POST", "/continue_generation", "{}")
    assert eventually(lambda: all(reply.done() for _, reply in replies), 30)
    assert_nothing_is_held(pair)


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a device a rank")
@pytest.mark.slow
def test_two_ranks_share_a_retracted_request(cleanup, folder, right):
    decode = [ON, CACHE, TWO_RANKS, "--tp-size=2", *RETRACTING]
    pair = start(cleanup, folder, "mooncake", [], decode)  # from a stock prefill
    short = CROWD[:4]

    def has_resumed():
        assert all(map(right, short, answers(pair, short, clients=4)))
        return retractions(pair, "resumed") and pair.decode.metric(UNSENT)

    assert eventually(has_resumed, 120)
    assert retractions(pair, "recomputed_full") == 0
    assert_nothing_is_held(pair)


@pytest.mark.slow
def test_a_conversation_returns_to_its_dp_rank(cleanup, folder, right):
    decode = [ON, CACHE, TWO_RANKS, "--tp-size=2", "--attn-dp-size=2"]
    host = ["--enable-hierarchical-cache", "--hicache-size=1", "--max-total-tokens=4096"]
    pair = start(cleanup, folder, "mooncake", [ON, *host, "--swa-full-tokens-ratio=0.9"], decode)
    prompts = TRUNKS[1:] * 2  # taken in turn, each would come back to the other rank
    assert all(map(right, prompts, answers(pair, prompts)))
    pages = sum(pages_before_window(len(prompt)) for prompt in TRUNKS[1:])
    assert pair.decode.metric(UNSENT) == pages * Layout(SMALL).page_bytes
    assert pair.prefill.metric("sglang:cached_tokens_total", 'cache_source="host"') > 0


@pytest.mark.slow
def test_stock_refuses_the_cache(cleanup, folder):
    with pytest.raises(RunFailed, match="did not start"):
        start(cleanup, folder, "mooncake", [], [CACHE])
    assert "requires a KV layout" in (folder / "decode.log").read_text()
