"""In prefill's tokenizer manager: telling the ranks of a request that this server turned away.

Decode would wait for it until its timeout. The notice travels as an abort, which SGLang takes to
every rank, and whose id matches no request.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.runtime_context import get_disagg

from sgl_dsv4_pools.compat.server import TokenizerManager

Replies = AsyncGenerator[Any, None]
_PREFIX = "dsv4-pools-rejected-room-"
_FAILED_TRANSFER = HTTPStatus.INTERNAL_SERVER_ERROR  # of which decode knows already
_DUPLICATE = "Duplicate request ID"  # its room may be that of the request that runs


def report_rejections(
    stock: Callable[..., Replies], manager: TokenizerManager, obj: Any, request: object = None
) -> Replies:
    """Around `generate_request`."""
    replies = stock(manager, obj, request)
    is_prefill = get_disagg().disaggregation_mode == "prefill"
    return _watched(replies, manager, obj) if is_prefill else replies


def rejected_room(abort: Any) -> int | None:
    room = abort.rid.removeprefix(_PREFIX)
    return int(room) if room != abort.rid and room.isdecimal() and abort.abort_message else None


async def _watched(replies: Replies, manager: TokenizerManager, obj: Any) -> Replies:
    def report(status: int | None, why: object, place: int | None = None) -> None:
        rooms = getattr(obj, "bootstrap_room", None)
        if not isinstance(rooms, list):
            rooms = [rooms]
        elif place is not None:
            rooms = rooms[place : place + 1]
        for room in rooms:
            if room is not None and status not in (None, _FAILED_TRANSFER):
                notice = AbortReq(rid=f"{_PREFIX}{room}", abort_message=str(why))
                manager._dispatch_to_scheduler(notice)

    try:
        async with aclosing(replies):
            async for reply in replies:
                if isinstance(reply, dict):  # a stream states its error, and does not raise it
                    end = reply.get("meta_info", {}).get("finish_reason") or {}
                    report(end.get("status_code"), end.get("message"), reply.get("index"))
                yield reply
    except HTTPException as error:
        report(error.status_code, error.detail)
        raise
    except Exception as error:
        if not str(error).startswith(_DUPLICATE):
            report(HTTPStatus.BAD_REQUEST, error)
        raise
