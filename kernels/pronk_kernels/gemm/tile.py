"""One output tile of activations x weights^T: the inner loop that dense and expert products share."""

from typing import NamedTuple

import triton.language as tl

from pronk_kernels.op import jit


class Tiling(NamedTuple):
    rows: int  # of activations
    columns: int  # of output; divides 128, so that a tile has one weight scale at each step
    stages: int

    @classmethod
    def choose(cls, rows: float, width: int) -> "Tiling":
        """The tiling for `rows` of activations for each matrix, and `width` output columns over all matrices."""
        if width <= 8192 and rows <= 64:
            # Too few tiles for the SMs: make them narrow, and keep many loads in flight in each.
            return cls(16, 64, 8)
        return cls(16 if rows <= 20 else 32 if rows <= 40 else 64, 128, 4)


@jit()
def multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    matrix: tl.tensor,
    first_column: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    live: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[out_rows] = x[x_rows] @ w[matrix].T for the `live` rows, over COLUMNS columns. Scales are None for bf16.

    x: [rows, K]. w: [matrices, N, K]. out: [rows, N]. All contiguous; all of `x_rows` must exist.
    """
    ROWS: tl.constexpr = x_rows.shape[0]
    STEP: tl.constexpr = 64 if w_scales is None else 128
    # wgmma takes 64 rows on its left. With fewer tokens, put the weights there and compute the transpose.
    SWAP: tl.constexpr = ROWS < 64
    column = first_column + tl.arange(0, COLUMNS)
    k = tl.arange(0, STEP)
    x += x_rows.to(tl.int64)[:, None] * K + k
    w += (matrix.to(tl.int64) * N + column % N)[:, None] * K + k
    if w_scales is not None:
        x_scales += x_rows * (K // 128)
        w_scales += (matrix * (N // 128) + first_column // 128) * (K // 128)
    total = tl.zeros((COLUMNS if SWAP else ROWS, ROWS if SWAP else COLUMNS), tl.float32)
    for step in range(tl.cdiv(K, STEP)):
        if K % STEP == 0:
            a, b = tl.load(x + step * STEP), tl.load(w + step * STEP)
        else:
            inside = (k < K - step * STEP)[None, :]
            a, b = tl.load(x + step * STEP, inside, 0.0), tl.load(w + step * STEP, inside, 0.0)
        if w_scales is None:
            total = tl.dot(b, a.T, total) if SWAP else tl.dot(a, b.T, total)
        else:
            scale = tl.load(x_scales + step) * tl.load(w_scales + step)
            total += tl.dot(b, a.T) * scale[None, :] if SWAP else tl.dot(a, b.T) * scale[:, None]
    place = out + out_rows.to(tl.int64)[:, None] * N + column
    tl.store(place, total.T if SWAP else total, mask=live[:, None] & (column < N))
