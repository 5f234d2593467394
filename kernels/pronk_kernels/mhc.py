"""Manifold-constrained hyper-connections (mHC): a residual of four streams, mixed around every sublayer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import BLOCK, FP8, Matrix, quantize_reference, store_fp8
from pronk_kernels.op import follow, jit, op

STREAMS = 4


class Boundary(NamedTuple):
    """The weights in front of one sublayer. The 24 mixes are 4 to read, 4 to write and 4 x 4 between streams."""

    projection: Tensor  # [24, 4 * hidden]
    base: Tensor  # [24] float32
    scale: Tensor  # [3] float32, one for each kind of mix
    norm: Tensor  # [hidden]
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's normalisation
    fp8: bool = False  # whether the sublayer takes its input quantised too


class Normed(NamedTuple):
    """A sublayer's input."""

    plain: Tensor  # [tokens, hidden]
    quantized: Matrix | None = None  # of `plain`. Its scales are row-major, so that ranks can join their rows

    @property
    def narrowest(self) -> Matrix:
        return self.quantized or Matrix(self.plain)


def hyper_connect_reference(streams: Tensor, y: Tensor, mix: Tensor, boundary: Boundary) -> Normed:
    projection, base, scale, norm, norm_eps, eps, rounds, fp8 = boundary
    streams.copy_(mix.mT @ torch.cat([y[:, None], streams], 1).float())
    x = streams.float()
    raw = F.linear(F.rms_norm(x.flatten(1), [projection.shape[1]], eps=norm_eps), projection.float())
    read, write, between = (
        part * part_scale + part_base
        for part, part_scale, part_base in zip(raw.split([4, 4, 16], 1), scale, base.split([4, 4, 16]), strict=True)
    )
    between = between.view(-1, 4, 4).softmax(2) + eps
    for axis in [1] + [2, 1] * (rounds - 1):
        between = between / (between.sum(axis, keepdim=True) + eps)
    mix[:, 0], mix[:, 1:] = 2 * write.sigmoid(), between
    collapsed = ((read.sigmoid() + eps)[:, :, None] * x).sum(1)
    out = F.rms_norm(collapsed, [norm.shape[0]], norm.float(), norm_eps).to(y.dtype)
    return Normed(out, quantize_reference(out) if fp8 else None)


