"""Every benchmark, and the choice of rows to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kernel_bench import blocks, dense, kda, mega, mla, moe
from kernel_bench.case import Case
from kernel_bench.inputs import MOST_CALLS

BENCHMARKS = (
    *moe.BENCHMARKS,
    *mega.BENCHMARKS,
    *dense.BENCHMARKS,
    *mla.BENCHMARKS,
    *kda.BENCHMARKS,
    *blocks.BENCHMARKS,
)
NAMES = tuple(dict.fromkeys(benchmark.name for benchmark in BENCHMARKS))
DIMENSIONS = tuple(dict.fromkeys(dimension for benchmark in BENCHMARKS for dimension in benchmark.shape))


@dataclass(frozen=True)
class Row:
    """A case that is not built yet, so holds no memory."""

    name: str
    shape: Mapping[str, int]
    size: int
    builder: Callable[..., Case] = field(compare=False, repr=False)

    def build(self, most_calls: int = MOST_CALLS) -> Case:
        return self.builder(self.size, most_calls, **self.shape)


def option(dimension: str) -> str:
    return "--" + dimension.replace("_", "-")


def select(only: Sequence[str] = (), sizes: Sequence[int] = (), **dimensions: int) -> list[Row]:
    """The rows of the benchmarks named in `only` (all, if empty), with any of their sizes and dimensions replaced."""
    names = {name for pattern in only for name in _match(pattern)} or NAMES
    chosen = [benchmark for benchmark in BENCHMARKS if benchmark.name in names]
    for dimension in dimensions:
        if not any(dimension in benchmark.shape for benchmark in chosen):
            raise ValueError(f"{option(dimension)} applies to none of the chosen benchmarks")
    rows: list[Row] = []
    for benchmark in chosen:
        shape = {dimension: dimensions.get(dimension, value) for dimension, value in benchmark.shape.items()}
        if benchmark.validate:
            benchmark.validate(**shape)
        for size in sizes or benchmark.sizes:
            if (row := Row(benchmark.name, shape, size, benchmark.build)) not in rows:
                rows.append(row)
    return rows


def _match(pattern: str) -> list[str]:
    # A whole name stands for itself alone, or "dense-fp8" could never be run without "dense-fp8-layer".
    names = [pattern] if pattern in NAMES else [name for name in NAMES if name.startswith(pattern)]
    if not names:
        raise ValueError(f"no benchmark starts with {pattern!r}; there are {', '.join(NAMES)}")
    return names
