"""Arrival times and lengths, which depend on the seed alone."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from pronk_server.bench.result import Length

_BLOCK = 100


class Stream(IntEnum):
    """Each has a generator of its own, so that changing one flag leaves the other draws as they were."""

    ARRIVALS = 0
    PROMPT_LENGTHS = 1
    OUTPUT_LENGTHS = 2
    PREFIXES = 3


def generator(seed: int, stream: Stream) -> np.random.Generator:
    return np.random.default_rng([seed, stream])


def arrivals(seed: int, rate: float, count: int) -> list[float]:
    """A Poisson process, given its count: sorted uniform times. So even a short run offers the rate that was asked."""
    times: list[float] = np.sort(generator(seed, Stream.ARRIVALS).uniform(0, count / rate, count)).tolist()
    return times


def lengths(rng: np.random.Generator, mix: Sequence[Length], count: int | None) -> Iterator[int]:
    """In random order, with each share right to within one in every `count`, or else in every hundred."""
    size = count or _BLOCK
    bounds = np.cumsum([length.share for length in mix[:-1]])
    while True:
        picks = np.searchsorted(bounds, (np.arange(size) + rng.random()) / size, side="right")
        yield from (mix[pick].tokens for pick in rng.permutation(picks))
