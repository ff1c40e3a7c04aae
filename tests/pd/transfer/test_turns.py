import threading
import time

from sgl_dsv4_pools.pd.transfer import turns as turns_module
from sgl_dsv4_pools.pd.transfer.turns import Turns


def test_a_wait_ends_empty_handed_when_the_buffer_does_not_return():
    turns = Turns()
    assert (turns.take(), turns.take(), turns.take(0.01)) == (True, False, False)


def test_a_waiter_is_served_before_the_thread_that_gave_the_buffer_back(monkeypatch):
    monkeypatch.setattr(turns_module, "MAX_WAIT_S", 60)
    turns, served = Turns(), []
    turns.take()
    waiter = threading.Thread(target=lambda: served.append(turns.take(60)))
    waiter.start()
    while not turns._waiting:
        time.sleep(0.001)
    turns.give_back()
    assert not turns.take()
    waiter.join()
    assert served == [True]


def test_nobody_waits_behind_a_stalled_turn(monkeypatch):
    turns = Turns()
    turns.take()
    time.sleep(turns_module.MAX_WAIT_S)
    waits = []
    monkeypatch.setattr(turns._changed, "wait", waits.append)
    assert not turns.take(60)
    assert all(seconds <= 0 for seconds in waits)
