"""The routes that we add to SGLang's HTTP server, or to a Dynamo worker's system port."""

from collections.abc import Mapping
from typing import Any

import sglang
from fastapi.responses import PlainTextResponse

from sgl_dsv4_pools.compat.dynamo import Route, WorkerTokenizerManager
from sgl_dsv4_pools.config.sglang_settings import SETTINGS
from sgl_dsv4_pools.protocol.description import STATE_KEY
from sgl_dsv4_pools.protocol.readiness import INFO_ROUTE, READY_ROUTE, why_not_ready


class NotReady(RuntimeError):
    """Dynamo answers an exception with HTTP 500, and has no other way to fail a probe."""


def add_ready_route() -> None:
    from sglang.srt.entrypoints import http_server

    async def ready() -> PlainTextResponse:
        reason = why_not_ready(await _our_states(http_server.get_global_state().tokenizer_manager))
        return PlainTextResponse(reason, status_code=503) if reason else PlainTextResponse("ready")

    http_server.app.add_api_route(f"/{READY_ROUTE}", ready)


def worker_routes(manager: WorkerTokenizerManager) -> Mapping[str, Route]:
    async def ready(_: object) -> dict[str, Any]:
        if reason := why_not_ready(await _our_states(manager)):
            raise NotReady(reason)
        return {"status": "ready"}

    async def server_info(_: object) -> dict[str, Any]:
        """The port takes no key, so this is only what `verify` and `check --live` read."""
        values = manager.server_args.resolved_dict()
        names = (flag[2:].replace("-", "_") for flag in SETTINGS if flag.startswith("--"))
        return {
            **{name: values[name] for name in names if name in values},
            "launcher": "dynamo",
            "version": sglang.__version__,
            "internal_states": [
                {STATE_KEY: state} for state in await _our_states(manager) if state
            ],
        }

    return {READY_ROUTE: ready, INFO_ROUTE: server_info}


async def _our_states(manager: WorkerTokenizerManager) -> list[dict[str, Any]]:
    return [state.get(STATE_KEY, {}) for state in await manager.get_internal_state()]
