"""In SGLang's data-parallel controller: send a request to the rank that has its prefix.

`--load-balance-method` still runs for every request. What it chooses is a proposal, which is
replaced as the request is sent. Health checks do not come this way.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.compat.routing import (
    ControllerFunctions,
    DataParallelController,
    TokenizedGenerateReqInput,
)
from sgl_dsv4_pools.routing.backlogs import Backlogs
from sgl_dsv4_pools.routing.decode_router import DecodeRouter
from sgl_dsv4_pools.routing.load import Backlog
from sgl_dsv4_pools.routing.prefill_router import PrefillRouter
from sgl_dsv4_pools.routing.prefixes import Prefixes, prefix_hashes
from sgl_dsv4_pools.routing.rooms import RoomTable

Choose = Callable[[TokenizedGenerateReqInput, int], int]  # a request's rank, from SGLang's choice


class _Prompt(NamedTuple):
    prefixes: Prefixes
    tokens: int


def route_decode(controller: DataParallelController) -> None:
    router = DecodeRouter()

    def choose(req: TokenizedGenerateReqInput, proposed: int) -> int:
        prompt = _prompt_to_route(req)
        return router.pick(*prompt, controller._routable_workers()) if prompt else proposed

    _replace_choices(controller, choose)


def route_prefill(
    controller: DataParallelController, router: PrefillRouter, rooms: RoomTable | None
) -> None:
    """`rooms` is for a PD prefill whose schedulers do not post their rooms."""
    backlogs = Backlogs()

    def pick(req: TokenizedGenerateReqInput, proposed: int) -> int:
        ranks, prompt = controller._routable_workers(), _prompt_to_route(req)
        if prompt is None or proposed not in ranks:
            return proposed
        now_s = time.time()  # the snapshots' clock
        if prompt.prefixes:
            loads = backlogs.read(ranks, controller.load_snapshot_reader.read_all(), now_s)
        else:  # it stays where it is proposed
            loads = dict.fromkeys(ranks, Backlog())
        rank, uncached_tokens = router.pick(*prompt, loads, proposed)
        backlogs.add(rank, Backlog(uncached_tokens, 1, prompt.tokens), now_s)
        return rank

    def choose(req: TokenizedGenerateReqInput, proposed: int) -> int:
        # A router that gives decode prefill's rank expects the request where SGLang puts it.
        is_named = req.routed_dp_rank is not None or req.disagg_prefill_dp_rank is not None
        room = req.bootstrap_room
        if rooms is None or room is None or req.bootstrap_host == FAKE_BOOTSTRAP_HOST:
            return proposed if is_named else pick(req, proposed)
        if is_named:
            rank = rooms.claim(room, proposed, overrule=True)
        elif (known := rooms.get(room)) is None:
            rank = rooms.claim(room, pick(req, proposed))
        else:  # decode may have been told of it
            is_routable = known in controller._routable_workers()
            rank = rooms.claim(room, known if is_routable else proposed, overrule=True)
        req.disagg_prefill_dp_rank = rank  # or the sender fails a request that left its room's rank
        return rank

    _replace_choices(controller, choose)


def _prompt_to_route(req: TokenizedGenerateReqInput) -> _Prompt | None:
    # A session's request has only its new tokens.
    if req.routed_dp_rank is not None or req.session_params is not None or not req.input_ids:
        return None
    namespace = (req.cache_salt, req.extra_key, req.lora_id)
    return _Prompt(prefix_hashes(req.input_ids, namespace), len(req.input_ids))


def _replace_choices(controller: DataParallelController, choose: Choose) -> None:
    """Setting `routed_dp_rank` would be simpler, but `/v1/loads` miscounts such a request."""
    dispatch = controller.dispatching
    dispatched: object = None

    def note(req: TokenizedGenerateReqInput) -> None:
        nonlocal dispatched
        dispatched = req
        try:
            dispatch(req)
        finally:
            dispatched = None

    def send(
        stock: Callable[..., object], socket: object, obj: object, *rest: object, **how: object
    ) -> object:
        if obj is dispatched and isinstance(obj, io_struct.TokenizedGenerateReqInput):
            proposed = controller.workers.index(socket)
            if (rank := choose(obj, proposed)) != proposed:
                _move_budget(controller, obj.input_ids or (), proposed, rank)
                socket = controller.workers[rank]
        return stock(socket, obj, *rest, **how)

    controller.dispatching = note
    apply_hook(ControllerFunctions.sock_send, "AROUND", send)


def _move_budget(
    controller: DataParallelController, token_ids: Sequence[int], proposed: int, rank: int
) -> None:
    """Until the next snapshot, these two methods count a request on the rank that they chose."""
    method, budget = get_parallel().load_balance_method, controller.dp_budget
    if method in ("total_requests", "total_tokens"):
        for at, sign in ((proposed, -1), (rank, 1)):
            budget.total_requests[at] += sign
            if method == "total_tokens":
                budget.total_tokens[at] += sign * len(token_ids)
