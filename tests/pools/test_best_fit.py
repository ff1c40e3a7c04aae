from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

from sgl_dsv4_pools.pools.best_fit import _PADDING, BestFit, fewest_runs_first
from sgl_dsv4_pools.testing.rigs.page_maps import count_runs


class Event:
    """A forward pass that ends when the test says so."""

    def __init__(self):
        self.fired = False

    def query(self):
        return self.fired

    def synchronize(self):
        raise AssertionError("the scheduler was made to wait")


class Stream:
    def __init__(self):
        self.events = []

    def record_event(self):
        self.events.append(Event())
        return self.events[-1]


def make_allocator(num_pages, device="cpu"):
    return PagedTokenToKVPoolAllocator(num_pages * 256, 256, torch.uint8, device, None, True)


def take(allocator, num_pages):
    return allocator.alloc(num_pages * 256)[::256] // 256


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.data())
def test_the_first_pages_lie_in_the_fewest_runs(lengths, data):
    starts = accumulate((length + 1 for length in lengths), initial=1)
    free = [page for at, n in zip(starts, lengths, strict=False) for page in range(at, at + n)]
    needed = data.draw(st.integers(1, len(free)))
    ordered = fewest_runs_first(torch.tensor(data.draw(st.permutations(free))), needed).tolist()

    assert sorted(ordered) == free
    longest_first = accumulate(sorted(lengths, reverse=True))
    assert count_runs(ordered[:needed]) == 1 + sum(total < needed for total in longest_first)
    if fitting := [length for length in lengths if length >= needed]:
        assert ordered[0] + min(fitting) not in free


@given(st.sets(st.integers(1, 30)), st.integers(1, 30))
def test_padding_to_a_fixed_shape_changes_nothing(free, needed):
    pages = torch.tensor(sorted(free), dtype=torch.int64)
    padded = torch.cat((pages, _PADDING + torch.arange(len(free), 30)))
    ordered = fewest_runs_first(padded, torch.tensor(needed, dtype=torch.int32))
    assert torch.equal(ordered[: len(free)], fewest_runs_first(pages, needed))


@pytest.mark.parametrize(("best_fit", "runs"), [(False, 3), (True, 1)])
def test_a_prompt_skips_the_gaps_that_stock_fills(best_fit, runs):
    allocator = make_allocator(20)
    steering = BestFit(allocator) if best_fit else None
    held = [take(allocator, n) for n in (2, 1, 2, 1, 8, 6)]
    for pages in held[::2]:
        allocator.free_page_ids(pages)
    if steering:
        steering.prepare(6 * 256 - 9)
    assert count_runs(take(allocator, 6).tolist()) == runs
    assert allocator.available_size() == 6 * 256


def test_pages_behind_mtps_guard_wait_until_it_fires():
    allocator, guard = make_allocator(40), Event()
    steering = BestFit(allocator)
    freed, _ = take(allocator, 4), take(allocator, 1)
    allocator.set_reuse_guard_event(guard)
    allocator.free_page_ids(freed)
    steering.prepare(4 * 256)
    assert take(allocator, 4).tolist() == [6, 7, 8, 9]
    guard.fired = True
    steering.prepare(4 * 256)
    assert take(allocator, 4).tolist() == [1, 2, 3, 4]


def test_pages_wait_for_the_forward_passes_queued_when_they_were_freed():
    allocator, stream = make_allocator(40), Stream()
    steering = BestFit(allocator, stream)
    first, _, second, _ = (take(allocator, n) for n in (3, 1, 2, 1))
    allocator.free_page_ids(first)
    allocator.free_page_ids(second)
    stream.events[0].fired = True
    steering.prepare(2 * 256)
    assert take(allocator, 2).tolist() == [1, 2]
    assert [pages.tolist() for pages in allocator.staged_pages] == [[5, 6]]
    assert allocator.available_size() == 36 * 256


def test_a_full_pool_is_left_to_refuse():
    allocator = make_allocator(4)
    steering = BestFit(allocator)
    take(allocator, 4)
    steering.prepare(256)
    assert allocator.alloc(256) is None


@pytest.mark.gpu
def test_nothing_waits_for_the_device():
    allocator = make_allocator(8192, "cuda")
    steering = BestFit(allocator, torch.cuda.Stream())
    freed, _ = take(allocator, 100), take(allocator, 1)
    allocator.free_page_ids(freed)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        steering.prepare(50 * 256)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert take(allocator, 50).tolist() == list(range(1, 51))


def test_ranks_that_must_agree_take_back_only_what_is_idle_on_all():
    def pages_taken(has_fired, others_count):
        allocator, stream = make_allocator(12), Stream()
        steering = BestFit(allocator, stream, lambda count: min(count, others_count.pop(0)))
        allocator.free(allocator.alloc(3 * 256))
        stream.events[0].fired = has_fired
        steering.prepare(3 * 256)
        first = take(allocator, 3).tolist()
        stream.events[0].fired = True
        steering.prepare(3 * 256)
        return first, take(allocator, 3).tolist()

    assert pages_taken(True, [0, 1]) == pages_taken(False, [1, 1]) == ([4, 5, 6], [1, 2, 3])
