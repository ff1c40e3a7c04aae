"""Answers that real servers do not give. `tests/servers` checks real ones."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.commands import run

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.protocol.description import Description
from sgl_dsv4_pools.testing.network import free_port

INFO = {"disaggregation_mode": "prefill", "model_path": "deepseek-ai/DeepSeek-V4-Pro"}
DECODE = INFO | {"disaggregation_mode": "decode"}


@pytest.fixture
def serve(cleanup):
    def start(body, key=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                allowed = key is None or self.headers["Authorization"] == f"Bearer {key}"
                self.send_response(200 if allowed else 401)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            def log_message(self, *_):
                pass

        server = cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cleanup.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    return start


def test_stock_servers_are_checked_by_their_flags(serve):
    decode = serve(DECODE | {"enable_deepseek_v4_fp4_indexer": True}, key="k")
    run("check", "--live", prefill := serve(INFO), decode).assert_refused("--api-key")
    result = run("check", "--json", "--live", prefill, decode, "--api-key", "k")
    (error,) = result.findings("error")
    assert "indexer format" in error["message"]
    assert len(result.findings("warning")) == 2


def test_swapped_urls_and_a_later_handshake_are_errors(serve):
    assert "prefill's URL first" in run("check", "--live", serve(DECODE), serve(INFO)).out
    later = serve(INFO | {"internal_states": [{"dsv4_pools": {"version": 2}}]})
    assert "version 2" in run("check", "--live", later, serve(DECODE)).out


def test_what_is_no_sglang_server_is_refused(serve):
    for url, cause in (
        (f"http://127.0.0.1:{free_port()}", "refused"),
        ("file:///x", "not an http"),
        (serve(b"<html>"), "not valid JSON"),
        (serve([]), "not an SGLang server"),
    ):
        run("check", "--live", url, url).assert_refused(cause)


def test_a_router_stands_for_its_servers_and_each_prefill_meets_each_decode(serve):
    odd = serve(DECODE | {"enable_deepseek_v4_fp4_indexer": True})
    servers = [serve(INFO), serve(DECODE), serve(INFO), odd]
    router = serve({"workers": [{"url": f"http://{url}@0"} for url in servers]})
    for urls in ([router], servers):
        result = run("check", "--json", "--live", *urls)
        assert (result.status, result.json["deployments"]) == (1, 4)
        assert [odd in error["message"] for error in result.findings("error")] == [True, True]


def test_verify_does_not_pass_servers_that_it_cannot_prove(serve):
    router = serve({"workers": [{"url": serve(INFO)}, {"url": serve(DECODE)}]})
    result = run("verify", "--json", router)
    assert (result.status, result.json["canaries"]) == (1, 0)
    assert {row["outcome"] for row in result.json["paths"]} == {"not reached"}


def test_the_canaries_of_a_recent_verify_do_not_count_against_the_handshakes_limit(serve):
    state = json.loads(Description.of(Layout(PRESETS["pro"]), backend="nixl").encode())
    ours = {"internal_states": [{"dsv4_pools": state | {"canaries": ["digests " * 10_000]}}]}
    result = run("check", "--json", "--live", serve(INFO | ours), serve(DECODE | ours))
    assert result.findings("error") == []
