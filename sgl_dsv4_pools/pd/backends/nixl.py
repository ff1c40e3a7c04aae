"""SGLang's NIXL manager, forwarding to a `PDRank`."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from sglang.srt.disaggregation.nixl.conn import _NixlPostError
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import ChunkQueue, Handle, NixlRegisterInfo, PageIds, StateIds
from sgl_dsv4_pools.pd.backends.nixl_writes import Transport
from sgl_dsv4_pools.pd.fence import starting_transport
from sgl_dsv4_pools.pd.handoff import EntryMatch, checked_pages
from sgl_dsv4_pools.pd.mtp import widened_state
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.rank import PDRank
from sgl_dsv4_pools.pd.send.pipeline import Part
from sgl_dsv4_pools.pd.send.plan import CostModel

if TYPE_CHECKING:
    from sgl_dsv4_pools.compat.connectors import NixlKVManager
else:
    from sglang.srt.disaggregation.nixl.conn import NixlKVManager

_GPU_COST = CostModel(write_us=5.0, gather_us=150.0, pack_us_per_mb=2.0)
_CPU_COST = CostModel(write_us=1.0, gather_us=200.0, pack_us_per_mb=150.0, wire_us_per_mb=400.0)
# UCX posts a batch from one thread unless it has 1,024 writes. Over CUDA IPC a write
# takes 8 to 17 us to post, and with the gather every batch is shorter than that.
_WRITES_A_THREAD = 8


class Manager(NixlKVManager):
    options: ClassVar[Options]  # SGLang calls the constructor
    transport: Transport

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.dsv4_pools = PDRank(self, self.options, sees_ends=True)
        super().__init__(*args, **kwargs)
        self.dsv4_pools.start(_GPU_COST if get_device().device == "cuda" else _CPU_COST)

    def init_engine(self) -> None:
        setting = envs.SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS
        params = json.loads(setting.get())
        if (
            self.dsv4_pools.hands_off
            and self.dsv4_pools.is_prefill
            and get_device().device == "cuda"
            and envs.SGLANG_DISAGGREGATION_NIXL_BACKEND.get() == "UCX"
            and isinstance(params, dict)
        ):
            params.setdefault("split_batch_size", str(_WRITES_A_THREAD))
        with setting.override(json.dumps(params)), starting_transport():
            super().init_engine()
        if self.dsv4_pools.is_prefill:
            is_wanted, has_threads = self.dsv4_pools.handoff.is_wanted, params.get("num_threads")
            self.transport = Transport(
                self.transport._agent, self._is_gone, is_wanted, has_threads != "0"
            )

    def _prepare_state_xfer(self, peer_info: NixlRegisterInfo) -> None:
        rank = self.dsv4_pools
        if not (rank.decodes.has_wider_rings(peer_info) or rank.handoff.has_relay):
            super()._prepare_state_xfer(peer_info)

    def _build_transfer_dst_indices(
        self, *, peer_info: NixlRegisterInfo, n_src: int, n_dst: int
    ) -> list[int]:
        if n_src == n_dst or self.kv_args.kv_layer_ids or self.kv_args.num_draft_entries:
            return super()._build_transfer_dst_indices(
                peer_info=peer_info, n_src=n_src, n_dst=n_dst
            )
        # SGLang's own raises for a V4 pipeline stage, though it can slice the entries by stage.
        _, theirs, _ = self.get_mla_kv_ptrs_with_pp(list(range(n_src)), list(range(n_dst)))
        return theirs

    def add_transfer_request(self, *args: Any, **kwargs: Any) -> None:
        self.dsv4_pools.note_chunk(*args, **kwargs)
        super().add_transfer_request(*args, **kwargs)

    def transfer_worker(self, queue: ChunkQueue, *rest: object) -> None:
        queue = self.dsv4_pools.handoff.watched(queue)
        self.dsv4_pools.run_vital(partial(super().transfer_worker, queue, *rest))

    # These three only collect. `_await_handles`, which ends every chunk, sends.

    def send_kvcache(self, peer: str, source: PageIds, target: PageIds) -> list[Handle]:
        handoff, match = self.dsv4_pools.handoff, partial(self._match_kv, peer)
        held = self.decode_kv_args_table[peer].dst_num_slots
        if (parts := handoff.kv_parts(peer, match, source, target, held)) is None:
            return super().send_kvcache(peer, source, target)
        handoff.parcel_for(peer, parts[0].link).parts += parts
        return []

    def _send_kvcache_generic(self, peer_name: str, **call: Any) -> list[Handle]:  # type: ignore[override]
        """Also each state component for which SGLang has prepared nothing."""
        handoff, match = self.dsv4_pools.handoff, partial(self._match_state, call)
        is_state = call.get("state_type") and call["src_keys"]
        if not (link := is_state and handoff.link(peer_name, call["src_keys"], match)):
            return super()._send_kvcache_generic(peer_name, **call)
        pages = checked_pages(link, call["prefill_data_indices"], call["dst_data_indices"])
        handoff.parcel_for(peer_name, link).parts.append(Part(link, pages))
        return []

    def _transfer_copies(self, peer_name: str, copies: Sequence[Any]) -> list[Handle]:
        if not (parcel := self.dsv4_pools.handoff.at_hand.parcels.get(peer_name)):
            return super()._transfer_copies(peer_name, copies)
        parcel.add_copies(copies)
        return []

    def maybe_send_extra(  # type: ignore[override]
        self,
        peer: str,
        ours: StateIds,
        pointers: object,
        theirs: StateIds,
        *rest: object,
        **more: object,
    ) -> Iterator[Handle]:
        if self.dsv4_pools.decodes.has_wider_rings(self.decode_kv_args_table[peer]):
            return iter(self._transfer_copies(peer, widened_state(self, peer, ours, theirs)))
        return super().maybe_send_extra(peer, ours, pointers, theirs, *rest, **more)

    def _await_handles(self, handles: list[Handle], *, failure_seen: bool) -> tuple[bool, bool]:
        handoff = self.dsv4_pools.handoff
        for peer in () if failure_seen else list(handoff.at_hand.parcels):
            if unfinished := handoff.send_parcel(peer):
                handles += unfinished
                break
        settled, failed = super()._await_handles(handles, failure_seen=failure_seen)
        if settled or not self.dsv4_pools.proves:
            return settled, failed
        # SGLang would tell decode nothing. It may, as `OpenWrites` holds back the acknowledgement.
        if failure_seen:
            return True, True
        raise _NixlPostError(self.transport.status_all(handles).reason)

    def _is_gone(self, peer: str) -> bool:
        info = self.decode_kv_args_table[peer]
        if not (is_gone := self.dsv4_pools.decodes.has_left((info.endpoint, info.dst_port))):
            self._reload_invalidated_peers({peer: info})
        return is_gone

    def _match_kv(self, peer: str) -> EntryMatch | None:
        info, sizes = self.decode_kv_args_table[peer], self.kv_args.kv_item_lens
        if info.dst_homogeneous_mem_kind != self.src_mem_kind:  # HiSparse receives on the host
            return None
        theirs = self._build_transfer_dst_indices(
            peer_info=info, n_src=len(sizes), n_dst=len(info.dst_kv_ptrs)
        )
        if [info.dst_kv_item_lens[at] for at in theirs] != sizes:
            return None
        return EntryMatch([self._peers[peer].keys.kv[at] for at in theirs], sizes)

    def _match_state(self, call: dict[str, Any]) -> EntryMatch | None:
        sizes, their_sizes = call["item_lens"], call.get("dst_item_lens") or []
        layers, their_layers = (call.get(key) or [] for key in ("src_layer_ids", "dst_layer_ids"))
        if layers != their_layers or not their_sizes:
            return None
        places = list(range(len(their_sizes)))
        _, theirs, _ = self.get_mla_kv_ptrs_with_pp(sizes, places, call["state_type"])
        if [their_sizes[at] for at in theirs] != list(sizes):
            return None
        return EntryMatch([call["dst_keys"][at] for at in theirs], sizes)
