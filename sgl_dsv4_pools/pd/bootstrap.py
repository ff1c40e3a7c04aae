"""Prefill's description, served beside SGLang's own bootstrap routes."""

import json
import logging
import threading
from collections.abc import Callable

import requests
from aiohttp import web
from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import CommonKVBootstrapServer
from sgl_dsv4_pools.protocol.description import LIMIT_BYTES, Description, HandshakeError

logger = logging.getLogger(__name__)

PATH = "/dsv4_pools"
_TIMEOUT_S = 5


def add_routes(_: None, server: CommonKVBootstrapServer) -> None:
    """Runs after the bootstrap server's `_setup_routes`."""
    published: list[Description] = []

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

    server.app.router.add_put(PATH, put)
    server.app.router.add_get(PATH, get)


def publish(put: Callable[[str, object], None], route_url: str, description: Description) -> None:
    if envs.SGLANG_RUST_SERVER.get():
        logger.warning(
            "dsv4-pools: SGLang's Rust server cannot publish our layout description, so "
            "decode servers will take this prefill for a stock one"
        )
    else:
        put(route_url.removesuffix("/route") + PATH, json.loads(description.encode()))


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
    url = f"http://{bootstrap_address}{PATH}"
    with requests.get(url, timeout=_TIMEOUT_S, stream=True) as reply:
        if reply.status_code == 404:
            return None
        reply.raise_for_status()
        body = b""
        for chunk in reply.iter_content(LIMIT_BYTES):
            body += chunk
            if len(body) > LIMIT_BYTES:
                break
    return Description.decode(body)
