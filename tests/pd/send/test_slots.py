import threading
import time

from sgl_dsv4_pools.pd.send.slots import Slots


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


def test_a_held_slot_returns_when_its_last_write_has_ended():
    slots, ended = Slots(1), [True, False]
    slots.hold(slots.take(), [lambda: ended[0], lambda: ended[1]])
    slots.review()
    assert slots.take() is None
    ended[1] = True
    slots.review()
    assert slots.take() == 0
