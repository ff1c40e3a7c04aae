"""Dynamo's SGLang worker: what it needs of a newer SGLang, and where it takes further routes.

Dynamo 1.6 and 1.7 are written for SGLang 0.5. Their worker loads plugins when it builds its
engine, and only after that does it use the three names that SGLang 1.0 has moved.
"""

import importlib.metadata
import logging
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from functools import wraps
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import (
    StartupError,
    apply_hook,
    describes,
    require_api,
    requires,
)
from sgl_dsv4_pools.config.releases import gets_every_feature

logger = logging.getLogger(__name__)

# In place of features, as only Dynamo's worker process needs these.
BRIDGE, WORKER_ROUTES = "Dynamo bridge", "Dynamo routes"
Route = Callable[[dict[str, Any]], Awaitable[Mapping[str, Any]]]
_MAIN, _HANDLERS = "dynamo.sglang.main", "dynamo.sglang.request_handlers.handler_base"

requires("srt.managers", "schedule_batch req_types.MultimodalProcessorOutput", needed_by=(BRIDGE,))


@describes("srt.entrypoints.engine.Engine", needed_by=(BRIDGE,))
class BridgedEngine(Protocol):
    def async_generate(self, *args: object, **kwargs: object) -> object: ...
    @staticmethod
    def _launch_subprocesses(server_args: Any, *args: object) -> object: ...


@describes("srt.managers.tokenizer_manager.TokenizerManager", needed_by=(BRIDGE,))
class BridgedTokenizerManager(Protocol):
    model_config: Any

    def constructor(self, server_args: object, *rest: object) -> None: ...


@describes("srt.server_args.ServerArgs", needed_by=(BRIDGE, WORKER_ROUTES))
class WorkerArgs(Protocol):
    tokenizer_worker_num: int

    def resolved_dict(self) -> dict[str, Any]: ...


@describes("srt.managers.tokenizer_manager.TokenizerManager", needed_by=(WORKER_ROUTES,))
class WorkerTokenizerManager(Protocol):
    server_args: WorkerArgs

    async def get_internal_state(self) -> list[dict[str, Any]]: ...


def is_dynamo_worker() -> bool:
    return _MAIN in sys.modules


def needs_bridge(dynamo_requirements: list[str], sglang_release: str) -> bool:
    """Whether Dynamo's package asks for an SGLang before 1.0, and has been given a later one."""
    pins = (re.match(r"sglang(?:\[.*\])?==([\d.]+)", each) for each in dynamo_requirements)
    is_for_older = any(pin and not gets_every_feature(pin[1]) for pin in pins)
    return is_for_older and gets_every_feature(sglang_release)


def bridge_if_needed(release: str) -> None:
    if not needs_bridge(importlib.metadata.requires("ai-dynamo") or [], release):
        return
    require_api([BRIDGE], release)
    from sglang.srt.managers import req_types, schedule_batch

    vars(schedule_batch)["MultimodalProcessorOutput"] = req_types.MultimodalProcessorOutput
    apply_hook(BridgedTokenizerManager.constructor, "AFTER", _add_context_len)
    apply_hook(BridgedEngine.async_generate, "AROUND", _rename_dp_rank)
    apply_hook(BridgedEngine._launch_subprocesses, "BEFORE", _refuse_gateways)


def add_worker_routes(routes_for: Callable[[WorkerTokenizerManager], Mapping[str, Route]]) -> None:
    """Each is served below `/engine/` on the worker's system port."""
    try:
        handler_class = sys.modules[_HANDLERS].BaseWorkerHandler
        register_own = handler_class.register_engine_routes
    except (KeyError, AttributeError):
        logger.warning(
            "dsv4-pools: this Dynamo takes no routes from us, so its worker cannot report "
            "readiness, nor answer dsv4-pools verify and check --live"
        )
        return

    @wraps(register_own)
    def register(handler: Any, runtime: Any) -> None:
        register_own(handler, runtime)
        for path, route in routes_for(handler.engine.tokenizer_manager).items():
            runtime.register_engine_route(path, route)

    handler_class.register_engine_routes = register


def _add_context_len(_: None, manager: Any, *__: object, **___: object) -> None:
    manager.context_len = manager.model_config.context_len


def _rename_dp_rank(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
    if "data_parallel_rank" in kwargs:
        kwargs["routed_dp_rank"] = kwargs.pop("data_parallel_rank")
    return stock(*args, **kwargs)


def _refuse_gateways(_: type, server_args: WorkerArgs, *__: object, **___: object) -> None:
    if server_args.tokenizer_worker_num > 1:
        raise StartupError(
            "dsv4-pools: Dynamo's gateway processes load no plugins, and this Dynamo cannot serve "
            "on SGLang 1.0 without one. Drop --gateway-workers and --tokenizer-worker-num."
        )
