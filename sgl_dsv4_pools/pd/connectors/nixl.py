"""SGLang's NIXL manager, forwarding to the state of its role."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from sglang.srt.disaggregation.nixl.conn import _NixlPostError
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import ChunkQueue, Handle, NixlRegisterInfo, PageIds, StateIds
from sgl_dsv4_pools.pd.connectors.roles import make_rank
from sgl_dsv4_pools.pd.fence import starting_transport
from sgl_dsv4_pools.pd.mtp import widened_state
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.prefill.rank import PrefillRank, prefill_rank
from sgl_dsv4_pools.pd.prefill.sender import EntryMatch, checked_pages
from sgl_dsv4_pools.pd.transfer.nixl import ObservedNixlTransport
from sgl_dsv4_pools.pd.transfer.pipeline import PageGroup
from sgl_dsv4_pools.pd.transfer.plan import CostModel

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
    transport: ObservedNixlTransport

    def __init__(self, args: Any, disaggregation_mode: object, *rest: Any, **kwargs: Any) -> None:
        self.dsv4_pools = rank = make_rank(self, self.options, disaggregation_mode, sees_ends=True)
        super().__init__(args, disaggregation_mode, *rest, **kwargs)
        if isinstance(rank, PrefillRank):
            rank.first_costs = _GPU_COST if get_device().device == "cuda" else _CPU_COST
        rank.start()

    def init_engine(self) -> None:
        setting = envs.SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS
        params, rank = json.loads(setting.get()), self.dsv4_pools
        if (
            isinstance(rank, PrefillRank)
            and rank.sends
            and get_device().device == "cuda"
            and envs.SGLANG_DISAGGREGATION_NIXL_BACKEND.get() == "UCX"
            and isinstance(params, dict)
        ):
            params.setdefault("split_batch_size", str(_WRITES_A_THREAD))
        with setting.override(json.dumps(params)), starting_transport():
            super().init_engine()
        if isinstance(rank, PrefillRank):
            agent, has_threads = self.transport._agent, params.get("num_threads") != "0"
            self.transport = ObservedNixlTransport(
                agent, self._is_gone, rank.sender.is_wanted, has_threads
            )

    def _prepare_state_xfer(self, peer_info: NixlRegisterInfo) -> None:
        rank = prefill_rank(self)
        if not (rank.decodes.has_wider_rings(peer_info) or rank.sends):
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
        prefill_rank(self).note_chunk(*args, **kwargs)
        super().add_transfer_request(*args, **kwargs)

    def transfer_worker(self, queue: ChunkQueue, *rest: object) -> None:
        queue = prefill_rank(self).sender.watched(queue)
        self.dsv4_pools.run_vital(partial(super().transfer_worker, queue, *rest))

    # These three only collect. `_await_handles`, which ends every chunk, sends.

    def send_kvcache(self, peer: str, source: PageIds, target: PageIds) -> list[Handle]:
        sender, match = prefill_rank(self).sender, partial(self._match_kv, peer)
        held = self.decode_kv_args_table[peer].dst_num_slots
        if (parts := sender.kv_parts(peer, match, source, target, held)) is None:
            return super().send_kvcache(peer, source, target)
        sender.batch_for(peer, parts[0].link).parts += parts
        return []

    def _send_kvcache_generic(self, peer_name: str, **call: Any) -> list[Handle]:  # type: ignore[override]
        """Also each state component for which SGLang has prepared nothing."""
        sender, match = prefill_rank(self).sender, partial(self._match_state, call)
        is_state = call.get("state_type") and call["src_keys"]
        if not (link := is_state and sender.link(peer_name, call["src_keys"], match)):
            return super()._send_kvcache_generic(peer_name, **call)
        pages = checked_pages(link, call["prefill_data_indices"], call["dst_data_indices"])
        sender.batch_for(peer_name, link).parts.append(PageGroup(link, pages))
        return []

    def _transfer_copies(self, peer_name: str, copies: Sequence[Any]) -> list[Handle]:
        if not (batch := prefill_rank(self).sender.current.batches.get(peer_name)):
            return super()._transfer_copies(peer_name, copies)
        batch.copies += copies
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
        if prefill_rank(self).decodes.has_wider_rings(self.decode_kv_args_table[peer]):
            return iter(self._transfer_copies(peer, widened_state(self, peer, ours, theirs)))
        return super().maybe_send_extra(peer, ours, pointers, theirs, *rest, **more)

    def _await_handles(self, handles: list[Handle], *, failure_seen: bool) -> tuple[bool, bool]:
        sender = prefill_rank(self).sender
        for peer in () if failure_seen else list(sender.current.batches):
            if unfinished := sender.send_batch(peer):
                handles += unfinished
                break
        settled, failed = super()._await_handles(handles, failure_seen=failure_seen)
        if settled or not prefill_rank(self).proves:
            return settled, failed
        # SGLang would tell decode nothing. It may, as `OpenWrites` holds back the acknowledgement.
        if failure_seen:
            return True, True
        raise _NixlPostError(self.transport.status_all(handles).reason)

    def _is_gone(self, peer: str) -> bool:
        info = self.decode_kv_args_table[peer]
        if not (is_gone := prefill_rank(self).decodes.has_left((info.endpoint, info.dst_port))):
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
