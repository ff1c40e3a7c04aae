"""Slowing the loopback link of the tests' own network."""

import asyncio
import socket
from contextlib import contextmanager

import pytest

_ROOT, _SLOW, _FAST = 0x10000, 0x10001, 0x10002
_IP = 0x0800


@contextmanager
def slow_link(rate="200kbit"):
    """Packets of 1 KiB and more crawl. Control messages are smaller, and pass."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("there is no private network to slow down")
    pyroute2 = pytest.importorskip("pyroute2")
    asyncio.set_event_loop_policy(None)  # importing SGLang may choose uvloop, which lacks netlink
    with pyroute2.IPRoute() as routes:
        (lo,) = routes.link_lookup(ifname="lo")
        try:
            routes.tc("add", "htb", lo, _ROOT, default=_SLOW - _ROOT)
        except pyroute2.NetlinkError as error:
            pytest.skip(f"this kernel cannot slow a link: {error}")
        try:
            for kind, limit in ((_SLOW, rate), (_FAST, "10gbit")):
                routes.tc("add-class", "htb", lo, kind, parent=_ROOT, rate=limit)
            small = {"keys": ["0x0000/0xfc00+2"], "target": _FAST}  # by the IP header's length
            routes.tc("add-filter", "u32", lo, parent=_ROOT, prio=1, protocol=_IP, **small)
            yield
        finally:
            routes.tc("del", "htb", lo, _ROOT)
