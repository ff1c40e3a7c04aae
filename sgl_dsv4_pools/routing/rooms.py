"""Which of prefill's DP ranks has each bootstrap room, under `follow_bootstrap_room`.

With that method decode takes the room modulo the DP size, so it would miss a request that went
elsewhere. Prefill therefore tells every decode to ask, as SGLang does under its other methods.
There the scheduler posts each room once it has the request, which can be a forward pass later.
Here the DP controller writes it at once into memory that it shares with the bootstrap server.
"""

import fcntl
import mmap
import os
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from aiohttp import web

from sgl_dsv4_pools.compat.routing import RoomBootstrapServer

_MOST_ROOMS = 1 << 16
_ROOM_MASK = (1 << 64) - 1
_TABLE = np.dtype([("count", "u8"), ("rooms", "u8", _MOST_ROOMS), ("ranks", "u2", _MOST_ROOMS)])
_PATIENCE_S = 2  # how much later than decode prefill may get a request, and still choose its rank


class RoomTable:
    """A ring of the latest rooms, for two processes. The first to state a room's rank decides."""

    def __init__(self, descriptor: int) -> None:
        table = np.frombuffer(mmap.mmap(descriptor, 0), _TABLE)
        self._descriptor, self._count = descriptor, table["count"]
        self._rooms, self._ranks = table["rooms"][0], table["ranks"][0]

    @classmethod
    def create(cls, port: int) -> "RoomTable":
        descriptor = os.memfd_create(_name(port))
        os.ftruncate(descriptor, _TABLE.itemsize)
        return cls(descriptor)

    @classmethod
    def open(cls, pid: int, port: int) -> "RoomTable":
        """That of the bootstrap server on `port`, which runs in process `pid`."""
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # it was closed meanwhile
                if os.readlink(path).startswith(f"/memfd:{_name(port)} "):
                    return cls(os.open(path, os.O_RDWR))
        raise FileNotFoundError(f"process {pid} has no {_name(port)}")

    def get(self, room: int) -> int | None:
        with self._locked():
            return self._find(room)

    def claim(self, room: int, rank: int, overrule: bool = False) -> int:
        """Returns the room's rank, which is an earlier claim's unless this one overrules."""
        with self._locked():
            earlier = None if overrule else self._find(room)
            rank = rank if earlier is None else earlier
            slot = int(self._count[0]) % _MOST_ROOMS  # a known room too, so that it lasts
            self._rooms[slot], self._ranks[slot] = room & _ROOM_MASK, rank
            self._count += 1
        return rank

    def _find(self, room: int) -> int | None:
        count = int(self._count[0])
        slots = np.flatnonzero(self._rooms[:count] == np.uint64(room & _ROOM_MASK))
        if not len(slots):
            return None
        return int(self._ranks[slots[np.argmax((slots - count) % _MOST_ROOMS)]])  # the latest

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)


def _name(port: int) -> str:
    return f"dsv4-pools-rooms-{port}"


def answer_from_table(server: RoomBootstrapServer) -> None:
    """Before the bootstrap server runs."""
    table, first_asked_s = RoomTable.create(server.port), OrderedDict[int, float]()

    def rank_of(room: int) -> int | None:
        if (rank := table.get(room)) is not None:
            return rank
        if posted := server.room_to_dp_rank.get(room):  # as for a request that prefill rejected
            return table.claim(room, posted["dp_rank"])
        waited_s = time.monotonic() - first_asked_s.setdefault(room, time.monotonic())
        if len(first_asked_s) > _MOST_ROOMS:
            first_asked_s.popitem(last=False)
        # Decode has no timeout until it knows the rank. And a decode that has retracted a request
        # may send it to prefill only then. So the room gets the rank that stock SGLang gives it.
        if waited_s >= _PATIENCE_S and server.dp_size:
            return table.claim(room, room % server.dp_size)
        return None

    @web.middleware
    async def answer(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if request.match_info.handler != server._handle_query_dp_ranks:
            return await handler(request)
        ranks = {
            room: rank_of(room) for room in map(int, (await request.json())["bootstrap_rooms"])
        }
        return web.json_response({room: rank for room, rank in ranks.items() if rank is not None})

    server.follow_bootstrap_room = False  # the ranks' registration leaves a value that is set
    server.app.middlewares.append(answer)