@op(reference=hyper_connect_reference)
def hyper_connect(streams: Tensor, y: Tensor, mix: Tensor, boundary: Boundary) -> Normed:
    """Writes one sublayer's output `y` into the streams, and returns the next sublayer's normalised input.

    streams: [tokens, 4, hidden]. y: [tokens, hidden]. mix: [tokens, 5, 4] float32, the share of `y` and then of each
    old stream in each new one. All contiguous. Mutates `streams`, and `mix` into the next sublayer's.
    """
    tokens, hidden = y.shape
    projection, base, scale, norm, norm_eps, eps, rounds, fp8 = boundary
    # Few tokens are split along the width too, or they would leave most SMs idle.
    rows, span = (16, 64) if tokens <= 128 else (32, 256) if tokens <= 2048 else (32, 512)
    splits = triton.cdiv(hidden, span)
    partial = mix.new_empty(tokens, splits, 32)
    _write_back[(splits, triton.cdiv(tokens, rows))](
        streams, y, mix, projection, partial, tokens, hidden, rows, span, 64, num_stages=1, launch_pdl=True
    )
    out = torch.empty_like(y)
    quantized = Matrix(torch.empty_like(y, dtype=FP8), mix.new_empty(tokens, hidden // BLOCK)) if fp8 else None
    sizes = hidden, splits, triton.next_power_of_2(hidden), triton.next_power_of_2(splits)
    _mix_and_read[(tokens, 2)](
        streams,
        partial,
        base,
        scale,
        norm,
        mix,
        out,
        *(quantized or (None, None)),
        norm_eps,
        eps,
        rounds,
        *sizes,
        num_warps=2,
        launch_pdl=True,
    )
    return Normed(out, quantized)


@jit("tokens")
def _write_back(
    streams: tl.tensor,
    y: tl.tensor,
    mix: tl.tensor,
    projection: tl.tensor,
    partial: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Updates a span of the streams. Leaves its share of the 24 projections, then of the sum of squares."""
    follow()
    split = tl.program_id(0)
    token = (tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live = token < tokens
    mix += tl.minimum(token, tokens - 1) * 20
    shares = [_four(mix + 4 * source) for source in (0, 1, 2, 3, 4)]
    # Transposed, with the 24 projections padded to the 64 rows that wgmma takes on its left.
    lane = tl.arange(0, 64)[:, None]
    projected = tl.zeros((64, ROWS), tl.float32)
    squares = tl.zeros((ROWS, STEP), tl.float32)
    for step in range(SPAN // STEP):
        column = split * SPAN + step * STEP + tl.arange(0, STEP)
        inside = live & (column < HIDDEN)
        place = streams + token * 4 * HIDDEN + column
        update = tl.load(y + token * HIDDEN + column, inside, 0.0).to(tl.float32)
        old = [tl.load(place + i * HIDDEN, inside, 0.0).to(tl.float32) for i in (0, 1, 2, 3)]
        wanted = (lane < 24) & (column < HIDDEN)
        weights = [tl.load(projection + (lane * 4 + i) * HIDDEN + column, wanted, 0.0) for i in (0, 1, 2, 3)]
        for j in tl.static_range(4):
            new = shares[0][j] * update
            for i in tl.static_range(4):
                new += shares[1 + i][j] * old[i]
            squares += new * new
            narrow = new.to(streams.dtype.element_ty)
            tl.store(place + j * HIDDEN, narrow, inside)
            projected = tl.dot(weights[j], narrow.T, projected)
    partial += (token * tl.num_programs(0) + split) * 32
    tl.store(partial + lane.T, projected.T, live & (lane.T < 24))
    tl.store(partial + 24, tl.sum(squares, 1)[:, None], live)


@jit()
def _four(first: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


@jit()
def _mix_and_read(
    streams: tl.tensor,
    partial: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm: tl.tensor,
    mix: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ROUNDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    follow()
    token = tl.program_id(0).to(tl.int64)
    split, four = tl.arange(0, SPLIT_BLOCK)[:, None], tl.arange(0, 4)
    partial += (token * SPLITS + split) * 32
    used = split < SPLITS
    inverse_rms = tl.rsqrt(tl.sum(tl.load(partial + 24, used, 0.0)) / (4 * HIDDEN) + norm_eps)
    # Sinkhorn is a long chain of tiny steps that the next sublayer does not need, so it gets its own program.
    if tl.program_id(1) == 0:
        read = tl.sum(tl.load(partial + four, used, 0.0), 0) * inverse_rms
        read = tl.sigmoid(read * tl.load(scale) + tl.load(base + four)) + eps
        column = tl.arange(0, BLOCK)
        inside = column < HIDDEN
        x = tl.zeros((BLOCK,), tl.float32)
        for j in tl.static_range(4):
            stream = tl.load(streams + (token * 4 + j) * HIDDEN + column, inside, 0.0).to(tl.float32)
            x += tl.sum(tl.where(four == j, read, 0.0)) * stream
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps) * tl.load(norm + column, inside).to(tl.float32)
        tl.store(out + token * HIDDEN + column, x, inside)
        if codes is not None:
            step = tl.arange(0, BLOCK // 128)
            group = token * (HIDDEN // 128) + step
            rounded = tl.reshape(x.to(out.dtype.element_ty).to(tl.float32), (BLOCK // 128, 128))
            store_fp8(rounded, 1.0, codes, group, scales + group, step < HIDDEN // 128)
    else:
        write = tl.sum(tl.load(partial + 4 + four, used, 0.0), 0) * inverse_rms
        tl.store(mix + token * 20 + four, 2 * tl.sigmoid(write * tl.load(scale + 1) + tl.load(base + 4 + four)))
        cell = tl.arange(0, 16)
        raw = tl.sum(tl.load(partial + 8 + cell, used, 0.0), 0) * inverse_rms
        between = tl.reshape(raw * tl.load(scale + 2) + tl.load(base + 8 + cell), (4, 4))
        between = tl.exp(between - tl.max(between, 1)[:, None])
        between = between / tl.sum(between, 1)[:, None] + eps
        between /= tl.sum(between, 0)[None, :] + eps
        for _ in range(ROUNDS - 1):
            between /= tl.sum(between, 1)[:, None] + eps
            between /= tl.sum(between, 0)[None, :] + eps
        tl.store(mix + token * 20 + 4 + cell, tl.reshape(between, (16,)))
