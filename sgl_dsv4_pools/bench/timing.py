"""Timing work on a GPU."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch


def gpu_ms(run: Callable[[], Any], rounds: int = 15) -> float:
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events[:-1]:
        event.record()
        run()
    events[-1].record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events))


def graph_ms(run: Callable[[int], Any], calls: int = 8) -> float:
    """One of `calls` numbered calls in a CUDA graph."""
    run(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            run(call)
    return gpu_ms(graph.replay) / calls
