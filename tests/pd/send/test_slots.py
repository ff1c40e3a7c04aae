import threading
import time

from sgl_dsv4_pools.pd.send.slots import QUARANTINE_S, Slots


def test_a_wait_ends_empty_handed_when_no_slot_returns():
    slots = Slots(1)
    assert (slots.take(), slots.take(), slots.take(0.01)) == (0, None, None)


def test_a_waiter_is_served_before_the_thread_that_gave_the_slot_back():
    slots, served = Slots(1), []
    slot = slots.take()
    waiter = threading.Thread(target=lambda: served.append(slots.take(60)))
    waiter.start()
    while not slots._waiting:
        time.sleep(0.001)
    slots.give_back(slot)
    assert slots.take() is None
    waiter.join()
    assert served == [slot]


def test_quarantine_needs_both_time_and_a_settled_write():
    now, writing = [0.0], [False]
    slots = Slots(1, clock=lambda: now[0])
    slots.quarantine(slots.take(), lambda: writing[0])
    assert slots.take() is None
    now[0], writing[0] = QUARANTINE_S, True
    assert slots.take() is None
    writing[0] = False
    assert slots.take() == 0
