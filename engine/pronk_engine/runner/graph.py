"""A CUDA graph, and the link time that is modelled for it."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from pronk_engine.parallel.group import Group

T = TypeVar("T")
Pool = tuple[int, int]


class Graph(Generic[T]):
    def __init__(self, run: Callable[[], T], group: Group, pool: Pool | None) -> None:
        """Records `run`, which has been rehearsed. A `pool`'s graphs share memory, so record the largest first."""
        self._graph, self._group = torch.cuda.CUDAGraph(), group
        group.modelled_seconds = 0.0
        # NCCL's watchdog polls events from its own thread, which a global capture would forbid.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            self.output = run()  # valid until any graph of the pool runs again
        self._modelled_seconds, self.pool = group.modelled_seconds, self._graph.pool()
        self._graph.replay()  # the first replay uploads the graph, and is slow

    def __call__(self) -> T:
        self._graph.replay()
        self._group.modelled_seconds += self._modelled_seconds
        return self.output
