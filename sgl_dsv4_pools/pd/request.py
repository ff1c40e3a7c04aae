"""One request's way through SGLang's connectors: admit, send, conclude, release.

Each step stands in for a method that both backends inherit, and is given that method as
`stock`. SGLang calls a request's place in a connector its room.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.decode import pre_alloc_fill_len
from sglang.srt.runtime_context import get_serving

from sgl_dsv4_pools.compat.connectors import (
    CommonKVManager,
    CommonKVReceiver,
    CommonKVSender,
    DecodePreallocQueue,
    DecodeRequest,
    DecodeTransferQueue,
    KVManager,
    MooncakeTransferEngine,
    PageIds,
    PDScheduler,
    PrefillBootstrapQueue,
    PrefillServerInfo,
    RankRow,
    StateIds,
)
from sgl_dsv4_pools.compat.seams import Hook
from sgl_dsv4_pools.compat.server import Req
from sgl_dsv4_pools.config.features import HANDOFF, PAIRING
from sgl_dsv4_pools.pd import shares
from sgl_dsv4_pools.pd.admit_on_decode import Receivers, address_of, peer_of
from sgl_dsv4_pools.pd.fence import starting_transport
from sgl_dsv4_pools.pd.rank import rank_of
from sgl_dsv4_pools.pd.rejections import rejected_room
from sgl_dsv4_pools.pd.retraction import next_room
from sgl_dsv4_pools.protocol.messages import UNKNOWN_DECODE
from sgl_dsv4_pools.protocol.ranks import Topology

Stock = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., object])
STEPS: dict[str, list[Hook]] = {HANDOFF: [], PAIRING: []}
_PREFILL_DP_RANK = "dsv4_pools_prefill_dp_rank"  # on a request


def _replaces(seam: object, feature: str = PAIRING) -> Callable[[Function], Function]:
    def declare(step: Function) -> Function:
        def hook(method: Stock, owner: object, *args: object, **kwargs: object) -> object:
            return step(partial(method, owner), owner, *args, **kwargs)

        STEPS[feature].append((seam, "AROUND", hook))
        return step

    return declare


# 1. Admit. Each side judges the other before any byte moves.


@_replaces(CommonKVManager._register_topology_row)
def publish_prefill(stock: Stock, prefill: KVManager, url: str, payload: object) -> None:
    # First, so that a decode which finds this server ready finds its description too.
    rank = rank_of(prefill)
    rank.decodes.publish(stock, url, rank.proves)
    stock(url, payload)


@_replaces(DecodePreallocQueue._create_receiver_and_enqueue)
def enqueue(stock: Stock, _: object, req: Req, is_rebootstrap: bool = False) -> DecodeRequest:
    if is_rebootstrap:
        # Prefill may still hold the first room. No rank knows the new one until decode has sent
        # it the request, so decode cannot ask who has it, and names the rank that had the first.
        req.bootstrap_room = next_room(req.bootstrap_room)
        req.disagg_prefill_dp_rank = getattr(req, _PREFILL_DP_RANK, req.disagg_prefill_dp_rank)
    request = stock(req, is_rebootstrap)
    Receivers.note_tokens(request.kv_receiver, tokens := pre_alloc_fill_len(req))
    shares.note_arrival(request, tokens)
    return request


@_replaces(DecodePreallocQueue._init_receiver)
def note_prefill_rank(
    stock: Stock, _: object, request: DecodeRequest, prefill_dp_rank: int
) -> None:
    stock(request, prefill_dp_rank)
    if (info := request.kv_receiver.prefill_info) and info.dp_size > 1:
        setattr(request.req, _PREFILL_DP_RANK, prefill_dp_rank)


@_replaces(DecodePreallocQueue._ensure_prefill_info)
def skip_frozen(stock: Stock, queue: DecodePreallocQueue, by_address: dict[str, object]) -> object:
    queue.prefetch_prefill_dp_rank_queries()
    prefills, queries = rank_of(queue.kv_manager).prefills, queue._prefill_dp_rank_queries
    return stock({at: reqs for at, reqs in by_address.items() if prefills.may_ask(at, queries)})


@_replaces(DecodePreallocQueue._update_handshake_waiters)
def share_memory(stock: Stock, queue: DecodePreallocQueue, *args: object, **kwargs: object) -> None:
    rank_of(queue.kv_manager).shares.share_out(queue)
    stock(*args, **kwargs)


@_replaces(CommonKVReceiver.poll)
def wait_for_share(stock: Stock, receiver: CommonKVReceiver) -> int:
    status = stock()
    is_kept_back = status == KVPoll.WaitingForInput and shares.is_kept_back(receiver)
    return KVPoll.Bootstrapping if is_kept_back else status


@_replaces(CommonKVManager.try_ensure_parallel_info)
def meet_prefill(stock: Stock, decode: KVManager, bootstrap_addr: str) -> bool:
    return rank_of(decode).prefills.meet(bootstrap_addr, stock)


@_replaces(CommonKVManager._check_prefill_state_entries)
def check_state_components(stock: Stock, decode: KVManager, info: PrefillServerInfo) -> None:
    if not rank_of(decode).prefills.meeting.draftless:  # else our draft's rightly has no partner
        stock(info)


@_replaces(CommonKVManager._resolve_rank_mapping)
def choose_senders(stock: Stock, decode: KVManager, info: PrefillServerInfo) -> None:
    stock(info)
    rank_of(decode).prefills.meeting.choose_senders(info)


@_replaces(CommonKVReceiver.init)
def open_room(stock: Stock, receiver: CommonKVReceiver, prefill_dp_rank: int) -> None:
    rank = rank_of(receiver.kv_mgr)
    if rank.prefills.admit(receiver, prefill_dp_rank):
        stock(prefill_dp_rank)
        rank.receivers.add(receiver)


@_replaces(CommonKVReceiver._get_bootstrap_info_from_server)
def find_prefill_rank(
    stock: Stock, receiver: CommonKVReceiver, dp: int, cp: int, tp: int, pp: int
) -> RankRow | None:
    if (row := stock(dp, cp, tp, pp)) is not None:
        topology = peer_of(receiver).topology(receiver.prefill_info)
        row["transfer_rank"] = topology.transfer_rank(tp, cp, pp)
        rank_of(receiver.kv_mgr).held_pages.exited.meet(address_of(row))
    return row


@_replaces(CommonKVReceiver._register_kv_args)
def greet_prefill(stock: Stock, receiver: CommonKVReceiver) -> bool:
    return rank_of(receiver.kv_mgr).prefills.greet(receiver) and stock()


@_replaces(CommonKVReceiver.send_metadata)
def name_pages(
    stock: Stock,
    receiver: CommonKVReceiver,
    kv_indices: PageIds,
    aux_index: int | None = None,
    state_indices: StateIds | None = None,
    *rest: object,
    **more: object,
) -> None:
    rank = rank_of(receiver.kv_mgr)
    rank.receivers.note_pages(receiver, len(kv_indices))
    rank.prefills.greet_if_weights_changed(receiver)
    if peer_of(receiver).draftless and state_indices:
        rank.draft_windows.clear(state_indices)
    rank.prefills.announce_length(receiver)
    stock(kv_indices, aux_index, state_indices, *rest, **more)


@_replaces(CommonKVManager.apply_prefill_status)
def hear_refusal(stock: Stock, decode: KVManager, *, bootstrap_room: int, **status: object) -> None:
    receiver = rank_of(decode).receivers.get(bootstrap_room)
    if receiver and status.get("failure_reason") == UNKNOWN_DECODE:
        receiver.invalidate_cached_bootstrap_infos()  # so that the next request registers again
    stock(bootstrap_room=bootstrap_room, **status)


@_replaces(CommonKVManager._serve_control_messages)
def serve_messages(
    stock: Stock, manager: KVManager, recv: object, parse: Stock, handle: Stock
) -> None:
    """On prefill, this is where each decode rank and each request is judged."""
    rank = rank_of(manager)
    if rank.is_prefill:
        parse, handle = partial(rank.decodes.parse, parse), partial(rank.decodes.handle, handle)

    def parse_or_drop(frames: list[bytes]) -> object:
        try:
            return parse(frames)
        except Exception as error:  # SGLang drops a message only for a ValueError
            raise ValueError(f"{type(error).__name__}: {error}") from error

    rank.run_vital(partial(stock, recv, parse_or_drop, handle))


@_replaces(PrefillBootstrapQueue.create_sender)
def note_length(stock: Stock, queue: PrefillBootstrapQueue, req: Req, num_kv_heads: int) -> None:
    stock(req, num_kv_heads)
    if hasattr(sender := req.disagg_kv_sender, "bootstrap_server_url"):  # not a health check's
        rank_of(queue.kv_manager).decodes.requests.open(sender, len(req.origin_input_ids))


@_replaces(CommonKVSender.init)
def check_request(stock: Stock, sender: CommonKVSender, *args: object, **kwargs: object) -> None:
    rank_of(sender.kv_mgr).decodes.requests.start(sender)
    stock(*args, **kwargs)


@_replaces(PDScheduler.abort_request)
def hear_of_rejection(stock: Stock, scheduler: PDScheduler, recv_req: Any) -> None:
    queue, room = scheduler.disagg_prefill_bootstrap_queue, rejected_room(recv_req)
    if queue is None or room is None:
        stock(recv_req)
    else:
        rank_of(queue.kv_manager).decodes.reject(room, recv_req.abort_message)


@_replaces(PDScheduler.pause_generation)
def pause(stock: Stock, scheduler: PDScheduler, recv_req: object) -> None:
    stock(recv_req)
    if (queue := scheduler.disagg_decode_prealloc_queue) is not None:
        rank_of(queue.kv_manager).set_paused(True)


@_replaces(PDScheduler.continue_generation)
def resume(stock: Stock, scheduler: PDScheduler, recv_req: object) -> None:
    if (queue := scheduler.disagg_decode_prealloc_queue) is not None:
        rank_of(queue.kv_manager).set_paused(False)
    stock(recv_req)


# 2. Send. A backend's manager queues each chunk through `PDRank.note_chunk`, and its transfer
# thread moves it with `Handoff`.


@_replaces(CommonKVManager.prepare_send_state_indices)
def choose_state(stock: Stock, prefill: KVManager, state_indices: StateIds) -> StateIds | None:
    # Every CP rank holds all of the state. SGLang's NIXL worker would send it from each.
    return None if prefill._should_skip_cp_replicated_state_transfer() else stock(state_indices)


# 3. Conclude. Every sending rank reports; `conclude.py` fails the rooms of one that has died.


@_replaces(CommonKVManager._prefill_unique_rank)
def sign_report(_: Stock, prefill: KVManager) -> int:
    shards = prefill.enable_all_cp_ranks_for_transfer
    topology = Topology(prefill.attn_cp_size, prefill.pp_size, shards)
    return topology.transfer_rank(prefill.attn_tp_rank, prefill.attn_cp_rank, prefill.pp_rank)


@_replaces(CommonKVManager.conclude_transfer, HANDOFF)
def report(stock: Stock, prefill: KVManager, *, bootstrap_room: int, **how: object) -> int | None:
    rank, conclude = rank_of(prefill), partial(stock, bootstrap_room=bootstrap_room, **how)
    if not rank.pairs:
        rank.open_writes.of_this_thread().clear()
    return rank.handoff.time_conclusion(bootstrap_room, conclude)


@_replaces(CommonKVManager._forget_sends, HANDOFF)
def forget_room(stock: Stock, manager: KVManager, bootstrap_room: int) -> None:
    rank_of(manager).handoff.forget(bootstrap_room)
    stock(bootstrap_room)


@_replaces(CommonKVManager.conclude_failure)
def fail_room(stock: Stock, prefill: KVManager, *, bootstrap_room: int, **why: object) -> object:
    rank_of(prefill).open_writes.hold(bootstrap_room)
    return stock(bootstrap_room=bootstrap_room, **why)


@_replaces(CommonKVManager.record_failure)
def count_failure(
    stock: Stock, manager: KVManager, bootstrap_room: int, failure_reason: str
) -> None:
    rank_of(manager).trouble.failed(bootstrap_room, failure_reason)
    stock(bootstrap_room, failure_reason)


@_replaces(CommonKVManager.update_status)
def count_outcome(stock: Stock, manager: KVManager, bootstrap_room: int, status: int) -> None:
    if status == KVPoll.Success:
        rank_of(manager).trouble.served()
    elif status == KVPoll.Failed and (reason := manager.failure_records.get(bootstrap_room)):
        # Prefill concludes a room without `record_failure`.
        rank_of(manager).trouble.failed(bootstrap_room, reason)
    stock(bootstrap_room, status)


# 4. Release. Decode frees a failed request's pages once every prefill rank has acknowledged
# its abort, and `release.py` decides when that is.


@_replaces(CommonKVManager.poison_deferred_ack_room)
def give_up_writes(stock: Stock, prefill: KVManager, room: int) -> None:
    """SGLang would never acknowledge this room, and leave it to decode's timer."""
    rank = rank_of(prefill)
    rank.open_writes.hold(room)
    if not rank.proves:
        stock(room)


