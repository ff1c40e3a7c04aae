"""On decode: keeping back the requests of a prefill that has its share of this rank's memory.

A request that is kept back polls as still bootstrapping. SGLang agrees on polls over its ranks,
so each rank may decide from what it alone knows.
"""

import copy
import math
import secrets
import time
from collections.abc import Hashable
from dataclasses import dataclass

from sglang.srt.disaggregation import decode as stock_decode
from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import (
    CommonKVReceiver,
    DecodePreallocQueue,
    DecodeRequest,
    KVManager,
)
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div, pages_before_window
from sgl_dsv4_pools.pd.deferred_release import release_timeout_s
from sgl_dsv4_pools.pd.health import Health
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.shares import SHARE, Claim, Load, Verdict, total, verdicts

_STANDING = "dsv4_pools_standing"  # on a receiver
# In release timeouts. The memory of a prefill that has exited is free soon after the first.
_PATIENCE = 2
_WAY_OUT = "Restart the prefill that decode's log names as not having stopped its writes."
_PROBE_TIMEOUT_S = 2.0


@dataclass(slots=True)
class _Standing:
    claim: Claim  # whose prefill is None until the request has met it
    is_kept_back: bool = True
    has_answer: bool = False  # its prefill rank has answered since the request came
    stuck_since: float = math.inf


@dataclass
class _Probe:
    """An abort for a room that does not exist, which any prefill that runs acknowledges."""

    receiver: CommonKVReceiver
    standings: list[_Standing]
    counts_as: Hashable  # the prefill to whose share they then count
    deadline: float


def note_arrival(request: DecodeRequest, tokens: int) -> None:
    if not hasattr(request.kv_receiver, "prefill_info"):  # a health check's has no peer
        return
    pages = ceil_div(tokens, LOGICAL_PAGE_TOKENS)
    swa_pages = pages - pages_before_window(tokens)
    load = Load(1, pages * LOGICAL_PAGE_TOKENS, swa_pages * LOGICAL_PAGE_TOKENS)
    new_tokens = min(request.req.sampling_params.max_new_tokens, stock_decode.CLIP_MAX_NEW_TOKEN)
    setattr(request.kv_receiver, _STANDING, _Standing(Claim(None, load, new_tokens)))


def is_kept_back(receiver: CommonKVReceiver) -> bool:
    standing = getattr(receiver, _STANDING, None)
    return standing is not None and standing.is_kept_back


