"""Prefill's side: publish the layout, judge each decode rank, and fail rooms that cannot work."""

import json
import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.disaggregation.transport.base import Copy
from sglang.srt.environ import envs

from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.pairing import bootstrap
from sgl_dsv4_pools.pairing.base import PairedManager
from sgl_dsv4_pools.pairing.liveness import known_dead
from sgl_dsv4_pools.protocol import messages
from sgl_dsv4_pools.protocol.checks import bounds_of, items_held, out_of_bounds, size_mismatch
from sgl_dsv4_pools.protocol.description import mismatch, speculates_on_decode_only
from sgl_dsv4_pools.protocol.messages import Address, Bounds, Hello, Refusal
from sgl_dsv4_pools.protocol.ranks import Topology

logger = logging.getLogger(__name__)

_STATE_COMPONENTS = {StateType.SWA: "window", StateType.DSV4_REQUEST_STATE: "request"}


class DecodePeer(NamedTuple):
    refusal: str | None = None
    bounds: Bounds = Bounds()
    wider_rings: bool = False  # it speculates and we do not


class PrefillSide(PairedManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._greetings: dict[Address, Hello | Refusal] = {}
        self._decode_peers: dict[Address, DecodePeer] = {}
        self._refused_at: dict[int, float] = {}
        self._open_last_round: set[int] = set()
        super().__init__(*args, **kwargs)
        self._own_bounds = bounds_of(self.kv_args)

    def _register_topology_row(self, url: str, payload: dict[str, Any]) -> None:
        # First, so that a decode which finds this server ready finds its description too.
        if envs.SGLANG_RUST_SERVER.get():
            self.say_once(
                logging.WARNING,
                "SGLang's Rust server cannot publish our layout description, so decode "
                "servers will take this prefill for a stock one",
            )
        else:
            description = json.loads(self.pairing.description.encode())
            super()._register_topology_row(url.removesuffix("/route") + bootstrap.PATH, description)
        super()._register_topology_row(url, payload)

    def _prefill_unique_rank(self) -> int:
        topology = Topology(self.attn_cp_size, self.pp_size, self.enable_all_cp_ranks_for_transfer)
        return topology.transfer_rank(self.attn_tp_rank, self.attn_cp_rank, self.pp_rank)

    def prepare_send_state_indices(self, state_indices: Any) -> Any:
        # Every CP rank holds all of the state. SGLang's NIXL worker would send it from each.
        if self._should_skip_cp_replicated_state_transfer():
            return None
        return super().prepare_send_state_indices(state_indices)

    def add_transfer_request(self, room: int, pages: Any, *args: Any, **kwargs: Any) -> None:
        # Ids still on their way from the GPU may not be read yet; the handoff checks those.
        if kwargs.get("indices_event") is None:
            state, aux = kwargs.get("state_indices") or (), kwargs.get("aux_index")
            if reason := out_of_bounds("prefill", self._own_bounds, pages, state, aux):
                self.conclude_failure(bootstrap_room=room, failure_reason=reason)
        super().add_transfer_request(room, pages, *args, **kwargs)

    def _parse_prefill_inbound(self, frames: list[bytes]) -> Any:
        if frames[0] == messages.TAG:
            return messages.decode(frames)
        return super()._parse_prefill_inbound(frames)

    def _on_prefill_inbound(self, body: Any) -> None:
        if isinstance(body, Refusal) and body.room is not None:
            self._refuse_room(body.room, body.reason)
        elif isinstance(body, Hello | Refusal):
            self._greetings[body.sender] = body
        elif hasattr(body, "dst_kv_ptrs"):
            self._on_registration(body)
        elif hasattr(body, "dst_kv_indices") and (reason := self._objection(body)):
            self._refuse_room(body.room, reason, (body.endpoint, body.dst_port))
        else:
            super()._on_prefill_inbound(body)

    def _on_registration(self, info: Any) -> None:
        address = (info.endpoint, info.dst_port)
        try:
            peer = self._judge_decode(info, self._greetings.pop(address, None))
            self._decode_peers[address] = peer
            if peer.refusal is None:
                super()._on_prefill_inbound(info)
        except Exception as error:  # SGLang's own checks raise, which would end this thread
            peer = DecodePeer(f"prefill cannot pair with this decode: {error}")
            self._decode_peers[address] = peer
        if peer.refusal:
            logger.error("dsv4-pools: refusing decode rank %s:%s: %s", *address, peer.refusal)

    def _judge_decode(self, info: Any, greeting: Hello | Refusal | None) -> DecodePeer:
        if isinstance(greeting, Refusal):
            return DecodePeer(greeting.reason)
        if greeting is None:
            self.say_once(
                logging.WARNING,
                "a decode peer has no plugin. Its buffer sizes are checked, but not layouts of "
                "equal size, its model's identity, or (over Mooncake) its page counts",
            )
            lengths = getattr(info, "dst_state_data_lens", None) or ()
            state = tuple(map(items_held, lengths, info.dst_state_item_lens))
            bounds = Bounds(getattr(info, "dst_num_slots", None), state)
            return DecodePeer(self._sizes_differ(info, False), bounds)
        ours, theirs = self.pairing.description, greeting.description
        wider_rings = speculates_on_decode_only(ours, theirs)
        refusal = mismatch(ours, theirs) or self._sizes_differ(info, wider_rings)
        return DecodePeer(refusal, greeting.bounds, wider_rings)

    def _sizes_differ(self, info: Any, wider_rings: bool) -> str | None:
        # HiSparse receives c4 on the host, with a stride of its own that NIXL honours.
        kinds = getattr(info, "dst_kv_mem_kinds", None) or ["VRAM"] * len(info.dst_kv_item_lens)
        sizes = [
            n if k == "VRAM" else None for n, k in zip(info.dst_kv_item_lens, kinds, strict=True)
        ]
        if drafts := self.kv_args.num_draft_entries:  # a dense draft's KV follows the model's
            sizes, ours = sizes[:-drafts], self.kv_args.kv_item_lens[-drafts:]
            if info.dst_kv_item_lens and info.dst_kv_item_lens[-drafts:] != ours:
                return (
                    "prefill and decode disagree on the draft's KV. "
                    "Pass the same --speculative-draft-model-path to both."
                )
        components: list[tuple[Sequence[Entry], Any, Any]]
        components = [(self.pairing.layout.kv_entries, None, sizes)] if sizes else []
        for index, kind in enumerate(self.kv_args.state_types):
            if index >= len(info.dst_state_item_lens):
                return (
                    "prefill speculates and decode does not. Pass the same "
                    "--speculative-algorithm to both, or speculate on decode alone."
                )
            if state := self._state_entries(index):
                components.append((state, kind, info.dst_state_item_lens[index]))
        for entries, kind, their_sizes in components:
            _, paired, _ = self.get_mla_kv_ptrs_with_pp(list(entries), list(their_sizes), kind)
            if reason := size_mismatch(entries, paired, wider_rings):
                return reason
        return None

    def _state_entries(self, index: int) -> list[Entry]:
        """The target model's entries in a state component; none for a draft's."""
        kinds = self.kv_args.state_types
        component = (
            _STATE_COMPONENTS.get(kinds[index]) if kinds.index(kinds[index]) == index else None
        )
        return [
            entry for entry in self.pairing.layout.state_entries if entry.component == component
        ]

    def _objection(self, info: Any) -> str | None:
        peer = self._decode_peers.get((info.endpoint, info.dst_port), DecodePeer())
        if peer.refusal or info.is_dummy:
            return peer.refusal
        bounds, state = peer.bounds, info.dst_state_indices or ()
        if getattr(info, "dst_device_kv_indices", None) is not None:  # HiSparse's host pages
            bounds = bounds._replace(kv_pages=None)
        return out_of_bounds("decode", bounds, info.dst_kv_indices, state, info.dst_aux_index)

    def _refuse_room(self, room: int, reason: str, tell: Address | None = None) -> None:
        """Fail the room's sender, whether it has been made yet or not."""
        logger.error("dsv4-pools: room %s is refused: %s", room, reason)
        self._refused_at[room] = time.monotonic()
        self.update_status(room, KVPoll.Bootstrapping)
        targets = {*self._room_notify_targets(room), *filter(None, [tell])}
        self.conclude_failure(bootstrap_room=room, failure_reason=reason, targets=list(targets))

    def _has_wider_rings(self, info: Any) -> bool:
        return self._decode_peers.get((info.endpoint, info.dst_port), DecodePeer()).wider_rings

    def _widened_state(self, peer: str, ours: Any, theirs: Any) -> list[Copy]:
        """The state copies for a decode whose rings are a multiple of ours.

        A ring's row is `position % rows`. So our ring, repeated to fill theirs, puts every
        live position in its row, whatever the prompt's length.
        """
        info, copies = self.decode_kv_args_table[peer], []
        for index, kind in enumerate(self.kv_args.state_types):
            count = 0 if ours[index] is None else min(len(ours[index]), len(theirs[index]))
            if not count:
                continue
            # Both lists end at the last token; decode may keep a longer tail for its draft.
            source, target = (np.array(ids[index][-count:], np.int64) for ids in (ours, theirs))
            keys, their_sizes = self._local_keys.state[index], info.dst_state_item_lens[index]
            _, paired, _ = self.get_mla_kv_ptrs_with_pp(keys, list(range(len(their_sizes))), kind)
            for key, size, at in zip(
                keys, self.kv_args.state_item_lens[index], paired, strict=True
            ):
                ranges = [
                    (first * size, second * their_sizes[at] + offset, size)
                    for first, second in zip(source, target, strict=True)
                    for offset in range(0, their_sizes[at], size)
                ]
                their_key = self._peers[peer].keys.state[index][at]
                copies.append(Copy(src=key, dst=their_key, ranges=np.array(ranges, np.uint64)))
        return copies

    def _check_peers(self) -> None:
        super()._check_peers()
        if not self.is_prefill:
            return
        open_rooms = {room for room in list(self.transfer_infos) if self._is_open(room)}
        waiting = {
            room: self._room_notify_targets(room) for room in open_rooms & self._open_last_round
        }
        self._open_last_round = open_rooms
        dead = known_dead(address for targets in waiting.values() for address in targets)
        for room, targets in waiting.items():
            if gone := dead.intersection(targets):
                reason = "decode rank {}:{} has exited".format(*gone.pop())
                living = [target for target in targets if target not in dead]
                self.conclude_failure(bootstrap_room=room, failure_reason=reason, targets=living)
        # A refused room whose request never reached this server has no sender to clear it.
        for room, since in list(self._refused_at.items()):
            if self.request_status.get(room) != KVPoll.Failed:
                del self._refused_at[room]
            elif time.monotonic() > since + self.bootstrap_timeout:
                self.request_status.pop(room, None)
                self.failure_records.pop(room, None)
