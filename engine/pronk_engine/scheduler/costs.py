"""Predicts how long a step takes on the device, and learns from each one that runs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import Self

# A step's first tokens cost the most, since each makes it read more experts' weights. That curve bends here.
BENDS = (1, 8, 64, 512)
COMPUTE_BOUND = 2048  # tokens, beyond which that reading no longer hides any arithmetic
RATE = 0.15  # the part of one step's error that is corrected
MOST_ERROR = 0.7  # as a logarithm, so that one stall of the host teaches little
LEAST = 0.01  # of a weight's first guess. It changes by factors, and would never come back from zero
FIT_ROUNDS = 150


@dataclass(slots=True)
class Load:
    """What a step's time depends on."""

    tokens: int = 0
    seqs: int = 0
    pairs: int = 0  # of a prompt's token and a position up to it
    context: int = 0  # the positions of the decodes' tokens, summed
    # The most drafts that a chunk checks. A step's result goes before its drafting, so the next step waits for that.
    depth: int = 0

    @classmethod
    def of_decodes(cls, seqs: int, context: int, depth: int = 0) -> Self:
        """Each checks `depth` drafts, which `context` does not count."""
        return cls(seqs * (1 + depth), seqs, 0, context * (1 + depth), depth if seqs else 0)

    def add_prompt(self, start: int, count: int, times: int = 1) -> None:
        self.tokens += times * count
        self.seqs += times
        self.pairs += times * pairs(start, count)


def pairs(start: int, count: int) -> int:
    return count * (2 * start + count + 1) // 2


class Costs:
    """A step's seconds, as a weighted sum of terms. No weight is negative, so more work never costs less."""

    def __init__(self, sizes: Sequence[int] = (), weights: Sequence[float] = (0.0,) * (len(BENDS) + 6)) -> None:
        """`sizes` are the token counts that steps are padded to. There is a weight for each of `_terms`."""
        self.sizes, self.weights = sizes, list(weights)
        self._least = [weight * LEAST for weight in weights]

    @classmethod
    def fit(cls, sizes: Sequence[int], samples: Sequence[tuple[Load, float]]) -> Self:
        """The model of some timed steps. Each term starts with an even part of the step where it is cheapest."""
        rows = [[term / seconds for term in _terms(sizes, load)] for load, seconds in samples]
        costs = cls(sizes, [1 / len(rows[0]) / (max(column) or math.inf) for column in zip(*rows, strict=True)])
        for _ in range(FIT_ROUNDS):
            for load, seconds in samples:
                costs.learn(load, seconds)
        return costs

    def seconds(self, load: Load) -> float:
        total: float = sum(map(mul, self.weights, _terms(self.sizes, load)))
        return total

    def marginal(self, start: int, count: int, size: int) -> float:
        """What `count` tokens of a prompt add to steps that have about `size` tokens already."""
        unhidden, per_token, _, per_pair, _, _ = self.weights[len(BENDS) :]
        early = sum(self.weights[bisect_left(BENDS, size) : len(BENDS)])
        return (early + unhidden + per_token) * count + per_pair * pairs(start, count)

    def learn(self, load: Load, seconds: float) -> None:
        """Moves each weight towards the measured time, by its term's part of the prediction."""
        parts = list(map(mul, self.weights, _terms(self.sizes, load)))
        if not (predicted := sum(parts)):
            return
        error = max(-MOST_ERROR, min(MOST_ERROR, math.log(max(seconds, 1e-9) / predicted)))
        gain = RATE * error * predicted / sum(map(mul, parts, parts))
        self.weights = [
            max(least, weight * math.exp(gain * part))
            for least, weight, part in zip(self._least, self.weights, parts, strict=True)
        ]


def _terms(sizes: Sequence[int], load: Load) -> list[int]:
    tokens = load.tokens
    if load.pairs and (index := bisect_left(sizes, tokens)) < len(sizes):
        tokens = sizes[index]
    first = [tokens if tokens < bend else bend for bend in BENDS]
    return [*first, max(tokens - COMPUTE_BOUND, 0), tokens, load.seqs, load.pairs, load.context, load.depth]
