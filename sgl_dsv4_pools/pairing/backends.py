"""The few steps of pairing that NIXL and Mooncake take differently."""

from collections.abc import Iterator
from typing import Any

from sgl_dsv4_pools.pairing.decode import DecodeSide
from sgl_dsv4_pools.pairing.prefill import PrefillSide
from sgl_dsv4_pools.pairing.settling import Settling


class NixlPairing(PrefillSide, DecodeSide, Settling):
    def maybe_send_extra(
        self, peer: str, ours: Any, pointers: Any, theirs: Any, *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        if self._has_wider_rings(self.decode_kv_args_table[peer]):
            return iter(self._transfer_copies(peer, self._widened_state(peer, ours, theirs)))
        return super().maybe_send_extra(peer, ours, pointers, theirs, *args, **kwargs)

    def _prepare_state_xfer(self, peer_info: Any) -> None:
        if not self._has_wider_rings(peer_info):
            super()._prepare_state_xfer(peer_info)

    def _await_handles(self, handles: list[Any], *, failure_seen: bool) -> tuple[bool, bool]:
        settled, failed = super()._await_handles(handles, failure_seen=failure_seen)
        if not settled:
            self._note_unsettled(handles)
        return settled, failed


class MooncakePairing(PrefillSide, DecodeSide, Settling):
    def maybe_send_extra(self, request: Any, ours: Any, *args: Any, **kwargs: Any) -> int:
        if not self._has_wider_rings(request):
            return super().maybe_send_extra(request, ours, *args, **kwargs)
        peer = request.mooncake_session_id
        return self._transfer_copies(
            peer, self._widened_state(peer, ours, request.dst_state_indices)
        )

    def _validate_peer_state_layout(self, registration_info: Any) -> tuple[bool, str | None]:
        if self._has_wider_rings(registration_info):
            return True, None
        return super()._validate_peer_state_layout(registration_info)
