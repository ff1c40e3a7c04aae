"""A barrier between GPUs that a CUDA graph can replay: its count lives on the device.

A rank's state is int64s: the barriers passed, a fault, its timeout in ms, then each rank's flag.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

FAULT, TIMEOUT_MS, FLAGS = 1, 2, 3  # places in the state
TAG_BITS = 16
_FAULT, _PATIENCE, _FLAGS, _TAG_BITS = map(tl.constexpr, (FAULT, TIMEOUT_MS, FLAGS, TAG_BITS))


def wait(
    state: torch.Tensor,
    states: torch.Tensor,
    rank: int,
    tag: int,
    alarm: torch.Tensor | None = None,
) -> None:
    """Hold the stream until all ranks are here. `states` has the address of each one's state.

    The fault becomes 1 + a rank that did not come, or minus that for one with another `tag`.
    After a fault this does nothing, so that a graph of many barriers waits once. With an `alarm`
    in pinned memory, the fault is written there and the stream is held for good.
    """
    world = len(states)
    size = triton.next_power_of_2(world)
    _wait_for_ranks[(1,)](state, states, rank, world, tag, alarm, SIZE=size, num_warps=1)


@triton.jit(do_not_specialize=["rank", "world", "tag"])
def _wait_for_ranks(state, states, rank, world, tag, alarm, SIZE: tl.constexpr):
    if tl.load(state + _FAULT) == 0:
        count = tl.load(state) + 1
        # Each rank starts with its next neighbour, so that no one link gets all first writes.
        peer = (rank + 1 + tl.arange(0, SIZE)) % world
        theirs = tl.load(states + peer).to(tl.pointer_type(tl.int64))
        # A plain store: earlier kernels have ended, and PCIe has no atomics between GPUs.
        tl.store(theirs + _FLAGS + rank, (count << _TAG_BITS) + tag, cache_modifier=".wt")
        deadline = globaltimer() + tl.load(state + _PATIENCE) * 1000000
        flags = tl.load(state + _FLAGS + peer, volatile=True)
        while (tl.min(flags) >> _TAG_BITS < count) & (globaltimer() < deadline):
            flags = tl.load(state + _FLAGS + peer, volatile=True)
        late = tl.max(tl.where(flags >> _TAG_BITS < count, peer + 1, 0))
        astray = (flags >> _TAG_BITS == count) & (flags != (count << _TAG_BITS) + tag)
        fault = tl.where(late > 0, late, -tl.max(tl.where(astray, peer + 1, 0)))
        tl.store(state + _FAULT, fault.to(tl.int64))
        tl.store(state, count)
        if alarm is not None:  # noqa: SIM102 (Triton decides this one as it builds)
            if fault != 0:
                held = fault.to(tl.int64)
                tl.store(alarm, held, cache_modifier=".wt")
                tl.debug_barrier()
                while held != 0:
                    held = tl.load(alarm, volatile=True)
