"""From the heats of the whole vocabulary to the token."""

import math

import numpy as np
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit, op
from pronk_kernels.sampling.clocks import clocks, clocks_reference, streams_reference
from pronk_kernels.sampling.heats import PLACES, fastest, heat_tile, heat_warps, read_heats
from pronk_kernels.sampling.state import (
    FLOATS,
    INTEGERS,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SamplingState,
    Settings,
    weights,
    weights_reference,
)
from pronk_kernels.sampling.top_p import Nucleus, top_p_floor, top_p_floor_reference


def pick_reference(
    heats: Tensor,
    state: SamplingState,
    slots: Tensor,
    positions: Tensor,
    floors: Tensor | None,
    nucleus: Nucleus | None,
    draft: int = 0,
) -> Tensor:
    rows, picked = Settings.of(state, slots), []
    all_scores, all_tokens = heats.movedim(2, 0).flatten(2).cpu().numpy()
    streams = streams_reference([settings.seed for settings in rows], positions.tolist())
    all_clocks = clocks_reference(streams, all_tokens.astype(np.uint64))
    final, masses = (part.cpu().numpy() for part in nucleus or (heats, heats))
    for row, (settings, scores) in enumerate(zip(rows, all_scores, strict=True)):
        peak, speeds = scores.max(), scores
        if not math.isfinite(peak):
            picked.append(-1)
            continue
        if settings.temperature:
            floor = -math.inf if floors is None else float(floors[row])
            if settings.top_p < 1:
                floor = max(floor, top_p_floor_reference(final[row, 0, 0], masses[row], settings.top_p))
            speeds = weights_reference(scores, peak, settings) / all_clocks[row] * (scores >= floor)
        picked.append(int(all_tokens[row, speeds.argmax()]))
    tokens = slots.new_tensor(picked)
    if draft:
        state.tokens[slots, draft] = tokens.clamp_(min=0)
    return tokens


@op(reference=pick_reference)
def pick(
    heats: Tensor,
    state: SamplingState,
    slots: Tensor,
    positions: Tensor,
    floors: Tensor | None,
    nucleus: Nucleus | None,
    draft: int = 0,
) -> Tensor:
    """Applies temperature, min-p, top-k and top-p, in that order, and draws.

    Greedy takes the lowest id among equals. Top-k and top-p keep every token that ties with one they keep.

    heats: [rows, parts, 2, PLACES], contiguous, in order of id. floors: None only if no row draws with top-k.
    nucleus: of as many parts, and None only if no row draws with top-p.
    Returns [rows], int32: -1 where a logit is NaN or +inf, or no token can be drawn. With a `draft`, which counts
    from 1, those are 0 instead, and the tokens become that draft of their slots.
    """
    rows, parts = heats.shape[:2]
    tokens = slots.new_empty(rows)
    # What is absent is not read, and a stand-in keeps the kernel to one variant.
    final, masses = nucleus or (heats, heats)
    _pick[(rows,)](
        heats, heats if floors is None else floors, final, masses, slots, positions, state.floats, state.integers,
        state.tokens, tokens, parts, state.tokens.stride(0), draft, heat_tile(parts), num_warps=heat_warps(parts),
        launch_pdl=True,
    )  # fmt: skip
    return tokens


@jit("slots", "positions", "parts", "held_stride", "draft")
def _pick(
    heats: tl.tensor,
    floors: tl.tensor,
    final: tl.tensor,
    masses: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    held: tl.tensor,
    picked: tl.tensor,
    parts: tl.tensor,
    held_stride: tl.tensor,
    draft: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    follow()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    floats += slot * FLOATS
    integers += slot * INTEGERS
    scores, tokens = read_heats(heats + row * parts * 2 * PLACES, parts, TILE)
    peak, speeds = tl.max(scores), scores
    if tl.load(floats + TEMPERATURE) != 0:
        floor, top_p = tl.load(floors + row, tl.load(integers + TOP_K) > 0, -float("inf")), tl.load(floats + TOP_P)
        if top_p < 1:
            least = top_p_floor(final + row * 2 * PLACES, masses + row * parts * PLACES, parts, top_p, TILE)
            floor = tl.maximum(floor, least)
        speeds = weights(scores, peak, floats) / clocks(tl.load(integers + SEED), tl.load(positions + row), tokens)
        speeds = tl.where(scores >= floor, speeds, 0.0)
    token = tl.where(tl.abs(peak) < float("inf"), fastest(speeds, tokens), tl.where(draft > 0, 0, -1))
    tl.store(picked + row, token)
    tl.store(held + slot * held_stride + draft, token, draft > 0)
