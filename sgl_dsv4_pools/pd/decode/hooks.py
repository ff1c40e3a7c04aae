"""Decode's hooks on SGLang's connectors and queues, in the order in which a request meets them."""

import hashlib
import math

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.decode import pre_alloc_fill_len
from sglang.srt.runtime_context import get_serving

from sgl_dsv4_pools.compat.connectors import (
    CommonKVManager,
    CommonKVReceiver,
    DecodePreallocQueue,
    DecodeRequest,
    DecodeTransferQueue,
    KVManager,
    PageIds,
    PDScheduler,
    PrefillServerInfo,
    RankRow,
    StateIds,
)
from sgl_dsv4_pools.compat.server import Req
from sgl_dsv4_pools.pd.decode import shares
from sgl_dsv4_pools.pd.decode.handshake import Receivers, address_of, peer_of
from sgl_dsv4_pools.pd.decode.rank import decode_rank
from sgl_dsv4_pools.pd.hook_table import HookTable, Stock
from sgl_dsv4_pools.protocol.messages import UNKNOWN_DECODE

HOOKS = HookTable()
replaces = HOOKS.replaces
_PREFILL_DP_RANK = "dsv4_pools_prefill_dp_rank"  # on a request


@replaces(DecodePreallocQueue._create_receiver_and_enqueue)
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


@replaces(DecodePreallocQueue._init_receiver)
def note_prefill_rank(
    stock: Stock, _: object, request: DecodeRequest, prefill_dp_rank: int
) -> None:
    stock(request, prefill_dp_rank)
    if (info := request.kv_receiver.prefill_info) and info.dp_size > 1:
        setattr(request.req, _PREFILL_DP_RANK, prefill_dp_rank)


@replaces(DecodePreallocQueue._ensure_prefill_info)
def skip_frozen(stock: Stock, queue: DecodePreallocQueue, by_address: dict[str, object]) -> object:
    queue.prefetch_prefill_dp_rank_queries()
    prefills, queries = decode_rank(queue.kv_manager).prefills, queue._prefill_dp_rank_queries
    return stock({at: reqs for at, reqs in by_address.items() if prefills.may_ask(at, queries)})


@replaces(DecodePreallocQueue._update_handshake_waiters)
def share_memory(stock: Stock, queue: DecodePreallocQueue, *args: object, **kwargs: object) -> None:
    decode_rank(queue.kv_manager).shares.share_out(queue)
    stock(*args, **kwargs)


@replaces(CommonKVReceiver.poll)
def wait_for_share(stock: Stock, receiver: CommonKVReceiver) -> int:
    status = stock()
    is_kept_back = status == KVPoll.WaitingForInput and shares.is_kept_back(receiver)
    return KVPoll.Bootstrapping if is_kept_back else status


@replaces(CommonKVManager.try_ensure_parallel_info)
def check_prefill(stock: Stock, decode: KVManager, bootstrap_addr: str) -> bool:
    return decode_rank(decode).prefills.meet(bootstrap_addr, stock)


@replaces(CommonKVManager._check_prefill_state_entries)
def check_state_components(stock: Stock, decode: KVManager, info: PrefillServerInfo) -> None:
    if not decode_rank(
        decode
    ).prefills.being_checked.draftless:  # else our draft's rightly has no partner
        stock(info)


@replaces(CommonKVManager._resolve_rank_mapping)
def choose_senders(stock: Stock, decode: KVManager, info: PrefillServerInfo) -> None:
    stock(info)
    decode_rank(decode).prefills.being_checked.choose_senders(info)


@replaces(CommonKVReceiver.init)
def open_room(stock: Stock, receiver: CommonKVReceiver, prefill_dp_rank: int) -> None:
    rank = decode_rank(receiver.kv_mgr)
    if rank.prefills.admit(receiver, prefill_dp_rank):
        stock(prefill_dp_rank)
        rank.receivers.add(receiver)


@replaces(CommonKVReceiver._get_bootstrap_info_from_server)
def find_prefill_rank(
    stock: Stock, receiver: CommonKVReceiver, dp: int, cp: int, tp: int, pp: int
) -> RankRow | None:
    if (row := stock(dp, cp, tp, pp)) is not None:
        topology = peer_of(receiver).topology(receiver.prefill_info)
        row["transfer_rank"] = topology.transfer_rank(tp, cp, pp)
        decode_rank(receiver.kv_mgr).held_pages.exited.meet(address_of(row))
    return row


