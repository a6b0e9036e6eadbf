"""Times PyTorch's work on a GPU as `commsat bench` times a plan."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

RUNS = 20


def timer(function: Callable[..., object], *inputs: Tensor) -> Callable[[], float]:
    """Captures the function, and returns one that measures its median time in microseconds."""
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for _ in range(2):
            function(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*inputs)
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def measure() -> float:
        time.sleep(1)  # A GPU that is still hot from the last contender runs at lower clocks.
        marks = []
        for _ in range(5 + RUNS):
            flush.zero_()
            start = mark()
            graph.replay()
            marks.append((start, mark(), inputs))
        torch.cuda.synchronize()
        return 1e3 * float(statistics.median(s.elapsed_time(e) for s, e, _ in marks[5:]))

    return measure
