"""Decides which records top-p keeps: those with less than `top_p` of the weight strictly above them."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pronk_kernels.op import follow, jit, op
from pronk_kernels.sampling.heats import PLACES
from pronk_kernels.sampling.race import BLOCK
from pronk_kernels.sampling.state import (
    FLOATS,
    INTEGERS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SamplingState,
    Settings,
    weights,
    weights_reference,
)


class Nucleus(NamedTuple):
    """Both are contiguous."""

    final: Tensor  # [rows, 1, 2, PLACES]: the heat of the whole vocabulary
    masses: Tensor  # [rows, parts, PLACES]: what `weigh` gives for that heat, over the whole vocabulary


def weigh_reference(
    scores: Tensor, final: Tensor, state: SamplingState, slots: Tensor, floors: Tensor | None
) -> Tensor:
    masses = np.zeros((len(scores), PLACES.value), np.float32)
    rows = zip(scores.cpu().numpy(), final[:, 0, 0].cpu().numpy(), Settings.of(state, slots), strict=True)
    for row, (values, listed, settings) in enumerate(rows):
        if settings.temperature and settings.top_p < 1 and math.isfinite(listed[0]):
            kept = weights_reference(values, listed[0], settings)
            if floors is not None:
                kept *= values >= float(floors[row])
            masses[row, 0] = kept.sum()
            for place in range(1, np.count_nonzero(listed > -np.inf)):
                above = np.flatnonzero(values > listed[place])
                values, kept = values[above], kept[above]
                masses[row, place] = kept.sum()
    return torch.from_numpy(masses)[:, None].to(scores.device)


@op(reference=weigh_reference)
def weigh(scores: Tensor, final: Tensor, state: SamplingState, slots: Tensor, floors: Tensor | None) -> Tensor:
    """Weighs the tokens of a slice that min-p and top-k keep: at place 0 all, and at a record's those above it.

    scores: from `race`. final: the heat of the whole vocabulary. floors: None only if no row draws with top-k.
    Returns [rows, parts, PLACES], with as many parts as `race` gave. Rows that do not draw with top-p get zeros.
    """
    rows, width = scores.shape
    blocks = triton.cdiv(width, BLOCK)
    masses = scores.new_empty(rows, blocks, PLACES.value)
    _weigh[rows, blocks](
        scores, final, slots, state.floats, state.integers, scores if floors is None else floors, masses, width, BLOCK,
        num_warps=8, launch_pdl=True,
    )  # fmt: skip
    return masses


@jit("slots")
def _weigh(
    scores: tl.tensor,
    final: tl.tensor,
    slots: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    floats += slot * FLOATS
    final += row * 2 * PLACES
    places, peak = tl.arange(0, PLACES), tl.load(final)
    sums = tl.zeros((PLACES,), tl.float32)
    if (tl.load(floats + TEMPERATURE) != 0) & (tl.load(floats + TOP_P) < 1) & (tl.abs(peak) < float("inf")):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(scores + row * width + columns, columns < width, -float("inf"))
        floor = tl.load(floors + row, tl.load(integers + slot * INTEGERS + TOP_K) > 0, -float("inf"))
        kept = tl.where(values >= floor, weights(values, peak, floats), 0.0)
        for place in range(tl.sum((tl.load(final + places) > -float("inf")).to(tl.int32))):
            bar = tl.where(place == 0, -float("inf"), tl.load(final + place))
            sums = tl.where(places == place, tl.sum(tl.where(values > bar, kept, 0.0)), sums)
    tl.store(masses + (row * tl.num_programs(1) + block) * PLACES + places, sums)


def top_p_floor_reference(listed: NDArray[np.float32], masses: NDArray[np.float32], top_p: float) -> float:
    above = masses.sum(0)
    return float(listed.min(initial=listed[0], where=(above < top_p * above[0]) & (listed > -np.inf)))


@jit()
def top_p_floor(
    final: tl.tensor, masses: tl.tensor, parts: tl.tensor, top_p: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The score of the fastest record that top-p keeps. `final` and `masses` point to one row's."""
    places, part = tl.arange(0, PLACES), tl.arange(0, TILE)[:, None]
    above = tl.sum(tl.load(masses + part * PLACES + places[None, :], part < parts, 0.0), 0)
    total = tl.sum(tl.where(places == 0, above, 0.0))
    listed = tl.load(final + places)
    return tl.min(tl.where((above < top_p * total) & (listed > -float("inf")), listed, tl.load(final)))
