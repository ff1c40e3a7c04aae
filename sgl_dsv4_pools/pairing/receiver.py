"""One request on decode."""

from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVReceiver

from sgl_dsv4_pools.pairing.decode import PrefillPeer
from sgl_dsv4_pools.protocol.checks import bounds_of
from sgl_dsv4_pools.protocol.messages import Hello, Refusal, encode_hello, encode_refusal


class PairedReceiver(CommonKVReceiver):
    """Goes before a backend's receiver among the bases."""

    _peer = PrefillPeer()

    def init(self, prefill_dp_rank: int) -> None:
        manager = self.kv_mgr
        # Also the requests queued behind a refusal: each one asks again.
        manager.try_ensure_parallel_info(self.bootstrap_addr)
        self.prefill_info = manager.prefill_info_table.get(self.bootstrap_addr)
        self._peer = getattr(self.prefill_info, "dsv4_pools_peer", self._peer)
        if self._peer.refusal:
            self._refuse(self._peer.refusal, prefill_dp_rank)
            return
        super().init(prefill_dp_rank)
        if ranks := getattr(self, "bootstrap_infos", None):
            ports = {(rank["rank_ip"], rank["rank_port"]): rank["transfer_rank"] for rank in ranks}
            manager.watch_room(
                self.bootstrap_room, self.bootstrap_addr, ports, self._peer.has_plugin
            )

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: Any = None,
        state_indices: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._peer.draftless and state_indices:
            self.kv_mgr.clear_draft_window(state_indices)
        super().send_metadata(kv_indices, aux_index, state_indices, *args, **kwargs)

    def _get_bootstrap_info_from_server(self, dp_rank: int, cp: int, tp: int, pp: int) -> Any:
        rank = super()._get_bootstrap_info_from_server(dp_rank, cp, tp, pp)
        if rank is not None:
            rank["transfer_rank"] = self._peer.topology(self.prefill_info).transfer_rank(tp, cp, pp)
        return rank

    def _register_kv_args(self) -> bool:
        manager = self.kv_mgr
        if self._peer.has_plugin:
            hello = Hello(self._address, manager.pairing.description, bounds_of(manager.kv_args))
            if not self._tell_prefill(encode_hello(hello)):
                return False
        return super()._register_kv_args()

    @property
    def _address(self) -> tuple[str, int]:
        return self.kv_mgr.local_ip, self.kv_mgr.rank_port

    def _refuse(self, reason: str, prefill_dp_rank: int) -> None:
        """Fail the request here, and on prefill, which would otherwise wait for us."""
        manager, room = self.kv_mgr, self.bootstrap_room
        # One rank is enough: a prefill's ranks agree on each request's fate. Every stage
        # polls for itself, though.
        stages = range(self.prefill_info.pp_size)
        ranks = [self._get_bootstrap_info_from_server(prefill_dp_rank, 0, 0, pp) for pp in stages]
        self.bootstrap_infos = [rank for rank in ranks if rank is not None]
        if self._peer.has_plugin:
            self._tell_prefill(encode_refusal(Refusal(self._address, room, reason)))
        else:
            self._send_abort_notification()
            manager.repeat_abort(self)
        self.abort_notified = True
        # Not remembered, so a prefill that is restarted with the right flags is served at once.
        manager.prefill_info_table.pop(self.bootstrap_addr, None)
        manager.record_failure(room, reason)
        manager.update_status(room, KVPoll.Failed)
        self.conclude_state = KVPoll.Failed

    def _tell_prefill(self, frames: list[bytes]) -> bool:
        return all(
            self._send_bootstrap_message(
                bootstrap_info=rank, message=frames, operation="_register_kv_args"
            )
            for rank in self.bootstrap_infos
        )
