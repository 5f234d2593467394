"""From a slice of the logits to its scores and heats."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit, op
from pronk_kernels.sampling.clocks import streams_reference
from pronk_kernels.sampling.heats import PLACES, heat_reference, write_heat
from pronk_kernels.sampling.state import (
    ADJUSTED,
    FIRST_STOP,
    FLOATS,
    FREQUENCY,
    IN_PROMPT,
    IN_REPLY,
    INTEGERS,
    PRESENCE,
    REPETITION,
    STOPS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SamplingState,
    Settings,
)

BLOCK = 4096  # tokens that one program takes


def race_reference(
    logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor, depths: Tensor, first: int
) -> tuple[Tensor, Tensor]:
    rows, width = Settings.of(state, slots), logits.shape[1]
    bias, marks = state.bias[:, first : first + width], state.marks[:, first : first + width]
    scores, real = logits.clone(), bias.shape[1]
    scores[:, real:] = -torch.inf
    for row, (settings, slot, position) in enumerate(zip(rows, slots.tolist(), positions.tolist(), strict=True)):
        if settings.adjusted:
            drafts = state.tokens[slot, 1 : 1 + int(depths[row])].bincount(minlength=first + real)
            own = marks[slot] + IN_REPLY.value * drafts[first : first + real]
            _adjust_reference(scores[row, :real].add_(bias[slot]), own, position, settings)
    tokens = np.arange(first, first + width, dtype=np.uint64)
    streams = streams_reference([settings.seed for settings in rows], positions.tolist())
    # On one row, numpy finds a maximum many times faster than torch.
    entries = zip(scores.cpu().numpy(), rows, streams, strict=True)
    heats = np.stack([heat_reference(values, tokens, settings, stream) for values, settings, stream in entries])
    return scores, torch.from_numpy(heats)[:, None].to(logits.device)


def _adjust_reference(scores: Tensor, marks: Tensor, position: int, settings: Settings) -> None:
    """Applies a row's stop position and penalties to `scores`, in place."""
    marked = marks.nonzero()[:, 0]
    values, marks = scores[marked], marks[marked]
    if position < settings.first_stop:
        values += torch.where(marks & STOPS.value != 0, -torch.inf, 0.0)
    repeated = torch.where(values > 0, values / settings.repetition, values * settings.repetition)
    counts = marks // IN_REPLY.value
    values = values.where(marks == STOPS.value, repeated)
    scores[marked] = values - settings.frequency * counts - settings.presence * (counts > 0)


@op(reference=race_reference)
def race(
    logits: Tensor, state: SamplingState, slots: Tensor, positions: Tensor, depths: Tensor, first: int
) -> tuple[Tensor, Tensor]:
    """Applies bias, the stop position and penalties, in that order, and races the tokens from id `first` on.

    logits: [rows, width], float32, with any row stride. Columns past the vocabulary's end are ignored.
    slots, positions: [rows], int32, of the token being drawn. depths: the same, for how many of the slot's drafts
    come before it, and so count towards its penalties.
    Returns the scores, [rows, width or more], padded with -inf and defined only in rows that draw with top-k or top-p;
    and the heats of some number of parts, [rows, parts, 2, PLACES]. In a heat, a NaN has become +inf.
    """
    (rows, width), vocab = logits.shape, state.bias.shape[1]
    blocks = triton.cdiv(width, BLOCK)
    scores = logits.new_empty(rows, triton.cdiv(width, 16) * 16)  # aligned rows, for wide loads
    heats = logits.new_empty(rows, blocks, 2, PLACES.value)
    _race[rows, blocks](
        logits, slots, positions, depths, state.floats, state.integers, state.bias, state.marks, state.tokens, scores,
        heats, logits.stride(0), state.tokens.stride(0), first, min(width, vocab - first), scores.shape[1], vocab,
        BLOCK, num_warps=8, launch_pdl=True,
    )  # fmt: skip
    return scores, heats


@jit("slots", "positions", "depths", "held_stride")
def _race(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    depths: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    bias: tl.tensor,
    marks: tl.tensor,
    held: tl.tensor,
    scores: tl.tensor,
    heats: tl.tensor,
    stride: tl.tensor,
    held_stride: tl.tensor,
    first: tl.tensor,
    real: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    floats += slot * FLOATS
    integers += slot * INTEGERS
    columns = block * BLOCK + tl.arange(0, BLOCK)
    tokens = first + columns
    values = tl.load(logits + row * stride + columns, columns < real, -float("inf"))
    if tl.load(integers + ADJUSTED) != 0:
        values += tl.load(bias + slot * vocab + tokens, columns < real, 0.0)
        mark = tl.load(marks + slot * vocab + tokens, columns < real, 0)
        values += tl.where((position < tl.load(integers + FIRST_STOP)) & ((mark & STOPS) != 0), -float("inf"), 0.0)
        counts = mark // IN_REPLY
        for draft in range(tl.load(depths + row)):
            counts += tokens == tl.load(held + slot * held_stride + 1 + draft)
        repetition = tl.where(((mark & IN_PROMPT) != 0) | (counts > 0), tl.load(floats + REPETITION), 1.0)
        values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = values - tl.load(floats + FREQUENCY) * counts - tl.where(counts > 0, tl.load(floats + PRESENCE), 0.0)
    values = tl.where(values < float("inf"), values, float("inf"))  # a maximum would lose a NaN
    if (tl.load(floats + TEMPERATURE) != 0) & ((tl.load(integers + TOP_K) > 0) | (tl.load(floats + TOP_P) < 1)):
        tl.store(scores + row * width + columns, values, columns < width)
    write_heat(heats + (row * tl.num_programs(1) + block) * 2 * PLACES, values, tokens, floats, integers, position)
