"""What SGLang calls in every process. With the flag off it adds our flags and no more."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import sglang

from sgl_dsv4_pools.compat import dynamo
from sgl_dsv4_pools.compat.api_check import StartupError, apply_hook, path_of, require_api
from sgl_dsv4_pools.compat.checksum import PDArgumentFunctions, allow_checksum
from sgl_dsv4_pools.compat.routing import DataParallelController, RoomBootstrapServer
from sgl_dsv4_pools.compat.server import READY_ROUTE, Scheduler, ServerArgs, TokenizerManager
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off, refuse_unavailable
from sgl_dsv4_pools.config.features import CHECKSUM, HOST_DIR, PAIRING, POOLS, PREFILL_AFFINITY
from sgl_dsv4_pools.config.flags import Settings, add_flags, given_flags, read_settings
from sgl_dsv4_pools.config.releases import gets_every_feature
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import DEFAULT_MEMORY_FRACTION

logger = logging.getLogger(__name__)

# ServerArgs pickles its underscored attributes, which is how the flags reach every rank.
_FLAGS_ATTRIBUTE = "_dsv4_pools_flags"
_FRACTION_ATTRIBUTE = "_dsv4_pools_memory_fraction"
_FRACTION = "hicache_host_memory_fraction"


def register() -> None:
    enabled = _launch_settings({}).enabled
    try:
        apply_hook(ServerArgs.add_cli_args, "AFTER", _add_flags)
        apply_hook(ServerArgs.from_cli_args, "AFTER", _keep_flags)
        # A scheduler's process has imported its module by now. Others need not pay for it.
        if enabled or path_of(Scheduler).rpartition(".")[0] in sys.modules:
            apply_hook(Scheduler.constructor, "AROUND", _start_scheduler)
        if path_of(DataParallelController).rpartition(".")[0] in sys.modules:
            apply_hook(DataParallelController.constructor, "AFTER", _start_controller)
        if path_of(TokenizerManager).rpartition(".")[0] in sys.modules:
            _follow_tokenizers()
        if enabled and dynamo.is_dynamo_worker():
            _serve_under_dynamo()
    except StartupError as error:
        if enabled:
            raise SystemExit(str(error)) from error  # SGLang swallows any Exception here
        raise


def _launch_settings(flags: dict[str, str]) -> Settings:
    try:
        settings = read_settings(flags, os.environ)
        if settings.enabled:
            refuse_unavailable(settings, sglang.__version__)
            # Checked before any scheduler starts: one whose hook had moved would run unawares.
            require_api([POOLS], sglang.__version__)
            if PAIRING not in settings.disabled:
                _serve_descriptions()
                _follow_tokenizers()
            if (
                gets_every_feature(sglang.__version__)
                and not {PAIRING, CHECKSUM} & settings.disabled
            ):
                _allow_checksum()
            if gets_every_feature(sglang.__version__) and PREFILL_AFFINITY not in settings.disabled:
                _follow_bootstrap_server()
    except ConfigError as error:
        raise SystemExit(f"dsv4-pools: {error}") from None
    except StartupError as error:
        raise SystemExit(str(error)) from None
    return settings


@cache
def _serve_descriptions() -> None:
    """Prefill's bootstrap server runs in the launcher's process, not in a scheduler's."""
    from sgl_dsv4_pools.compat.connectors import CommonKVBootstrapServer
    from sgl_dsv4_pools.pd.bootstrap import add_routes

    apply_hook(CommonKVBootstrapServer._setup_routes, "AFTER", add_routes)


@cache
def _follow_bootstrap_server() -> None:
    apply_hook(RoomBootstrapServer.run, "BEFORE", _start_bootstrap_server)


def _serve_under_dynamo() -> None:
    from sgl_dsv4_pools.pd.routes import worker_routes

    require_api([dynamo.WORKER_ROUTES], sglang.__version__)
    dynamo.bridge_if_needed(sglang.__version__)
    dynamo.add_worker_routes(worker_routes)


def _require_ready_route() -> None:
    try:
        require_api([READY_ROUTE], sglang.__version__)
    except StartupError as error:
        raise SystemExit(str(error)) from None


@cache
def _follow_tokenizers() -> None:
    apply_hook(TokenizerManager.constructor, "AFTER", _start_tokenizer)


