import os

import pytest

from sgl_dsv4_pools.routing import rooms
from sgl_dsv4_pools.routing.rooms import RoomTable


def test_the_first_claim_holds_on_both_sides_unless_it_is_overruled():
    server, controller = RoomTable.create(1), RoomTable.open(os.getpid(), 1)
    for room in (0, -5, 2**63 - 1, 2**70 + 3):
        assert server.get(room) is None
        assert (controller.claim(room, 3), server.claim(room, 1)) == (3, 3)
        assert controller.claim(room, 2, overrule=True) == server.get(room) == 2
    with pytest.raises(FileNotFoundError):
        RoomTable.open(os.getpid(), 11)


def test_the_oldest_rooms_are_forgotten():
    table = RoomTable.create(2)
    for room in range(rooms._MOST_ROOMS):
        table.claim(room, 1, overrule=True)
    table.claim(9, 2, overrule=True)
    assert [table.get(room) for room in (0, 1, 9)] == [None, 1, 2]
