"""Prefill's description and its weights' digests, served beside SGLang's own bootstrap routes."""

import json
import logging
import threading
from collections.abc import Callable

import requests
from aiohttp import web
from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import CommonKVBootstrapServer
from sgl_dsv4_pools.protocol.description import LIMIT_BYTES, Description, HandshakeError
from sgl_dsv4_pools.protocol.messages import decode_weights
from sgl_dsv4_pools.protocol.weights import WeightDigests

logger = logging.getLogger(__name__)

PATH = "/dsv4_pools"
_WEIGHTS_PATH = f"{PATH}/weights"
_TIMEOUT_S = 5


def add_routes(_: None, server: CommonKVBootstrapServer) -> None:
    """Runs after the bootstrap server's `_setup_routes`."""
    published: list[Description] = []
    weights: dict[str, int] = {}  # each pipeline stage adds its layers

    async def put(request: web.Request) -> web.Response:
        try:
            description = Description.decode(await request.read())  # aiohttp stops at 1 MiB
        except HandshakeError as error:
            return web.Response(status=400, text=str(error))
        if published and published[0] != description:
            return web.Response(status=400, text="the prefill ranks' cache layouts differ")
        published[:] = [description]
        return web.Response(text="OK")

    async def get(_: web.Request) -> web.Response:
        if not published:
            return web.Response(status=404)
        return web.Response(body=published[0].encode(), content_type="application/json")

    async def put_weights(request: web.Request) -> web.Response:
        try:
            weights.update(decode_weights(await request.read()))
        except HandshakeError as error:
            return web.Response(status=400, text=str(error))
        return web.Response(text="OK")

    async def get_weights(_: web.Request) -> web.Response:
        return web.json_response(weights)

    server.app.router.add_put(PATH, put)
    server.app.router.add_get(PATH, get)
    server.app.router.add_put(_WEIGHTS_PATH, put_weights)
    server.app.router.add_get(_WEIGHTS_PATH, get_weights)


def publish(put: Callable[[str, object], None], route_url: str, description: Description) -> None:
    if envs.SGLANG_RUST_SERVER.get():
        logger.warning(
            "dsv4-pools: SGLang's Rust server cannot publish our layout description, so "
            "decode servers will take this prefill for a stock one"
        )
    else:
        put(route_url.removesuffix("/route") + PATH, json.loads(description.encode()))


def publish_weights(route_url: str, weights: WeightDigests) -> None:
    url = route_url.removesuffix("/route") + _WEIGHTS_PATH
    requests.put(url, json=dict(weights), timeout=_TIMEOUT_S)


def claim_room(route_url: str, room: int, dp_rank: int) -> None:
    """As a sender does for its own, so that decode finds a rank to ask."""
    url = route_url.removesuffix("/route") + "/register_dp_rank"
    how = {"json": {"bootstrap_room": room, "dp_rank": dp_rank}, "timeout": _TIMEOUT_S}
    threading.Thread(target=requests.post, args=(url,), kwargs=how, daemon=True).start()


def answers(bootstrap_address: str) -> bool:
    """Any reply will do, and so will a refused connection: neither keeps the caller waiting."""
    try:
        requests.get(f"http://{bootstrap_address}{PATH}", timeout=_TIMEOUT_S, stream=True).close()
    except requests.RequestException as error:
        return not isinstance(error, requests.Timeout)
    return True


def fetch_description(bootstrap_address: str) -> Description | None:
    """None for a prefill that has no plugin. Raises `requests.RequestException` to retry."""
    body = _fetch(f"http://{bootstrap_address}{PATH}")
    return None if body is None else Description.decode(body)


def fetch_weights(bootstrap_address: str) -> WeightDigests:
    return decode_weights(_fetch(f"http://{bootstrap_address}{_WEIGHTS_PATH}") or b"{}")


def _fetch(url: str) -> bytes | None:
    with requests.get(url, timeout=_TIMEOUT_S, stream=True) as reply:
        if reply.status_code == 404:
            return None
        reply.raise_for_status()
        body = b""
        for chunk in reply.iter_content(LIMIT_BYTES):
            body += chunk
            if len(body) > LIMIT_BYTES:
                break
    return body
