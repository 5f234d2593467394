"""Times CUDA graphs against each other, from a cold L2 and under one load."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kernel_bench.case import Contender

ROUNDS = 18
WARM_UP = 0.2  # seconds


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _ballast() -> Tensor:
    # Reading this takes long enough for the host to queue the next graph, so its launch is not timed.
    return torch.rand(2**27, device="cuda")


def flush_l2() -> None:
    # Writing would leave dirty lines, and the next kernel would pay for their eviction.
    _ballast().sum()


def rehearse(contender: Contender, inputs: Sequence[tuple[Any, ...]]) -> None:
    """Does outside a graph what cannot be done in one: compiling, and making workspaces."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):  # cuBLAS keeps a workspace for each stream
        for arguments in inputs:
            contender(*arguments)
    torch.cuda.synchronize()


class Graph:
    """One call of a rehearsed contender for each tuple of `inputs`."""

    def __init__(self, contender: Contender, inputs: Sequence[tuple[Any, ...]]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache, which takes longer than most measurements.
        with torch.cuda.stream(_stream()):
            self.graph.capture_begin()
            try:
                self.outputs = [contender(*arguments) for arguments in inputs]
            finally:
                self.graph.capture_end()

    def fresh_outputs(self) -> list[Tensor]:
        """The outputs of one more replay. What it does not write is NaN, or the lowest integer."""
        for output in self.outputs:
            output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).min)
        self.graph.replay()
        return self.outputs

    def kernel_times(self, replays: int = 3) -> dict[str, float]:
        """Each kernel's µs in one call. Kernels that overlap add up to more than the call."""
        flush_l2()
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            for _ in range(replays):
                self.graph.replay()
            torch.cuda.synchronize()
        kernels = (event for event in trace.key_averages() if event.device_type == DeviceType.CUDA)
        return {kernel.key: kernel.device_time_total / (replays * len(self.outputs)) for kernel in kernels}


def time_graphs(graphs: Mapping[str, Graph], rounds: int = ROUNDS, warm_up: float = WARM_UP) -> dict[str, float]:
    """The median µs of one call of each graph.

    The card slows down as it draws power, so the graphs take turns, in the warm-up too, and the order rotates.
    """
    if not graphs:
        return {}
    _replay(graphs, 0, 1)  # a graph's first replay uploads it
    one_round = sum(times[0] for times in _replay(graphs, 0, 1).values()) / 1e6
    times = _replay(graphs, math.ceil(warm_up / max(one_round, 1e-3)), rounds)
    return {name: statistics.median(times[name]) / len(graph.outputs) for name, graph in graphs.items()}


def _replay(graphs: Mapping[str, Graph], unmeasured: int, rounds: int) -> dict[str, list[float]]:
    names = list(graphs)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    for turn in range(unmeasured + rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush_l2()
            start.record()
            graphs[name].graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) * 1e3 for start, end in events[name][unmeasured:]] for name in names}
