"""What a rank of either role keeps about its peers, and the thread that checks on them."""

import logging
from collections.abc import Callable, Iterable

from sgl_dsv4_pools.compat.connectors import KVManager
from sgl_dsv4_pools.config.features import PAIRING
from sgl_dsv4_pools.pd.failure_detector import Probes, watch
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.protocol.readiness import Peers

logger = logging.getLogger(__name__)


class Rank:
    """Made before its manager is, whose constructor already starts threads."""

    def __init__(self, manager: KVManager, options: Options) -> None:
        self.manager, self.options = manager, options
        self.pairs = PAIRING in options.features
        self.probes, self.health = Probes(), options.health

    def start(self) -> None:
        """Once its manager is built."""
        self.health.follow(self.peers, self.options.description, self.options.weights)
        checks = (*self.checks(), self.probes.close_unused, self.health.check)
        watch(checks, lambda: self.manager._stopped, self.probes.close)

    def checks(self) -> Iterable[Callable[[], None]]:
        """What the watch thread runs once a second."""
        raise NotImplementedError

    def peers(self) -> Peers:
        raise NotImplementedError

    def run_vital(self, thread: Callable[[], None]) -> None:
        """Without such a thread requests would hang while /health stayed 200."""
        try:
            thread()
        except Exception:
            if not self.pairs:
                raise
            if not self.manager._stopped:  # a role switch closes the sockets under it
                logger.exception("dsv4-pools: a PD transfer thread died, so this server stops")
                self.options.on_dead_thread()


def rank_of(manager: KVManager) -> Rank:
    return manager.dsv4_pools  # type: ignore[attr-defined]
