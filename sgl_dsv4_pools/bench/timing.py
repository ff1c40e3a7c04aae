"""Timing work on a GPU, or by the clock."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch


def gpu_ms(run: Callable[[], object], rounds: int = 15) -> float:
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events[:-1]:
        event.record()
        run()
    events[-1].record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events))


def graph_ms(run: Callable[[int], object], calls: int = 8) -> float:
    """One of `calls` numbered calls in a CUDA graph."""
    run(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            run(call)
    return gpu_ms(graph.replay) / calls


def wall_ms(run: Callable[[int], object], rounds: int = 9) -> float:
    """For work that a graph cannot hold."""
    times = []
    for call in range(rounds):
        began = time.perf_counter()
        run(call)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) * 1e3)
    return statistics.median(times)
