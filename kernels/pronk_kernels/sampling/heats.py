"""A heat: all that the draw needs to know of some set of tokens.

It is [2, PLACES] in float32: scores, then token ids, which are exact up to 2**24. Place 0 has the highest score, with
the lowest id among equals. The records follow, fastest first, and then scores of -inf. A greedy row has no records,
and a row that keeps every token has only the first.

The token with the i-th highest score is a record with a chance of at most 1 / i, whatever the others do. So the chance
that any heat of a row overflows is under 1e-20 for a million tokens. Even then, `pick` gives a token that is kept.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pronk_kernels.op import LOWEST, follow, jit, op, ordered
from pronk_kernels.sampling.clocks import clocks, clocks_reference, streams_reference
from pronk_kernels.sampling.state import (
    FLOATS,
    INTEGERS,
    MIN_P,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SamplingState,
    Settings,
    weights,
    weights_reference,
)

PLACES = tl.constexpr(64)
NO_TOKEN = tl.constexpr(2**24)


def heat_tile(count: int) -> int:
    """The heats that a program has room for."""
    return max(int(triton.next_power_of_2(count)), 4)


def heat_warps(count: int) -> int:
    return min(heat_tile(count) // 4, 8)


def heat_reference(
    scores: NDArray[np.float32], tokens: NDArray[np.uint64], settings: Settings, stream: NDArray[np.uint64]
) -> NDArray[np.float32]:
    """Tokens of equal score must be in order of id."""
    heat = np.zeros((2, PLACES.value), np.float32)
    heat[0] = -np.inf
    leader = scores.argmax()  # the first NaN, if there is one
    peak = float(scores[leader])
    heat[:, 0] = math.inf if math.isnan(peak) else peak, tokens[leader]
    if settings.temperature and math.isfinite(peak):
        speeds = weights_reference(scores, peak, settings) / clocks_reference(stream, tokens)
        rivals = np.flatnonzero(speeds >= speeds[leader])  # no record is slower, and few tokens are faster
        scores, tokens, speeds = scores[rivals], tokens[rivals], speeds[rivals]
        for place in range(1, PLACES.value if settings.min_p or settings.top_k or settings.top_p < 1 else 2):
            record = speeds.argmax()
            heat[:, place] = scores[record], tokens[record]
            if scores[record] == peak:
                break
            speeds *= scores > scores[record]
    return heat


@jit()
def write_heat(
    heat: tl.tensor, scores: tl.tensor, tokens: tl.tensor, floats: tl.tensor, integers: tl.tensor, position: tl.tensor
) -> None:
    """`floats` and `integers` point to one slot's. No score is NaN."""
    places = tl.arange(0, PLACES)
    peak = tl.max(scores)
    listed_scores = tl.where(places == 0, peak, -float("inf"))
    listed_tokens = tl.where(places == 0, tl.min(tl.where(scores == peak, tokens, NO_TOKEN)), 0)
    if (tl.load(floats + TEMPERATURE) != 0) & (tl.abs(peak) < float("inf")):
        speeds = weights(scores, peak, floats) / clocks(tl.load(integers + SEED), position, tokens)
        cut = (tl.load(floats + MIN_P) > 0) | (tl.load(integers + TOP_K) > 0) | (tl.load(floats + TOP_P) < 1)
        end = tl.where(cut, PLACES, 2)
        place, score = tl.full((), 1, tl.int32), tl.full((), -float("inf"), tl.float32)
        ranks = ordered(scores.to(tl.int32, bitcast=True))
        while (place < end) & (score < peak):
            token = fastest(tl.where(scores > score, speeds, 0.0), tokens)
            score = ordered(tl.max(tl.where(tokens == token, ranks, LOWEST))).to(tl.float32, bitcast=True)
            listed_scores = tl.where(places == place, score, listed_scores)
            listed_tokens = tl.where(places == place, token, listed_tokens)
            place += 1
    tl.store(heat + places, listed_scores)
    tl.store(heat + PLACES + places, listed_tokens.to(tl.float32))


@jit()
def fastest(speeds: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The lowest id among equals."""
    ranks = ordered((speeds + 0.0).to(tl.int32, bitcast=True))  # the sum turns -0 into 0
    return tl.min(tl.where(ranks == tl.max(ranks), tokens, NO_TOKEN))


@jit()
def read_heats(heats: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores and tokens of `count` heats, end to end."""
    index = tl.arange(0, TILE * PLACES)
    entries, present = heats + index // PLACES * (2 * PLACES) + index % PLACES, index < count * PLACES
    return tl.load(entries, present, -float("inf")), tl.load(entries + PLACES, present, 0.0).to(tl.int32)


def merge_reference(heats: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
    if heats.shape[1] == 1:
        return heats
    rows, entries = Settings.of(state, slots), heats.transpose(1, 2).flatten(2).cpu().numpy()
    streams = streams_reference([settings.seed for settings in rows], positions.tolist())
    merged = [
        heat_reference(scores, tokens.astype(np.uint64), settings, stream)
        for (scores, tokens), settings, stream in zip(entries, rows, streams, strict=True)
    ]
    return torch.from_numpy(np.stack(merged))[:, None].to(heats.device)


@op(reference=merge_reference)
def merge(heats: Tensor, state: SamplingState, slots: Tensor, positions: Tensor) -> Tensor:
    """heats: [rows, parts, 2, PLACES], contiguous, in order of id. Returns that of all parts, [rows, 1, 2, PLACES]."""
    rows, parts = heats.shape[:2]
    merged = heats.new_empty(rows, 1, 2, PLACES.value)
    _merge[(rows,)](
        *(heats, slots, positions, state.floats, state.integers, merged, parts, heat_tile(parts)),
        num_warps=heat_warps(parts),
        launch_pdl=True,
    )
    return merged


@jit("slots", "positions", "parts")
def _merge(
    heats: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    merged: tl.tensor,
    parts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    follow()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    scores, tokens = read_heats(heats + row * parts * 2 * PLACES, parts, TILE)
    floats += slot * FLOATS
    integers += slot * INTEGERS
    write_heat(merged + row * 2 * PLACES, scores, tokens, floats, integers, tl.load(positions + row))
