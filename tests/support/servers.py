from sgl_dsv4_pools.weightless.pair import Pair
from sgl_dsv4_pools.weightless.server import wait_until_ready
from support.commands import run

ON = "--enable-dsv4-pools"
TWO_RANKS = "SGLANG_CPU_OMP_THREADS_BIND=0|1"


def start(cleanup, folder, backend, prefill, decode):
    pair = Pair(cleanup, folder, backend, prefill, decode)
    wait_until_ready(pair.prefill, pair.decode)
    return pair


def assert_answers_as_cold(pair, cold):
    assert [pair.ask(prompt).tokens for prompt, _ in cold[0]] == [answer for _, answer in cold[0]]


def check_live(pair):
    urls = (f"http://127.0.0.1:{server.port}" for server in (pair.prefill, pair.decode))
    return run("check", "--json", "--live", *urls)
