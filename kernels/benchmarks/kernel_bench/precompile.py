"""Fills Triton's and DeepGEMM's caches on disk from several processes. Each compiles one kernel at a time."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

import torch

from kernel_bench.case import Rivals
from kernel_bench.catalog import Row


@contextmanager
def compiling(rows: Sequence[Row], jobs: int, rivals: Rivals, only: Sequence[str]) -> Iterator[None]:
    """Compiles beside the body of the `with`, and waits at its end. Failures are left for the real run to report."""
    with ProcessPoolExecutor(min(jobs, len(rows)), multiprocessing.get_context("spawn")) as pool:
        for row in rows:
            pool.submit(_call_once, row, rivals, only)
        yield


def _call_once(row: Row, rivals: Rivals, only: Sequence[str]) -> None:
    case = row.build(most_calls=1)
    for contender in case.contenders(rivals, only).values():
        with suppress(Exception):
            contender(*case.inputs[0])
    del case
    torch.cuda.empty_cache()  # the other processes share the card