@replaces(CommonKVReceiver._register_kv_args)
def send_hello(stock: Stock, receiver: CommonKVReceiver) -> bool:
    return decode_rank(receiver.kv_mgr).prefills.send_hello(receiver) and stock()


@replaces(CommonKVReceiver.send_metadata)
def name_pages(
    stock: Stock,
    receiver: CommonKVReceiver,
    kv_indices: PageIds,
    aux_index: int | None = None,
    state_indices: StateIds | None = None,
    *rest: object,
    **more: object,
) -> None:
    rank = decode_rank(receiver.kv_mgr)
    rank.receivers.note_pages(receiver, len(kv_indices))
    rank.prefills.send_hello_if_weights_changed(receiver)
    if peer_of(receiver).draftless and state_indices:
        rank.draft_swa_pages.clear(state_indices)
    rank.prefills.announce_length(receiver)
    stock(kv_indices, aux_index, state_indices, *rest, **more)


@replaces(CommonKVManager.apply_prefill_status)
def hear_refusal(stock: Stock, decode: KVManager, *, bootstrap_room: int, **status: object) -> None:
    rank, reason = decode_rank(decode), status.get("failure_reason")
    if receiver := rank.receivers.get(bootstrap_room):
        if reason == UNKNOWN_DECODE:
            receiver.invalidate_cached_bootstrap_infos()  # so that the next request registers again
        elif reason:
            rank.prefills.refusing.note_failure(receiver, str(reason))
        elif status.get("status") == KVPoll.Success:
            rank.prefills.refusing.note_success(receiver)
    stock(bootstrap_room=bootstrap_room, **status)


@replaces(PDScheduler.pause_generation)
def pause(stock: Stock, scheduler: PDScheduler, recv_req: object) -> None:
    stock(recv_req)
    if (queue := scheduler.disagg_decode_prealloc_queue) is not None:
        decode_rank(queue.kv_manager).set_paused(True)


@replaces(PDScheduler.continue_generation)
def resume(stock: Stock, scheduler: PDScheduler, recv_req: object) -> None:
    if (queue := scheduler.disagg_decode_prealloc_queue) is not None:
        decode_rank(queue.kv_manager).set_paused(False)
    stock(recv_req)


@replaces(DecodeTransferQueue.constructor)
def stop_timer(stock: Stock, queue: DecodeTransferQueue, *args: object, **kwargs: object) -> None:
    """SGLang would reuse the pages after 30 s, though a slow prefill may yet write."""
    stock(*args, **kwargs)
    queue.deferred_kv_release_timeout = math.inf


@replaces(CommonKVManager.is_abort_release_safe)
def may_free_pages(
    stock: Stock, decode: KVManager, bootstrap_room: int, required_acks: int
) -> bool:
    return stock(bootstrap_room, required_acks) or decode_rank(decode).held_pages.may_reuse(
        bootstrap_room
    )


@replaces(CommonKVManager.clear_deferred_abort_state)
def pages_freed(stock: Stock, decode: KVManager, bootstrap_room: int) -> None:
    decode_rank(decode).held_pages.forget(bootstrap_room)
    stock(bootstrap_room)


@replaces(CommonKVManager.submit_prefill_recompute)
def take_new_id(
    stock: Stock, _: object, receiver: CommonKVReceiver, body: dict[str, object]
) -> None:
    stock(receiver, body | {"rid": f"{body['rid']}-again-{receiver.bootstrap_room}"})


@replaces(CommonKVManager._get_prefill_recompute_session)
def show_key(stock: Stock, _: object) -> object:
    """The router sends both servers the client's key, so ours is prefill's too."""
    session = stock()
    if key := get_serving().api_key:
        session.headers["Authorization"] = f"Bearer {key}"
    return session


def next_room(room: int) -> int:
    """The same on every rank of a decode. SGLang takes 0 for no room, and stores 63 bits."""
    mixed = int.from_bytes(hashlib.blake2b(str(room).encode(), digest_size=8).digest(), "little")
    return 1 + mixed % (2**63 - 1)
