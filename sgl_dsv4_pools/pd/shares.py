"""On decode: keeping back the requests of a prefill that has its share of this rank's memory.

A request that is kept back polls as still bootstrapping. SGLang agrees on polls over its ranks,
so each rank may decide from what it alone knows.
"""

import math
import time

from sglang.srt.disaggregation import decode as stock_decode
from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, DecodePreallocQueue, DecodeRequest
from sgl_dsv4_pools.pd.timeouts import release_timeout_s
from sgl_dsv4_pools.pd.trouble import Trouble
from sgl_dsv4_pools.protocol.shares import SHARE, Claim, Load, Verdict, total, verdicts

# What we note on a receiver.
_LOAD, _KEPT_BACK, _STUCK_SINCE = "dsv4_pools_load", "dsv4_pools_kept_back", "dsv4_pools_stuck"
# In release timeouts. The memory of a prefill that has exited is free soon after the first.
_PATIENCE = 2
_WAY_OUT = "Restart the prefill that decode's log names as not having stopped its writes."


def note_arrival(queue: DecodePreallocQueue, request: DecodeRequest) -> None:
    receiver = request.kv_receiver
    if hasattr(receiver, "prefill_info"):  # a health check's has no peer
        tokens, windows = queue._prealloc_required(request.req)
        setattr(receiver, _LOAD, Load(1, tokens, max(windows.values(), default=0)))
        setattr(receiver, _KEPT_BACK, True)


def is_kept_back(receiver: CommonKVReceiver) -> bool:
    return getattr(receiver, _KEPT_BACK, False)


def share_out(queue: DecodePreallocQueue, trouble: Trouble) -> None:
    """Before each poll of the requests that wait for memory."""
    transfers, now = queue.transfer_queue, time.monotonic()
    failed = [entry for entry in transfers._deferred_releases.items() if _has_peer(entry[0])]
    overdue = [
        _claim(request) for request, since, *_ in failed if now > since + release_timeout_s()
    ]
    is_starved = bool(overdue) and not total(overdue).fits(_capacity(queue).times(SHARE))
    trouble.starved(
        f"failed requests hold most of the KV cache. {_WAY_OUT}" if is_starved else None
    )
    if not queue.queue:
        return
    statuses, waiting = queue.kv_manager.request_status, []
    for request in filter(_has_peer, queue.queue.items()):
        request.waiting_for_input = False  # the poll sets it again
        setattr(request.kv_receiver, _KEPT_BACK, True)
        if statuses.get(request.kv_receiver.bootstrap_room) == KVPoll.WaitingForInput:
            waiting.append(request)
    held = [_claim(request) for request, *_ in failed]
    receiving = [_claim(request) for request in transfers.queue.items() if _has_peer(request)]
    judged = verdicts(_capacity(queue), held, receiving, list(map(_claim, waiting)))
    for request, verdict in zip(waiting, judged, strict=True):
        receiver = request.kv_receiver
        setattr(receiver, _KEPT_BACK, verdict is not Verdict.GO)
        if verdict is not Verdict.STUCK:
            vars(receiver).pop(_STUCK_SINCE, None)
        elif now > vars(receiver).setdefault(_STUCK_SINCE, now) + _PATIENCE * release_timeout_s():
            reason = f"timed out waiting for memory that failed requests hold. {_WAY_OUT}"
            queue.kv_manager.record_failure(receiver.bootstrap_room, reason)
            receiver.abort()


def _has_peer(request: DecodeRequest) -> bool:
    return hasattr(request.kv_receiver, _LOAD)


def _claim(request: DecodeRequest) -> Claim:
    """By SGLang's record of the prefill, which is a new one after a restart."""
    receiver = request.kv_receiver
    new_tokens = min(request.req.sampling_params.max_new_tokens, stock_decode.CLIP_MAX_NEW_TOKEN)
    return Claim(id(receiver.prefill_info), getattr(receiver, _LOAD), new_tokens)


def _capacity(queue: DecodePreallocQueue) -> Load:
    slots, allocator = queue.req_to_token_pool, queue.token_to_kv_pool_allocator
    swa_tokens = getattr(allocator, "size_swa", 0) or math.inf
    metadata_rows = queue.req_to_metadata_buffer_idx_allocator.size
    requests = min(slots.size + slots.pre_alloc_size, metadata_rows)
    return Load(requests, queue.max_total_num_tokens, swa_tokens)
