"""Checks and times the contenders of one case."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch

from kernel_bench.case import OURS, Case, Check, Contender
from kernel_bench.peers import MissingPeerError
from kernel_bench.timing import ROUNDS, WARM_UP, Graph, rehearse, time_graphs


@dataclass
class Outcome:
    status: Literal["ok", "wrong", "missing", "failed"] = "ok"  # a peer that refuses a shape has "failed"
    reason: str | None = None
    microseconds: float | None = None
    error: float | None = None  # None if the output is not finite, too
    kernels: dict[str, float] = field(default_factory=dict)  # µs, if profiled


def measure(
    case: Case,
    contenders: Mapping[str, Contender] | None = None,
    *,
    profile: bool = False,
    rounds: int = ROUNDS,
    warm_up: float = WARM_UP,
) -> dict[str, Outcome]:
    """Runs `contenders` (by default ours and the peers) on the case's inputs. One that raises stops no other."""
    if contenders is None:
        contenders = case.contenders()
    outcomes = {name: Outcome() for name in contenders}
    # All rehearse before any is captured: they may share a workspace, which moves when it grows.
    for name, contender in contenders.items():
        with _excused(name, outcomes[name]):
            rehearse(contender, case.inputs)
    graphs = {}
    for name, contender in contenders.items():
        if outcomes[name].status == "ok":
            with _excused(name, outcomes[name]):
                graphs[name] = Graph(contender, case.inputs)
    times, check = time_graphs(graphs, rounds, warm_up), Check(case)
    for name, graph in graphs.items():
        # Checking last also catches state that one replay leaves for the next.
        case.restore()
        outputs = graph.fresh_outputs()
        if name not in case.peers:
            outputs = [case.collect(output, *inputs) for output, inputs in zip(outputs, case.inputs, strict=True)]
        outcomes[name] = judge(times[name], check.error(outputs), case.tolerance)
        if profile:
            outcomes[name].kernels = graph.kernel_times()
    return outcomes


def judge(microseconds: float, error: float, tolerance: float) -> Outcome:
    if error <= tolerance:
        return Outcome("ok", None, microseconds, error)
    if error < torch.inf:
        return Outcome("wrong", f"error {error:.2g}, over {tolerance}", microseconds, error)
    return Outcome("wrong", "the output has NaN, infinity, an impossible choice or the wrong shape", microseconds)


def correct_times(outcomes: Mapping[str, Outcome]) -> dict[str, float]:
    return {name: each.microseconds for name, each in outcomes.items() if each.status == "ok" and each.microseconds}


def ratio(outcomes: Mapping[str, Outcome]) -> float | None:
    """Our time over the best peer's. Only correct outputs count."""
    times = correct_times(outcomes)
    ours = times.pop(OURS, None)
    return ours / min(times.values()) if ours and times else None


@contextmanager
def _excused(name: str, outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except MissingPeerError as error:
        outcome.status, outcome.reason = "missing", str(error)
    except Exception as error:
        error.add_note(f"while running {name}")
        # After a fault on the device nothing more can run in this process, and this raises again.
        torch.cuda.synchronize()
        if name == OURS:
            traceback.print_exc(file=sys.stderr)
        # A failed assertion has no message, so say where it is.
        place = traceback.extract_tb(error.__traceback__)[-1]
        outcome.status = "failed"
        outcome.reason = f"{type(error).__name__} in {place.name}, line {place.lineno}: {' '.join(str(error).split())}"
