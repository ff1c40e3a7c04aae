"""The handoff over NIXL."""

import json
from typing import Any

from sglang.srt.disaggregation.nixl.conn import NixlKVManager, _require_posted
from sglang.srt.disaggregation.transport.base import Status
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.transfer.manager import HandoffManager, Pairing
from sgl_dsv4_pools.transfer.plan import CostModel

_GPU_COST = CostModel(write_us=5.0, window_us=150.0, pack_us_per_mb=0.6)
_CPU_COST = CostModel(write_us=1.0, window_us=200.0, pack_us_per_mb=150.0)
# UCX posts a batch from one thread unless it has 1,024 writes. Over CUDA IPC a write
# takes 8 to 17 us to post, and with the gather every batch is shorter than that.
_WRITES_A_THREAD = 8


class NixlManager(HandoffManager, NixlKVManager):
    def init_engine(self) -> None:
        setting = envs.SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS
        params = json.loads(setting.get())
        if (
            self.disaggregation_mode == DisaggregationMode.PREFILL
            and get_device().device == "cuda"
            and envs.SGLANG_DISAGGREGATION_NIXL_BACKEND.get() == "UCX"
            and isinstance(params, dict)
        ):
            params.setdefault("split_batch_size", str(_WRITES_A_THREAD))
        with setting.override(json.dumps(params)):
            super().init_engine()

    def send_kvcache(self, peer_name: str, prefill_kv_indices: Any, dst_kv_indices: Any) -> Any:
        link = self._link(peer_name, self._local_keys.kv, lambda: self._pair_kv(peer_name))
        if link is None:
            return super().send_kvcache(peer_name, prefill_kv_indices, dst_kv_indices)
        target_pages = self.decode_kv_args_table[peer_name].dst_num_slots
        pages = self._checked_pages(prefill_kv_indices, dst_kv_indices, target_pages)
        handles = self.handoff.send(link, self.handoff.plan(link, pages), self.transport.write_all)
        # Raising tells decode that its pages are free, which is true only if no write
        # started and did not finish. Otherwise the worker gets the handles to judge.
        if all(h.xfer is None or self.transport.status(h).status is Status.DONE for h in handles):
            _require_posted(
                [handle for handle in handles if handle.xfer is None],
                create_msg="NIXL could not create the KV transfer",
                post_msg="NIXL could not post the KV transfer",
            )
        return handles

    def _cost_model(self, on_gpu: bool) -> CostModel:
        return _GPU_COST if on_gpu else _CPU_COST

    def _build_transfer_dst_indices(self, *, peer_info: Any, n_src: int, n_dst: int) -> list[int]:
        if n_src == n_dst or self.kv_args.kv_layer_ids or self.kv_args.num_draft_entries:
            return super()._build_transfer_dst_indices(
                peer_info=peer_info, n_src=n_src, n_dst=n_dst
            )
        # SGLang's own raises for a V4 pipeline stage, though it can slice the entries by stage.
        _, theirs, _ = self.get_mla_kv_ptrs_with_pp(list(range(n_src)), list(range(n_dst)))
        return theirs

    def _pair_kv(self, peer: str) -> Pairing | None:
        info, sizes = self.decode_kv_args_table[peer], self.kv_args.kv_item_lens
        if info.dst_homogeneous_mem_kind != self.src_mem_kind:  # HiSparse receives on the host
            return None
        theirs = self._build_transfer_dst_indices(
            peer_info=info, n_src=len(sizes), n_dst=len(info.dst_kv_ptrs)
        )
        if [info.dst_kv_item_lens[at] for at in theirs] != sizes:
            return None
        return Pairing([self._peers[peer].keys.kv[at] for at in theirs], sizes)
