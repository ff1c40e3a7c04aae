"""Telling a dead peer from a slow one."""

import errno
import selectors
import socket
import time
from collections.abc import Iterable

from sgl_dsv4_pools.protocol.messages import Address

_PROBE_TIMEOUT_S = 0.5


def known_dead(addresses: Iterable[Address]) -> set[Address]:
    """Those whose host refuses a connection to their control port.

    Only that proves that the process has gone. A frozen process still accepts, and a
    lost host gives no answer at all: both are left to SGLang's timeouts.
    """
    dead = set()
    with selectors.DefaultSelector() as selector:
        for address in set(addresses):
            probe = None
            try:
                family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
                probe = socket.socket(family)
                probe.setblocking(False)
                probe.connect(address)
            except BlockingIOError:
                assert probe is not None
                selector.register(probe, selectors.EVENT_WRITE, address)
                continue
            except ConnectionRefusedError:
                dead.add(address)
            except (OSError, OverflowError, UnicodeError):
                pass
            if probe:
                probe.close()
        deadline = time.monotonic() + _PROBE_TIMEOUT_S
        probes = {key.data: key.fileobj for key in selector.get_map().values()}
        while selector.get_map() and (left_s := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left_s):
                selector.unregister(key.fileobj)
        for address, waiting in probes.items():
            assert isinstance(waiting, socket.socket)
            if waiting.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED:
                dead.add(address)
            waiting.close()
    return dead
