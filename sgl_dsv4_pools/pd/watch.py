"""The thread that checks on a rank's peers."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

import torch

logger = logging.getLogger(__name__)

WATCH_INTERVAL_S = 1.0


def watch(
    checks: Callable[[], Iterable[Callable[[], None]]],
    has_stopped: Callable[[], bool],
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        if gpu is not None:  # or a check's first CUDA call would take memory on GPU 0
            torch.cuda.set_device(gpu)
        while not has_stopped():
            time.sleep(WATCH_INTERVAL_S)
            for check in checks():
                try:
                    check()
                except Exception:  # out of sockets, say; the next round tries again
                    logger.exception("dsv4-pools: could not check on the PD peers")
        on_stop()

    threading.Thread(target=run, name="dsv4-pools-watch", daemon=True).start()
