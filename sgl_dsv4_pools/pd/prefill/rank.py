"""All that one prefill rank keeps about its peers and requests."""

from collections.abc import Callable, Iterator
from typing import cast

from sgl_dsv4_pools.compat.connectors import KVManager, PageIds, StateIds
from sgl_dsv4_pools.config.features import HANDOFF
from sgl_dsv4_pools.pd.deferred_release import OpenWrites, defers_release
from sgl_dsv4_pools.pd.failure_detector import OlderRooms, is_open
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.prefill.handshake import DecodePeers
from sgl_dsv4_pools.pd.prefill.sender import KVSender
from sgl_dsv4_pools.pd.rank import Rank, rank_of
from sgl_dsv4_pools.pd.transfer.plan import CostModel
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.readiness import Peers


class PrefillRank(Rank):
    first_costs: CostModel  # its manager sets them, as they depend on the transport

    def __init__(self, manager: KVManager, options: Options, sees_ends: bool) -> None:
        super().__init__(manager, options)
        self.sends = HANDOFF in options.features  # else SGLang's own code posts the writes
        self.proves = self.pairs and sees_ends and defers_release()  # when it acknowledges an abort
        self.decodes = DecodePeers(manager, options, self.probes)
        self.sender = KVSender(manager, options, self.decodes, self.probes)
        self.open_writes = OpenWrites(manager, self.proves)
        self._older = OlderRooms()

    def start(self) -> None:
        if self.sends:
            self.sender.start(self.first_costs)
        super().start()

    def checks(self) -> Iterator[Callable[[], None]]:
        yield from (self.open_writes.check, self.decodes.check)
        if self.pairs:
            yield from (self._fail_rooms_of_exited, self.decodes.requests.check)
        if self.sends:
            yield self.sender.check

    def peers(self) -> Peers:
        return self.decodes.peers()

    def note_chunk(
        self,
        room: int,
        pages: PageIds,
        _: slice,
        is_last: bool,
        aux_index: int | None = None,
        state_indices: StateIds | None = None,
        indices_event: object = None,
        **__: object,
    ) -> None:
        """Before a chunk is queued, with the arguments of `add_transfer_request`."""
        if self.sends and is_last:
            self.sender.start_clock(room)
        # Ids still on their way from the GPU may not be read yet. The sender checks those.
        if self.pairs and indices_event is None:
            self.decodes.check_own_ids(room, pages, state_indices, aux_index)

    def _fail_rooms_of_exited(self) -> None:
        """Long before SGLang's timeouts would."""
        prefill = self.manager
        rooms = self._older(
            {room for room in list(prefill.transfer_infos) if is_open(prefill, room)}
        )
        waiting = {room: prefill._room_notify_targets(room) for room in rooms}
        dead = self.probes.exited(address for targets in waiting.values() for address in targets)
        for room, targets in waiting.items():
            if gone := dead.intersection(targets):
                reason = Cause.PEER_DOWN.reason("decode rank {}:{} has exited".format(*gone.pop()))
                living = [target for target in targets if target not in dead]
                prefill.conclude_failure(bootstrap_room=room, failure_reason=reason, targets=living)


def prefill_rank(manager: KVManager) -> PrefillRank:
    return cast(PrefillRank, rank_of(manager))
