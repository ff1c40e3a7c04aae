"""In decode's data-parallel controller: send a conversation back to the rank that has it."""

import zlib
from array import array
from collections.abc import Callable, Iterator

from sgl_dsv4_pools.compat.decode import DataParallelController, TokenizedGenerateReqInput
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.routing.prefix_router import STEP_PAGES, PrefixRouter

_STEP = STEP_PAGES * LOGICAL_PAGE_TOKENS


def route_by_prefix(controller: DataParallelController) -> None:
    router = PrefixRouter()
    dispatch: Callable[[TokenizedGenerateReqInput], None] = controller.dispatching

    def dispatch_by_prefix(req: TokenizedGenerateReqInput) -> None:
        ranks = controller._routable_workers()
        if req.routed_dp_rank is None and req.input_ids is not None and ranks:
            req.routed_dp_rank = router.pick(list(_prefixes(req)), len(req.input_ids), ranks)
        dispatch(req)

    controller.dispatching = dispatch_by_prefix


def _prefixes(req: TokenizedGenerateReqInput) -> Iterator[int]:
    tokens, digest = memoryview(array("q", req.input_ids or ())), 0
    for stop in range(_STEP, len(tokens) + 1, _STEP):
        yield (digest := zlib.crc32(tokens[stop - _STEP : stop], digest))
