"""Finds the lowest score that top-k keeps."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit, op
from pronk_kernels.sampling.state import FLOATS, INTEGERS, TEMPERATURE, TOP_K, SamplingState, Settings

SWEEP = 16384  # scores that a program reads at a time


def top_k_floors_reference(scores: Tensor, state: SamplingState, slots: Tensor) -> Tensor:
    floors = [
        np.partition(row, -settings.top_k)[-settings.top_k]
        if settings.temperature and 0 < settings.top_k <= len(row)
        else -np.inf
        for row, settings in zip(scores.cpu().numpy(), Settings.of(state, slots), strict=True)
    ]
    return torch.tensor(floors, dtype=torch.float32, device=scores.device)


@op(reference=top_k_floors_reference)
def top_k_floors(scores: Tensor, state: SamplingState, slots: Tensor) -> Tensor:
    """scores: [rows, width], contiguous, from `race`: all of the k highest, in any order.

    Returns [rows]: the k-th highest score, or -inf where there is none or the row does not draw with top-k.
    """
    rows, width = scores.shape
    floors = scores.new_empty(rows)
    _top_k_floors[(rows,)](scores, slots, state.floats, state.integers, floors, width, SWEEP, num_warps=16)
    return floors


@jit("slots")
def _top_k_floors(
    scores: tl.tensor,
    slots: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    floors: tl.tensor,
    width: tl.tensor,
    SWEEP: tl.constexpr,
) -> None:
    """Bisects a range that holds the k-th best, moving its ends to actual scores so that gaps cost nothing."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    scores += row * width
    k = tl.load(integers + slot * INTEGERS + TOP_K)
    low, high = tl.full((), -float("inf"), tl.float32), tl.full((), -float("inf"), tl.float32)
    if (k > 0) & (tl.load(floats + slot * FLOATS + TEMPERATURE) != 0):
        for first in range(0, width, SWEEP):
            columns = first + tl.arange(0, SWEEP)
            high = tl.maximum(high, tl.max(tl.load(scores + columns, columns < width, -float("inf"))))
    while (low < high) & (high < float("inf")):
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, low)  # however it rounds, the range shrinks
        count = tl.zeros((), tl.int32)
        under, over = low, high
        for first in range(0, width, SWEEP):
            columns = first + tl.arange(0, SWEEP)
            values = tl.load(scores + columns, columns < width, -float("inf"))
            above = values > middle
            count += tl.sum(above.to(tl.int32))
            under = tl.maximum(under, tl.max(tl.where(above, low, values)))
            over = tl.minimum(over, tl.min(tl.where(above, values, high)))
        low = tl.where(count >= k, over, low)
        high = tl.where(count <= k, under, high)
    tl.store(floors + row, low)
