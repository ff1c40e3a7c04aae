"""A pair behind SGLang's router: `verify`, the running check, and what the dashboards query."""

import json
import threading
from contextlib import ExitStack

import pytest
from support import SMALL
from support.commands import run
from support.connectors import eventually
from support.dashboards import unserved_selectors
from support.servers import ON, routed, start, start_router
from support.surface import RELEASED, keys_of, missing_metrics

from sgl_dsv4_pools.testing.pair import generate_body
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE, write_model

pytestmark = pytest.mark.servers
CHECKED = [ON, "--disaggregation-enable-kv-checksum", "--api-key=key"]
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-size=1"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    write_model(folder / "model", SMALL)
    (folder / "flip").touch()
    flip = f"{FLIP_FILE_VARIABLE}={folder / 'flip'}"
    prefill = [*CHECKED, *HOST_TIER, "--dsv4-pools-checksum-share=50%"]
    decode = [*CHECKED, "--disaggregation-decode-enable-radix-cache", flip]
    with ExitStack() as cleanup:
        pair = start(cleanup, folder, "mooncake", prefill, decode)
        pair.router = start_router(cleanup, folder, pair, "--api-key=key")
        pair.url, pair.flip = f"http://127.0.0.1:{pair.router.port}", folder / "flip"
        assert eventually(lambda: routed(pair.router, [5] * 9), 90), pair.router.log
        yield pair


def verify(pair, *words):
    return run("verify", "--json", "--api-key", "key", pair.url, *words)


def test_verify_proves_every_path_beside_other_requests(fleet, cold):
    answers, cases = [], cold[0][:16]
    client = threading.Thread(
        target=lambda: answers.extend(routed(fleet.router, p) for p, _ in cases)
    )
    client.start()
    result = verify(fleet)
    client.join()
    paths = [(row["role"], row["path"], row["outcome"]) for row in result.json["paths"]]
    assert sorted(paths) == [
        *(("decode", path, "proved") for path in ("delta", "received")),
        *(("prefill", path, "proved") for path in ("gathered", "host", "zero-copy")),
    ]
    assert result.status == 0
    assert set(RELEASED["verify_keys"].split()) <= keys_of(result.json)
    assert answers == [answer for _, answer in cases]


def test_verify_wants_the_key_and_both_roles(fleet):
    decode = f"127.0.0.1:{fleet.decode.port}"
    run("verify", fleet.url, "--server", decode).assert_refused("--api-key")
    verify(fleet, "--server", decode).assert_refused("no prefill server")


@pytest.mark.parametrize("entry", ["c4_indexer/4", "window/1", "c128_state/3"])
def test_a_bit_flipped_on_the_way_is_named_by_verify_and_by_the_running_check(fleet, entry):
    failures = "sglang:dsv4_pools_failed_handoffs_total", 'cause="checksum"'
    before, errors = fleet.decode.metric(*failures), []
    fleet.flip.write_text(f"arrived:{entry}")
    try:
        result = verify(fleet)
        for number in range(12):
            errors.append(str(fleet.submit(generate_body([7 + number] * 300))[1].exception()))
    finally:
        fleet.flip.write_text("")
    assert result.status == 1
    assert {row["detail"] for row in result.json["paths"] if row["outcome"] == "differs"} == {
        f"in {entry}"
    }
    named = [error for error in errors if f"KV checksum mismatch in {entry}" in error]
    assert 0 < len(named) == len(errors) - errors.count("None") < 12  # about half are checked
    assert fleet.decode.metric(*failures) >= before + len(named)


def test_check_takes_the_router(fleet):
    result = run("check", "--json", "--live", fleet.url, "--api-key", "key")
    assert (result.status, result.json["findings"]) == (0, [])


def test_both_are_ready(fleet):
    for server in (fleet.prefill, fleet.decode):
        assert server.request("GET", RELEASED["ready_route"]) == "ready"


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_released_metrics_and_server_info_are_served(fleet, role):
    server, released = getattr(fleet, role), RELEASED["metrics_by_role"][role]
    assert missing_metrics(server.request("GET", "/metrics"), released) == set()
    (state,) = json.loads(server.request("GET", "/server_info"))["internal_states"]
    assert set(RELEASED["server_info_keys"].split()) <= set(state["dsv4_pools"])


def test_every_metric_that_a_panel_or_alert_queries_is_served(fleet):
    routed(fleet.router, [9] * 600)
    text = "".join(server.request("GET", "/metrics") for server in (fleet.prefill, fleet.decode))
    assert unserved_selectors(text) == []
