"""Prefill's hooks on SGLang's connectors, in the order in which a request meets them."""

from functools import partial
from typing import Any

from sgl_dsv4_pools.compat.connectors import (
    CommonKVManager,
    CommonKVSender,
    KVManager,
    PDScheduler,
    PrefillBootstrapQueue,
    StateIds,
)
from sgl_dsv4_pools.compat.server import Req
from sgl_dsv4_pools.config.features import HANDOFF
from sgl_dsv4_pools.pd.hook_table import HookTable, Stock
from sgl_dsv4_pools.pd.prefill.rank import PrefillRank, prefill_rank
from sgl_dsv4_pools.pd.prefill.rejections import rejected_room
from sgl_dsv4_pools.pd.rank import rank_of
from sgl_dsv4_pools.protocol.ranks import Topology

HOOKS = HookTable()
replaces = HOOKS.replaces


@replaces(CommonKVManager._register_topology_row)
def publish_prefill(stock: Stock, prefill: KVManager, url: str, payload: object) -> None:
    # First, so that a decode which finds this server ready finds its description too.
    rank = prefill_rank(prefill)
    rank.decodes.publish(stock, url, rank.proves)
    stock(url, payload)


@replaces(PrefillBootstrapQueue.create_sender)
def note_length(stock: Stock, queue: PrefillBootstrapQueue, req: Req, num_kv_heads: int) -> None:
    stock(req, num_kv_heads)
    if hasattr(sender := req.disagg_kv_sender, "bootstrap_server_url"):  # not a health check's
        prefill_rank(queue.kv_manager).decodes.requests.open(sender, len(req.origin_input_ids))


@replaces(CommonKVSender.init)
def check_request(stock: Stock, sender: CommonKVSender, *args: object, **kwargs: object) -> None:
    prefill_rank(sender.kv_mgr).decodes.requests.start(sender)
    stock(*args, **kwargs)


@replaces(PDScheduler.abort_request)
def hear_of_rejection(stock: Stock, scheduler: PDScheduler, recv_req: Any) -> None:
    queue, room = scheduler.disagg_prefill_bootstrap_queue, rejected_room(recv_req)
    if queue is None or room is None:
        stock(recv_req)
    else:
        prefill_rank(queue.kv_manager).decodes.reject(room, recv_req.abort_message)


@replaces(CommonKVManager.prepare_send_state_indices)
def choose_state(stock: Stock, prefill: KVManager, state_indices: StateIds) -> StateIds | None:
    # Every CP rank holds all of the state. SGLang's NIXL worker would send it from each.
    return None if prefill._should_skip_cp_replicated_state_transfer() else stock(state_indices)


@replaces(CommonKVManager._prefill_unique_rank)
def sign_report(_: Stock, prefill: KVManager) -> int:
    shards = prefill.enable_all_cp_ranks_for_transfer
    topology = Topology(prefill.attn_cp_size, prefill.pp_size, shards)
    return topology.transfer_rank(prefill.attn_tp_rank, prefill.attn_cp_rank, prefill.pp_rank)


@replaces(CommonKVManager.conclude_transfer, HANDOFF)
def report(stock: Stock, prefill: KVManager, *, bootstrap_room: int, **how: object) -> int | None:
    rank, conclude = prefill_rank(prefill), partial(stock, bootstrap_room=bootstrap_room, **how)
    if not rank.pairs:
        rank.open_writes.of_this_thread().clear()
    return rank.sender.time_conclusion(bootstrap_room, conclude)


@replaces(CommonKVManager._forget_sends, HANDOFF)
def forget_room(stock: Stock, manager: KVManager, bootstrap_room: int) -> None:
    if isinstance(rank := rank_of(manager), PrefillRank):  # decode calls it too
        rank.sender.forget(bootstrap_room)
    stock(bootstrap_room)


@replaces(CommonKVManager.conclude_failure)
def fail_room(stock: Stock, prefill: KVManager, *, bootstrap_room: int, **why: object) -> object:
    prefill_rank(prefill).open_writes.hold(bootstrap_room)
    return stock(bootstrap_room=bootstrap_room, **why)


@replaces(CommonKVManager.poison_deferred_ack_room)
def give_up_writes(stock: Stock, prefill: KVManager, room: int) -> None:
    """SGLang would never acknowledge this room, and leave it to decode's timer."""
    rank = prefill_rank(prefill)
    rank.open_writes.hold(room)
    if not rank.proves:
        stock(room)


@replaces(CommonKVManager._maybe_ack_drained_abort)
def acknowledge_abort(stock: Stock, prefill: KVManager, room: int) -> None:
    # In this order: a transfer thread holds a failed chunk's writes before it counts it off.
    is_sending = prefill._staging_outstanding.get(room, 0) > 0
    if not is_sending and room not in prefill_rank(prefill).open_writes.rooms:
        stock(room)
