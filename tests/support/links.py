"""Slowing and cutting the loopback link of the tests' own network."""

import asyncio
import socket
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

_ROOT, _SLOW, _FAST = 0x10000, 0x10001, 0x10002
_IP = 0x0800
_SMALL = "0x0000/0xfc00+2"  # by the IP header's length
_STANDSTILL, _FULL_SPEED = None, "10gbit"


def slow_link(rate="200kbit"):
    """Packets of 1 KiB and more crawl. Control messages are smaller, and pass."""
    return _shaped(rate, _SLOW, [([_SMALL], _FAST)])


def lost_payloads():
    return slow_link(_STANDSTILL)


def outage():
    return _shaped(_STANDSTILL, _SLOW, [])


def cut_off(server):
    """No packet passes on the ports that it has now, but for its HTTP port."""
    processes = [(leader := psutil.Process(server.pid)), *leader.children(recursive=True)]
    ports = {c.laddr.port for p in processes for c in p.net_connections("tcp")} - {server.port}
    keys = (key for n in ports for key in (f"{n << 16:#x}/0xffff0000+20", f"{n:#x}/0xffff+20"))
    return _shaped(_STANDSTILL, _FAST, [([key], _SLOW) for key in keys])


def is_retransmitting():
    """Whether any socket holds unacknowledged payload, with an owner or without."""
    tables = (Path("/proc/net", name).read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
    return any(int(row.split()[4].split(":")[0], 16) > 4096 for rows in tables for row in rows)


@contextmanager
def _shaped(rate, default, filters):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("there is no private network to slow down")
    pyroute2 = pytest.importorskip("pyroute2")
    asyncio.set_event_loop_policy(None)  # importing SGLang may choose uvloop, which lacks netlink
    with pyroute2.IPRoute() as routes:
        (lo,) = routes.link_lookup(ifname="lo")
        try:
            routes.tc("add", "htb", lo, _ROOT, default=default - _ROOT)
        except pyroute2.NetlinkError as error:
            pytest.skip(f"this kernel cannot slow a link: {error}")
        try:
            for kind, limit in ((_SLOW, rate or _FULL_SPEED), (_FAST, _FULL_SPEED)):
                routes.tc("add-class", "htb", lo, kind, parent=_ROOT, rate=limit)
            if rate is _STANDSTILL:
                kinds = pyroute2.netlink.rtnl.tcmsg.plugins  # it takes a parent only for these
                kinds.setdefault("blackhole", kinds["pfifo"])
                routes.tc("add", "blackhole", lo, 0x20000, parent=_SLOW, limit=1)
            for keys, target in filters:
                match = {"keys": keys, "target": target}
                routes.tc("add-filter", "u32", lo, parent=_ROOT, prio=1, protocol=_IP, **match)
            yield
        finally:
            routes.tc("del", "htb", lo, _ROOT)
