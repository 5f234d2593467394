"""Checks and times a custom collective against NCCL, on the ranks' own GPUs. All ranks reach the same verdict."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Generic, TypeVar

import torch
from torch import Tensor

from pronk_engine.messages import Note
from pronk_engine.parallel.custom import Custom
from pronk_engine.parallel.group import Group
from pronk_engine.parallel.symmetric import UnavailableError, connect
from pronk_kernels.collectives.peers import Connect

T = TypeVar("T")

PATIENCE_SECONDS = 30  # ranks compile inside a trial, and not equally fast
DRAWS = 3  # of inputs at each size. The third reuses both inboxes, and would see what the first left
CALLS, REPLAYS = 4, 5  # in a timed graph, and of it
# Of any row. Rounding moves one by under 0.01, and the loss of one term in nine by 0.3.
TOLERANCE = 0.05


@dataclass(frozen=True)
class Trial(Generic[T]):
    name: str
    sizes: Sequence[int]
    open: Callable[[Connect], T]
    draw: Callable[[int], Callable[[T | None], Tensor]]  # new inputs of a size, to run with it or else over NCCL


def judge(trial: Trial[T], group: Group, device: torch.device, timed: bool) -> tuple[Custom[T] | None, Note]:
    """Unless `timed`, one that is right wins at every size."""
    patience = torch.tensor([PATIENCE_SECONDS * 10**9], device=device)
    try:
        state = trial.open(partial(connect, group, patience))
    except UnavailableError as error:
        return None, (logging.WARNING, f"{trial.name} is not used, as it is unavailable: {error}")
    times = []
    for size in trial.sizes:
        runs = [trial.draw(size) for _ in range(DRAWS)]
        results = [run(state) for run in runs]  # back to back, and before any right answer lies in memory
        errors = torch.cat([_errors(result, run(None)) for result, run in zip(results, runs, strict=True)])
        right = group.minimum(bool((errors <= TOLERANCE).all()))
        if timed and right:  # the slowest rank's
            times.append([-group.minimum(-nanoseconds(partial(runs[0], each))) for each in (state, None)])
        if not (answered := group.minimum(bool(patience))) or not right:
            fault = "its result differs from NCCL's" if answered else "a rank waited in vain for another"
            return None, (logging.WARNING, f"{trial.name} is not used: at a batch of {size}, {fault}.")
    wins = [ours < theirs for ours, theirs in times] if timed else [True] * len(trial.sizes)
    custom = Custom(trial.name, state, patience, trial.sizes, wins)
    if not timed:
        return custom, (logging.INFO, f"{trial.name} is used. It agrees with NCCL, and was not timed.")
    figures = "; ".join(
        f"{size}: {ours / 1e3:.0f}/{theirs / 1e3:.0f}" for size, (ours, theirs) in zip(trial.sizes, times, strict=True)
    )
    verdict = "used where it is faster than NCCL" if any(wins) else "not used, as it is slower than NCCL"
    return custom if any(wins) else None, (
        logging.INFO,
        f"{trial.name} is {verdict}. By tokens, its µs/NCCL's: {figures}",
    )


def _errors(got: Tensor, want: Tensor) -> Tensor:
    return ((got.float() - want).square().sum(1) / want.float().square().sum(1)).sqrt()


def nanoseconds(run: Callable[[], object]) -> int:
    """One call's time inside a graph, as the least of some replays."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(CALLS):
            run()
    events = [torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))]
    for _ in range(REPLAYS):
        graph.replay()
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    events[-1].synchronize()
    return round(float(min(start.elapsed_time(end) for start, end in pairwise(events))) * 1e6 / CALLS)
