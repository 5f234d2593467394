"""What a kernel family gives the benchmark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Contender = Callable[..., Tensor]
Rivals = Literal["peers", "tilings", "none"]
OURS = "ours"
SAMPLED_ROWS = 32


class Work(NamedTuple):
    """The least that one call must do."""

    flops: float
    bytes: float  # each input read once, and each output written once
    unit: Literal["fp8", "bf16"]


def relative_distance(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape:
        return torch.inf
    # Each row has the same say: attention's first row is many times as long as its last.
    errors = (got.float() - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)
    return float(errors.square().mean().sqrt().nan_to_num(torch.inf, torch.inf))


@dataclass(frozen=True)
class Case:
    """One problem at one size. A contender is called as `contender(*inputs)` and returns its output."""

    inputs: Sequence[tuple[Any, ...]]  # one tuple for each call of a graph
    ours: Contender
    peers: Mapping[str, Contender]
    reference: Callable[..., Tensor]  # (rows, *inputs) gives what `distance` needs: by default those rows, in float32
    tolerance: float
    work: Work
    tilings: Mapping[str, Contender] = field(default_factory=dict)  # ours, with the heuristic overruled
    restore: Callable[[], None] = lambda: None  # puts back the inputs that a call mutates
    collect: Callable[..., Tensor] = lambda output, *_: output  # (our output, *inputs) in the peers' form, untimed
    distance: Callable[[Tensor, Tensor], float] = relative_distance  # of an output's rows from the reference's

    def contenders(self, rivals: Rivals = "peers", only: Sequence[str] = ()) -> dict[str, Contender]:
        """Ours and its rivals. With `only`, those rivals whose names start with one of these."""
        others = {"peers": self.peers, "tilings": self.tilings, "none": {}}[rivals]
        return {OURS: self.ours, **{name: each for name, each in others.items() if name.startswith((*only,) or "")}}


def planned(plan: Callable[..., Callable[[], Tensor]]) -> Contender:
    """A contender that converts and plans outside the timed call: `plan(*inputs)` runs once, and gives that call."""
    calls: dict[tuple[int, ...], Callable[[], Tensor]] = {}

    def contender(*inputs: Any) -> Tensor:
        if (key := tuple(map(id, inputs))) not in calls:
            calls[key] = plan(*inputs)
        return calls[key]()

    return contender


class Benchmark(NamedTuple):
    """A case at a model's shape, over several sizes."""

    name: str
    build: Callable[..., Case]  # (size, most_calls, **shape)
    shape: Mapping[str, int]
    sizes: Sequence[int]
    validate: Callable[..., None] | None = None  # (**shape) raises ValueError


class Check:
    """Measures outputs against a case's reference, on sampled rows of the first and last call."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.wanted: dict[int, Tensor] = {}

    def error(self, outputs: Sequence[Tensor]) -> float:
        """The distance from the reference. Infinite for a wrong shape, or a NaN in any row of any call."""
        if not all(output.isfinite().all() for output in outputs):
            return torch.inf
        return max(self._distance(call, outputs[call]) for call in {0, len(outputs) - 1})

    def _distance(self, call: int, output: Tensor) -> float:
        inputs = self.case.inputs[call]
        count = len(inputs[0])
        rows = torch.linspace(0, count - 1, min(count, SAMPLED_ROWS), dtype=torch.float64).round().long()
        rows = rows.to(output.device)
        if call not in self.wanted:
            self.wanted[call] = self.case.reference(rows, *inputs)
        return self.case.distance(output[rows], self.wanted[call]) if len(output) == count else torch.inf
