"""All that one rank keeps about its peers and requests, and the thread that watches them."""

import logging
from collections.abc import Callable, Iterator

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import KVManager, PageIds, StateIds
from sgl_dsv4_pools.config.features import HANDOFF, MAPPED, PAIRING
from sgl_dsv4_pools.pd.admit_on_decode import PrefillPeers, Receivers
from sgl_dsv4_pools.pd.admit_on_prefill import DecodePeers
from sgl_dsv4_pools.pd.conclude import DeadPeers
from sgl_dsv4_pools.pd.handoff import Handoff
from sgl_dsv4_pools.pd.liveness import Lifelines
from sgl_dsv4_pools.pd.mapped import offer_pools
from sgl_dsv4_pools.pd.mtp import DraftWindows
from sgl_dsv4_pools.pd.options import Options, device_of, reachable_memory, regions_of
from sgl_dsv4_pools.pd.release import HeldPages, OpenWrites
from sgl_dsv4_pools.pd.send.plan import CostModel
from sgl_dsv4_pools.pd.shares import Shares
from sgl_dsv4_pools.pd.watch import watch

logger = logging.getLogger(__name__)


class PDRank:
    """Made before its manager is, whose constructor already starts threads."""

    def __init__(self, manager: KVManager, options: Options, sees_ends: bool) -> None:
        """`sees_ends` is whether the backend shows when a failed write has stopped."""
        self._manager, self._options, self._lifelines = manager, options, Lifelines()
        self.pairs, self.hands_off = PAIRING in options.features, HANDOFF in options.features
        defers = envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE.get()
        self.proves = self.pairs and sees_ends and defers  # when it acknowledges an abort
        if self.pairs and not self.proves:
            logger.warning(
                "dsv4-pools: %s, so a failed request's pages are reused as SGLang reuses them, "
                "without proof that its writes have ended",
                "this Mooncake engine does not show a write's end"
                if defers
                else "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE is off",
            )
        # On prefill.
        self.decodes = DecodePeers(manager, options, self._lifelines)
        self.handoff = Handoff(manager, options, self.decodes, self._lifelines)
        self.open_writes = OpenWrites(manager, self.proves)
        # On decode.
        self.prefills, self.receivers = PrefillPeers(manager, options), Receivers()
        self.draft_windows = DraftWindows(manager)
        self.held_pages = HeldPages(manager, options, self._lifelines, self.receivers)
        self.shares = Shares(manager, options.trouble)
        # On both.
        self.trouble = options.trouble
        self._dead_peers = DeadPeers(manager, self._lifelines, self.receivers)

    @property
    def is_prefill(self) -> bool:
        return self._manager.disaggregation_mode == DisaggregationMode.PREFILL

    def start(self, cost: CostModel) -> None:
        if self.hands_off and self.is_prefill:
            self.handoff.start(cost)
        if MAPPED in self._options.features and not self.is_prefill:
            args, fabric = self._manager.kv_args, self._options.maps_fabric
            with reachable_memory():
                self._probe, self.prefills.offer = offer_pools(
                    regions_of(args), device_of(args), fabric
                )
        if self.pairs or self.is_prefill:
            last = (self._lifelines.close_unused, self.trouble.check)
            watch(
                lambda: (*self._checks(), *last),
                lambda: self._manager._stopped,
                self._lifelines.close,
            )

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

    def set_paused(self, is_paused: bool) -> None:
        """On decode. Prefill compares the weights of requests that it has yet to start."""
        self.prefills.is_paused = is_paused
        for room, receiver in self.receivers.by_room().items():
            if self._manager.request_status.get(room) == KVPoll.WaitingForInput:
                self.prefills.greet_if_weights_changed(receiver)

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

    def _checks(self) -> Iterator[Callable[[], None]]:
        if not self.is_prefill:
            yield from (
                self.prefills.check,
                self._dead_peers.check_on_decode,
                self.held_pages.check,
            )
            return
        yield from (self.open_writes.check, self.decodes.check)
        if self.pairs:
            yield from (self._dead_peers.check_on_prefill, self.decodes.requests.check)
        if self.hands_off:
            yield self.handoff.check


def rank_of(manager: KVManager) -> PDRank:
    return manager.dsv4_pools  # type: ignore[attr-defined]