@_replaces(CommonKVManager._maybe_ack_drained_abort)
def acknowledge_abort(stock: Stock, prefill: KVManager, room: int) -> None:
    # In this order: a transfer thread holds a failed chunk's writes before it counts it off.
    is_sending = prefill._staging_outstanding.get(room, 0) > 0
    if not is_sending and room not in rank_of(prefill).open_writes.rooms:
        stock(room)


@_replaces(MooncakeTransferEngine.constructor)
def note_ports(stock: Stock, _: object, *args: object, **kwargs: object) -> None:
    with starting_transport():
        stock(*args, **kwargs)


@_replaces(DecodeTransferQueue.constructor)
def stop_timer(stock: Stock, queue: DecodeTransferQueue, *args: object, **kwargs: object) -> None:
    """SGLang would reuse the pages after 30 s, though a slow prefill may yet write."""
    stock(*args, **kwargs)
    queue.deferred_kv_release_timeout = math.inf


@_replaces(CommonKVManager.is_abort_release_safe)
def may_free_pages(
    stock: Stock, decode: KVManager, bootstrap_room: int, required_acks: int
) -> bool:
    return stock(bootstrap_room, required_acks) or rank_of(decode).held_pages.may_reuse(
        bootstrap_room
    )


@_replaces(CommonKVManager.clear_deferred_abort_state)
def pages_freed(stock: Stock, decode: KVManager, bootstrap_room: int) -> None:
    rank_of(decode).held_pages.forget(bootstrap_room)
    stock(bootstrap_room)


# A retracted request starts over, as a new one in prefill's eyes: its first may still be there.


@_replaces(CommonKVManager.submit_prefill_recompute)
def take_new_id(
    stock: Stock, _: object, receiver: CommonKVReceiver, body: dict[str, object]
) -> None:
    stock(receiver, body | {"rid": f"{body['rid']}-again-{receiver.bootstrap_room}"})


@_replaces(CommonKVManager._get_prefill_recompute_session)
def show_key(stock: Stock, _: object) -> object:
    """The router sends both servers the client's key, so ours is prefill's too."""
    session = stock()
    if key := get_serving().api_key:
        session.headers["Authorization"] = f"Bearer {key}"
    return session