class Shares:
    def __init__(self, decode: KVManager, health: Health) -> None:
        self._decode, self._health = decode, health
        self._probes: dict[tuple[int, int], _Probe] = {}  # by prefill and DP rank

    def share_out(self, queue: DecodePreallocQueue) -> None:
        """Before each poll of the requests that wait for memory."""
        transfers, now = queue.transfer_queue, time.monotonic()
        failed = [entry[:2] for entry in transfers._deferred_releases.items() if _of(entry[0])]
        overdue = [request for request, since in failed if now > since + release_timeout_s()]
        is_starved = overdue and not total(_claims(overdue)).fits(_capacity(queue).times(SHARE))
        why = f"failed requests hold most of the KV cache. {_WAY_OUT}"
        self._health.starved(why if is_starved else None)
        self._read_probes(now)
        if not (waiting := self._waiting(queue)):
            return
        holders = [request for request, _ in failed]
        receiving = _claims(transfers.queue.items())
        judged = verdicts(_capacity(queue), _claims(holders), receiving, _claims(waiting))
        kept_back = []
        for request, verdict in zip(waiting, judged, strict=True):
            standing = getattr(request.kv_receiver, _STANDING)
            standing.is_kept_back = verdict is not Verdict.GO
            is_stuck = verdict is Verdict.STUCK
            standing.stuck_since = min(standing.stuck_since, now) if is_stuck else math.inf
            if is_stuck and now > standing.stuck_since + _PATIENCE * release_timeout_s():
                text = f"timed out waiting for memory that failed requests hold. {_WAY_OUT}"
                reason = Cause.TIMEOUT.reason(text)
                self._decode.record_failure(request.kv_receiver.bootstrap_room, reason)
                request.kv_receiver.abort()
            elif standing.is_kept_back and not standing.has_answer:
                kept_back.append(request.kv_receiver)
        self._probe_for(kept_back, [request.kv_receiver for request in holders], now)

    def _waiting(self, queue: DecodePreallocQueue) -> list[DecodeRequest]:
        """Those whose prefill is ready for their pages."""
        statuses, waiting = self._decode.request_status, []
        for request in queue.queue.items():
            if (standing := _of(request)) is None:
                continue
            request.waiting_for_input, standing.is_kept_back = False, True  # the poll sets it again
            if statuses.get(request.kv_receiver.bootstrap_room) == KVPoll.WaitingForInput:
                waiting.append(request)
                if standing.claim.prefill is None:  # SGLang's record is a new one after a restart
                    prefill = id(request.kv_receiver.prefill_info)
                    standing.claim = standing.claim._replace(prefill=prefill)
        return waiting

    def _probe_for(
        self, kept_back: list[CommonKVReceiver], holders: list[CommonKVReceiver], now: float
    ) -> None:
        """Two kinds of prefill rank may go past their server's share, for as long as they answer.

        One is of the only prefill that decode knows. The other holds nothing itself, beside a
        replica that does.
        """
        holding = set(map(_rank_of, holders))
        servers = {server for server, _ in holding}
        by_rank: dict[tuple[int, int], list[CommonKVReceiver]] = {}
        for receiver in kept_back if self._knows_one_prefill or holding else ():
            by_rank.setdefault(_rank_of(receiver), []).append(receiver)
        for rank, receivers in by_rank.items():
            is_excepted = self._knows_one_prefill or rank[0] in servers
            if is_excepted and rank not in holding and rank not in self._probes:
                asking = copy.copy(receivers[0])
                asking.bootstrap_room = secrets.randbits(63)
                asking._send_abort_notification(force_arm=True)
                standings = [getattr(receiver, _STANDING) for receiver in receivers]
                counts_as = rank if rank[0] in servers else rank[0]
                self._probes[rank] = _Probe(asking, standings, counts_as, now + _PROBE_TIMEOUT_S)

    def _read_probes(self, now: float) -> None:
        for rank, probe in list(self._probes.items()):
            room = probe.receiver.bootstrap_room
            acks = self._decode._deferred_abort_ack_tracker.get(room)
            # There is no record where SGLang's deferred release is off, and then nothing is held.
            if acks is None or len(acks.prefill_ranks) >= len(probe.receiver.bootstrap_infos):
                for standing in probe.standings:
                    standing.has_answer = True
                    standing.claim = standing.claim._replace(
                        prefill=probe.counts_as, is_unbounded=self._knows_one_prefill
                    )
            elif now < probe.deadline:
                continue
            self._decode.clear_deferred_abort_state(room)
            del self._probes[rank]

    @property
    def _knows_one_prefill(self) -> bool:
        return len(self._decode.prefill_info_table) == 1


def _of(request: DecodeRequest) -> _Standing | None:
    return getattr(request.kv_receiver, _STANDING, None)


def _claims(requests: list[DecodeRequest]) -> list[Claim]:
    return [standing.claim for standing in map(_of, requests) if standing]


def _rank_of(receiver: CommonKVReceiver) -> tuple[int, int]:
    return id(receiver.prefill_info), receiver.prefill_dp_rank


def _capacity(queue: DecodePreallocQueue) -> Load:
    slots, allocator = queue.req_to_token_pool, queue.token_to_kv_pool_allocator
    swa_tokens = getattr(allocator, "size_swa", 0) or math.inf
    metadata_rows = queue.req_to_metadata_buffer_idx_allocator.size
    requests = min(slots.size + slots.pre_alloc_size, metadata_rows)
    return Load(requests, queue.max_total_num_tokens, swa_tokens)
