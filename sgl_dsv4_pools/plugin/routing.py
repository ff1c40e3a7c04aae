"""Starting the features that choose a DP rank, which run outside the schedulers."""

import os

import sglang
from sglang.srt.runtime_context import get_disagg, get_parallel

from sgl_dsv4_pools.compat.api_check import StartupError, require_api
from sgl_dsv4_pools.compat.routing import FOLLOW_ROOM, DataParallelController, RoomBootstrapServer
from sgl_dsv4_pools.config.availability import reasons_off
from sgl_dsv4_pools.config.features import AFFINITY, HOST_SHARING, NEIGHBOURS, PREFILL_AFFINITY
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.hicache import why_stock_path, why_stock_pools
from sgl_dsv4_pools.hicache.settings import setting
from sgl_dsv4_pools.plugin.start import this_server
from sgl_dsv4_pools.routing.controller import route_decode, route_prefill
from sgl_dsv4_pools.routing.prefill_router import PrefillRouter
from sgl_dsv4_pools.routing.rooms import RoomTable, answer_from_table


def start_controller(controller: DataParallelController, settings: Settings) -> None:
    if get_parallel().node_rank:  # only the first node's controller gets requests
        return
    if _is_on(AFFINITY, settings):
        route_decode(controller)
    elif _is_on(PREFILL_AFFINITY, settings):
        router = PrefillRouter(
            decodes=not this_server().roles, reads_neighbours=_all_are_neighbours(settings)
        )
        route_prefill(controller, router, _open_rooms() if _follows_rooms() else None)


def start_bootstrap_server(server: RoomBootstrapServer, settings: Settings) -> None:
    if _is_on(PREFILL_AFFINITY, settings) and _follows_rooms():
        answer_from_table(server)


def _is_on(feature: str, settings: Settings) -> bool:
    if not settings.enabled or feature in reasons_off(settings, this_server()):
        return False
    require_api([feature], sglang.__version__)
    return True


def _all_are_neighbours(settings: Settings) -> bool:
    """Whether every DP rank can copy any other's prefix. If unsure, the router must assume not."""
    off = reasons_off(settings, this_server())
    shares_copy = get_parallel().attn_tp_size == 1 or HOST_SHARING not in off
    has_our_pools = not (why_stock_path(setting, sglang.__version__) or why_stock_pools(setting))
    return NEIGHBOURS not in off and shares_copy and has_our_pools and get_parallel().nnodes == 1


def _follows_rooms() -> bool:
    return "prefill" in this_server().roles and get_parallel().load_balance_method == FOLLOW_ROOM


def _open_rooms() -> RoomTable:
    """The launcher runs the bootstrap server, and the ranks have registered with it by now."""
    try:
        return RoomTable.open(os.getppid(), get_disagg().disaggregation_bootstrap_port)
    except OSError as error:
        raise StartupError(
            f"dsv4-pools: the DP controller cannot share memory with the bootstrap server "
            f"({error}). Pass --load-balance-method round_robin, or "
            f"--dsv4-pools-disable {PREFILL_AFFINITY}."
        ) from error
