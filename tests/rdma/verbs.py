"""Both connectors over a software RDMA card. `scripts/rdma.sh` runs this in its guest."""

import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from support import SMALL
from support.connectors import Cluster, eventually, hand_over, on_all

from sgl_dsv4_pools.testing.rigs import process_object

CARD, LINK = "rxe0", "verbs0"
PATIENCE_S = 300
# This card fails a keepalive that is sent while its link is down, and UCX then aborts the process.
VARIABLES = {"UCX_KEEPALIVE_INTERVAL": "inf"}
VARIABLES["SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT"] = str(PATIENCE_S // 2)
NIXL_PARAMS = {
    "nixl": '{"split_batch_size": "8"}',  # SGLang's eight threads, used as on a GPU
    "nixl-unthreaded": '{"num_threads": "0"}',
}
process_object.CALL_TIMEOUT_S = 1800  # an emulated CPU imports SGLang for minutes


def packets_sent():
    return int(Path(f"/sys/class/infiniband/{CARD}/ports/1/hw_counters/sent_pkts").read_text())


def every_byte_arrives(cluster, prefill, decode):
    for path, request in (
        ("gathered", cluster.request(40, 40, 1)),
        ("direct", cluster.request(40, 1, 1)),
        ("gathered", replace(cluster.request(9, 4, 2), last_page_tokens=70, num_chunks=2)),
    ):
        counted, packets = prefill.call(f"{path}_bytes"), packets_sent()
        assert hand_over([prefill], [decode], request) == [True]
        moved = prefill.call(f"{path}_bytes") - counted
        assert packets_sent() - packets > moved / 4096 > 0  # the largest packet


def cut_in_a_write(cluster, prefill, decode):
    """On a busy host the whole write can pass while decode's emulated CPU waits for its turn."""
    for _ in range(4):
        on_all([prefill, decode], "open", request := cluster.request(150, 1, 8))
        decode.begin("cut_link_once_bytes_arrive", request, LINK)
        prefill.call("send", request)
        if decode.result():
            return request
        subprocess.run(["ip", "link", "set", LINK, "up"], check=True)
        on_all([prefill, decode], "wait", request.room)
        decode.call("clear")
    raise AssertionError("the write always ended before the cut")


def a_cut_link_leaves_no_late_write(cluster, prefill, decode):
    try:
        request = cut_in_a_write(cluster, prefill, decode)
        _, error = prefill.call("wait", request.room)
        assert error
        print(f"  prefill says: {error}")
        assert eventually(lambda: decode.call("has_failed", request.room), PATIENCE_S)
        assert eventually(lambda: decode.call("may_reuse_pages", request.room), PATIENCE_S)
        decode.call("clear")
    finally:
        subprocess.run(["ip", "link", "set", LINK, "up"], check=True)
    assert eventually(lambda: not decode.call("verify", []), within_s=10) is False
    assert on_all([prefill, decode], "lost_threads") == [[], []]


def passes(mode, folder):
    folder.mkdir()
    cluster, shape = Cluster(mode.partition("-")[0], folder), SMALL.first_layers(4)
    params = {"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": NIXL_PARAMS.get(mode, "{}")}
    spec = replace(cluster.spec, shape=shape, staging_mb=2, variables=VARIABLES | params)
    cluster.spec = spec.over_rdma(CARD)
    try:
        pair = cluster.prefill(), cluster.decode(plugin=True)
        on_all(pair, "set_patience", PATIENCE_S)
        for check in (every_byte_arrives, a_cut_link_leaves_no_late_write):
            check(cluster, *pair)
            print(f"{mode}: {check.__name__.replace('_', ' ')}")
    except Exception:
        traceback.print_exc()
        return False
    finally:
        cluster.stop()
    return True


if __name__ == "__main__":
    logs, *backends = sys.argv[1:]
    results = [passes(backend, Path(logs, backend)) for backend in backends]
    sys.exit(not all(results))
