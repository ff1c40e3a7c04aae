"""What the managers of both roles share: options, the watch thread, and dead threads."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager
from sglang.srt.disaggregation.utils import DisaggregationMode

from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.protocol.description import Description

logger = logging.getLogger(__name__)

WATCH_INTERVAL_S = 1.0


@dataclass(frozen=True)
class PairingOptions:
    layout: Layout  # of this rank
    description: Description
    on_dead_thread: Callable[[], None]


class PairedManager(CommonKVManager):
    """Goes before a backend's manager among the bases."""

    pairing: ClassVar[PairingOptions]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._said: set[str] = set()
        super().__init__(*args, **kwargs)
        threading.Thread(target=self._watch, name="dsv4-pools-watch", daemon=True).start()

    @property
    def is_prefill(self) -> bool:
        return self.disaggregation_mode == DisaggregationMode.PREFILL

    def say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "dsv4-pools: %s", message)

    def transfer_worker(self, *args: Any, **kwargs: Any) -> None:
        self._vital(super().transfer_worker, *args, **kwargs)

    def _serve_control_messages(self, recv: Any, parse: Any, handle: Any) -> None:
        def parse_any(frames: list[bytes]) -> Any:
            try:
                return parse(frames)
            except Exception as error:  # SGLang drops a message only for a ValueError
                raise ValueError(f"{type(error).__name__}: {error}") from error

        self._vital(super()._serve_control_messages, recv, parse_any, handle)

    def _is_open(self, room: int) -> bool:
        return self.request_status.get(room) not in (None, KVPoll.Success, KVPoll.Failed)

    def _check_peers(self) -> None:
        """One round of the watch."""

    def _watch(self) -> None:
        while not self._stopped:
            time.sleep(WATCH_INTERVAL_S)
            try:
                self._check_peers()
            except Exception:  # out of sockets, say; SGLang's timeouts cover this round
                logger.exception("dsv4-pools: could not check on the PD peers")

    def _vital(self, body: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Without this thread requests would hang while /health stayed 200."""
        try:
            body(*args, **kwargs)
        except Exception:
            if self._stopped:  # a role switch closes the sockets under it
                return
            logger.exception("dsv4-pools: a PD transfer thread died, so this server stops")
            self.pairing.on_dead_thread()
