"""A route beside `/health`, for a readiness probe: can this server pair with any peer?"""

from fastapi.responses import PlainTextResponse
from sglang.srt.entrypoints import http_server

from sgl_dsv4_pools.protocol.description import STATE_KEY

PATH = "/dsv4_pools/ready"


def add_route() -> None:
    http_server.app.add_api_route(PATH, _ready)


async def _ready() -> PlainTextResponse:
    states = await http_server.get_global_state().tokenizer_manager.get_internal_state()
    reasons = [state.get(STATE_KEY, {}).get("not_ready") for state in states]
    if reasons and all(reasons):
        return PlainTextResponse(reasons[0], status_code=503)
    return PlainTextResponse("ready")
