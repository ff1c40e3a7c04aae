"""All that one rank keeps about its peers and requests, and the thread that watches them."""

import logging
import threading
import time
from collections.abc import Callable

from sglang.srt.disaggregation.utils import DisaggregationMode

from sgl_dsv4_pools.compat.connectors import KVManager, PageIds, StateIds
from sgl_dsv4_pools.config.features import HANDOFF, PAIRING
from sgl_dsv4_pools.pd.admit_on_decode import PrefillPeers
from sgl_dsv4_pools.pd.admit_on_prefill import DecodePeers
from sgl_dsv4_pools.pd.conclude import WATCH_INTERVAL_S, DeadDecodes, DeadPrefills
from sgl_dsv4_pools.pd.handoff import Handoff
from sgl_dsv4_pools.pd.mtp import DraftWindows
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.release import GivenUpWrites
from sgl_dsv4_pools.pd.send.plan import CostModel

logger = logging.getLogger(__name__)


class PDRank:
    """Made before its manager is, whose constructor already starts threads."""

    def __init__(self, manager: KVManager, options: Options) -> None:
        self._manager, self._options = manager, options
        self.pairs, self.hands_off = PAIRING in options.features, HANDOFF in options.features
        # On prefill.
        self.decodes = DecodePeers(manager, options)
        self.handoff = Handoff(manager, options)
        self.dead_decodes = DeadDecodes(manager)
        self.given_up = GivenUpWrites(manager)
        # On decode.
        self.prefills = PrefillPeers(manager, options)
        self.draft_windows = DraftWindows(manager)
        self.dead_prefills = DeadPrefills(manager)

    @property
    def is_prefill(self) -> bool:
        return self._manager.disaggregation_mode == DisaggregationMode.PREFILL

    def start(self, cost: CostModel) -> None:
        if self.hands_off and self.is_prefill:
            self.handoff.start(cost)
        if self.pairs:
            threading.Thread(target=self._watch, name="dsv4-pools-watch", daemon=True).start()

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
        if self.hands_off and is_last:
            self.handoff.start_clock(room)
        # Ids still on their way from the GPU may not be read yet; the handoff checks those.
        if self.pairs and indices_event is None:
            self.decodes.check_own_ids(room, pages, state_indices, aux_index)

    def run_vital(self, thread: Callable[[], None]) -> None:
        """Without such a thread requests would hang while /health stayed 200."""
        try:
            thread()
        except Exception:
            if not self.pairs:
                raise
            if not self._manager._stopped:  # a role switch closes the sockets under it
                logger.exception("dsv4-pools: a PD transfer thread died, so this server stops")
                self._options.on_dead_thread()

    def _watch(self) -> None:
        on_prefill = (self.given_up.check, self.dead_decodes.check, self.decodes.check)
        on_decode = (self.prefills.check, self.dead_prefills.check)
        while not self._manager._stopped:
            time.sleep(WATCH_INTERVAL_S)
            for check in on_prefill if self.is_prefill else on_decode:
                try:
                    check()
                except Exception:  # out of sockets, say; the next round tries again
                    logger.exception("dsv4-pools: could not check on the PD peers")


def rank_of(manager: KVManager) -> PDRank:
    return manager.dsv4_pools  # type: ignore[attr-defined]
