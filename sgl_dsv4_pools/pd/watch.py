"""The thread that checks on a rank's peers."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

logger = logging.getLogger(__name__)

WATCH_INTERVAL_S = 1.0


def watch(
    checks: Callable[[], Iterable[Callable[[], None]]],
    has_stopped: Callable[[], bool],
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    def run() -> None:
        while not has_stopped():
            time.sleep(WATCH_INTERVAL_S)
            for check in checks():
                try:
                    check()
                except Exception:  # out of sockets, say; the next round tries again
                    logger.exception("dsv4-pools: could not check on the PD peers")
        on_stop()

    threading.Thread(target=run, name="dsv4-pools-watch", daemon=True).start()
