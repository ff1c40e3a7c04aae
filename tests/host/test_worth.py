from sgl_dsv4_pools.host.resume import page_prints
from sgl_dsv4_pools.host.worth import LEAST_STAY, Kind, Worth


def run(worth, requests, gains):
    """Each request offers a window of two kinds, and pages leave at an age of 100."""
    for _ in range(requests):
        worth.count_request()
        worth.evicted(Kind.END, worth.now - 100)
        worth.stored(40)
        worth.offer(Kind.CHUNK_END, 8)
        worth.offer(Kind.EARLIER_END, 8)
        for kind, (age, pages) in gains.items():
            worth.gain(kind, worth.now - age, pages)
    return worth.stay[Kind.CHUNK_END], worth.stay[Kind.EARLIER_END]


def test_windows_stay_while_longer_kept_pages_would_bring_nothing():
    assert run(Worth(True, False), 500, {}) == (1, 1)


def test_a_kind_stays_as_long_as_it_pays_and_follows_a_change_of_traffic():
    worth, pages = Worth(True, False), {Kind.END: (120, 50)}
    assert run(worth, 500, pages | {Kind.EARLIER_END: (20, 30)}) == (LEAST_STAY, 1 / 4)
    assert run(worth, 2000, pages | {Kind.CHUNK_END: (90, 30)}) == (1, LEAST_STAY)


def test_a_pages_print_depends_on_all_before_it_and_on_the_salt():
    tokens = list(range(800))
    prints = page_prints(tokens, 0)
    assert page_prints(tokens[:600], 0) == prints[:2]
    assert len({*prints, *page_prints([7, *tokens[1:]], 0), *page_prints(tokens, 1)}) == 9
