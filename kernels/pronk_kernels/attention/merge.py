"""Joins the results of attention over separate ranges of keys."""

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit


def merge_splits(partial: Tensor, lse: Tensor, out: Tensor, starts: Tensor | None = None) -> None:
    """Writes to `out` the mean of each row's splits, weighted by their softmax mass; zeros if all are empty.

    partial: [rows, splits, heads, dim], contiguous, each split normalised. An empty split's is not read.
    lse: [rows, splits, heads], float32, contiguous: log2 of each split's mass, -inf if it is empty.
    out: [tokens, heads, dim], with any token and head strides.
    starts: [rows + 1]. If given, row i goes to token `starts[i]`, and only if its sequence has exactly one token.
        Otherwise row i goes to token i.
    """
    rows, splits, heads, dim = partial.shape
    block = min(triton.next_power_of_2(dim), 128)
    grid = rows, heads, triton.cdiv(dim, block)
    sizes = splits, *out.stride()[:2], heads, dim, 16, block
    _merge_splits[grid](partial, lse, out, starts, *sizes, num_warps=1, launch_pdl=True)


@jit("splits")
def _merge_splits(
    partial: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    splits: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = row
    if starts is not None:
        token = tl.load(starts + row).to(tl.int64)
        if tl.load(starts + row + 1) - token != 1:
            return
    dims = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    peak = tl.full((), -1e30, tl.float32)  # finite, so that empty splits weigh 0 and not NaN
    mass = tl.zeros((), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)
        index = (row * splits + split) * HEADS + head
        logs = tl.load(lse + index, split < splits, -float("inf"))
        written = (logs != -float("inf"))[:, None] & (dims < DIM)[None, :]
        values = tl.load(partial + index[:, None] * DIM + dims[None, :], written, 0.0).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logs))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(logs - new_peak)
        mass = mass * decay + tl.sum(weights)
        total = total * decay + tl.sum(values * weights[:, None], 0)
        peak = new_peak
    # The heaviest split weighs 1, so the bound only matters when all are empty.
    tl.store(out + token * token_stride + head * head_stride + dims, total / tl.maximum(mass, 1.0), dims < DIM)