@cache
def _report_rejections() -> None:
    from sgl_dsv4_pools.pd.prefill.rejections import report_rejections

    apply_hook(TokenizerManager.generate_request, "AROUND", report_rejections)


@cache
def _allow_checksum() -> None:
    apply_hook(PDArgumentFunctions.handle_pd_disaggregation, "AROUND", allow_checksum)


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.set_defaults(**{_FRACTION_ATTRIBUTE: parser.get_default(_FRACTION)})


def _keep_flags(server_args: ServerArgs, _: type, args: argparse.Namespace) -> None:
    flags = given_flags(args)
    enabled = _launch_settings(flags).enabled
    if enabled and getattr(args, "disaggregation_mode", "null") != "null":
        from sgl_dsv4_pools.pd.routes import add_ready_route

        _require_ready_route()
        add_ready_route()
    if not enabled:
        if flags:
            logger.warning("dsv4-pools: %s has no effect without --enable-dsv4-pools", min(flags))
    elif getattr(args, "use_ray", False):
        raise SystemExit(
            "dsv4-pools: SGLang loads no plugins in Ray actors. "
            "Drop --use-ray or --enable-dsv4-pools."
        )
    if flags:
        setattr(server_args, _FLAGS_ATTRIBUTE, flags)
    # By identity: a typed 0.8 equals the default, and only a typed one bounds a size.
    fraction = getattr(args, _FRACTION, None)
    if enabled and fraction is not getattr(args, _FRACTION_ATTRIBUTE, fraction):
        setattr(server_args, _FRACTION_ATTRIBUTE, fraction)


def _start_scheduler(
    init: Callable[..., None],
    scheduler: Scheduler,
    server_args: ServerArgs,
    *args: object,
    **kwargs: object,
) -> None:
    settings = _settings_of(server_args)
    if not settings.enabled:
        init(scheduler, server_args, *args, **kwargs)
        return
    from sgl_dsv4_pools.plugin.start import Startup  # imports our pools, so only when asked for

    # Dynamo configures SGLang's logger alone, and ours would be silent.
    logging.getLogger("sgl_dsv4_pools").parent = logging.getLogger("sglang")
    start = Startup(
        replace(
            settings,
            host_memory_fraction=settings.host_memory_fraction or _given_fraction(server_args),
        ),
        scheduler,
    )
    start.apply_hooks()
    init(scheduler, server_args, *args, **kwargs)
    start.finish()


def _start_tokenizer(_: None, tokenizer: Any, server_args: Any, *__: object, **___: object) -> None:
    settings = _settings_of(server_args)
    roles = frozenset({server_args.disaggregation_mode} - {"null"})
    kind = ServerKind(sglang.__version__, roles, server_args.disaggregation_transfer_backend)
    if settings.enabled and PAIRING not in reasons_off(settings, kind):
        _report_rejections()
    if settings.enabled and settings.host_dir and HOST_DIR not in settings.disabled:
        from sgl_dsv4_pools.hicache.node.shutdown import stop_schedulers_gently

        require_api([HOST_DIR], sglang.__version__)
        stop_schedulers_gently(tokenizer)


def _start_controller(
    _: None, controller: DataParallelController, server_args: Any, *__: object, **___: object
) -> None:
    settings = _settings_of(server_args)
    if settings.enabled and gets_every_feature(sglang.__version__):
        from sgl_dsv4_pools.plugin.routing import start_controller

        start_controller(controller, settings)


def _start_bootstrap_server(server: RoomBootstrapServer) -> None:
    from sglang.srt.runtime_context import get_server_args

    from sgl_dsv4_pools.plugin.routing import start_bootstrap_server

    start_bootstrap_server(server, _settings_of(get_server_args()))


def _settings_of(server_args: object) -> Settings:
    return read_settings(getattr(server_args, _FLAGS_ATTRIBUTE, {}), os.environ)


def _given_fraction(server_args: ServerArgs) -> float | None:
    """Without our parser, as under Dynamo, the command line tells; a scheduler inherits it."""
    value = getattr(server_args, _FRACTION, None)
    is_typed = any(word.startswith("--hicache-host-memory-f") for word in sys.argv)
    fallback = value if is_typed or value != DEFAULT_MEMORY_FRACTION else None
    return getattr(server_args, _FRACTION_ATTRIBUTE, fallback)
