"""Joins a token's results. Their number is fixed and small, so unlike in `merge_splits` a thread loads all at once."""

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit


def merge(partial: Tensor, weights: Tensor, out: Tensor) -> None:
    """partial: [tokens, parts, heads, dim], each a sum of values times 2^(score - peak). out: [tokens, heads, dim].

    weights: [tokens, parts, heads, 2]: the peak, and the sum of those powers. If that is 0, `partial` may be anything.
    """
    tokens, parts, heads, dim = partial.shape
    # Programs take about 1 ns each to start, so there are either a few hundred small ones or all are large.
    some, warps = (1, 1) if tokens * heads <= 256 else (4, 4) if tokens < 256 else (16, 8)
    grid = tokens, triton.cdiv(heads, some)
    _merge[grid](partial, weights, out, parts, heads, dim, some, num_warps=warps, launch_pdl=True)


@jit()
def _merge(
    partial: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOME: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1) * SOME + tl.arange(0, SOME)[:, None]
    dims, live = tl.arange(0, DIM), head < HEADS if HEADS % SOME else None
    follow()
    peak = tl.full((SOME, 1), -1e30, tl.float32)  # finite, so that empty parts weigh 0 and not NaN
    loaded: tl.tuple = ()
    for part in tl.static_range(PARTS):
        result = (token * PARTS + part) * HEADS + head
        pair = tl.load(weights.to(tl.pointer_type(tl.int64)) + result, live)
        own = pair.to(tl.int32).to(tl.float32, bitcast=True)
        mass = (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        loaded += ((own, mass, tl.load(partial + result * DIM + dims, live)),)
        peak = tl.maximum(peak, own)
    masses, total = tl.zeros((SOME, 1), tl.float32), tl.zeros((SOME, DIM), tl.float32)
    for part in tl.static_range(PARTS):
        own, mass, values = loaded[part]
        share = tl.exp2(own - peak)
        masses, total = masses + mass * share, tl.where(mass == 0, total, total + values.to(tl.float32) * share)
    # The heaviest key weighs 1, so the bound only matters when there is none.
    tl.store(out + (token * HEADS + head) * DIM + dims, total * (1 / tl.maximum(masses, 0.5)), live)
