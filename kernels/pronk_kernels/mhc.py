"""Manifold-constrained hyper-connections (mHC): a residual of four streams, mixed around every sublayer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.collectives.reduce import Exchange, count_terms, summed
from pronk_kernels.gemm.fp8 import BLOCK, FP8, Matrix, quantize_reference
from pronk_kernels.op import follow, jit, op

STREAMS = 4
STEP = tl.constexpr(64)  # columns that a program takes at a time: a cache line of each row
# What the first launch leaves for each token and split: the sum of squares, then from FIRST on the 24 projections.
CELLS = tl.constexpr(32)
FIRST = tl.constexpr(8)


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


def hyper_connect_reference(
    streams: Tensor, y: Tensor, mix: Tensor, boundary: Boundary, exchange: Exchange | None = None
) -> Normed:
    assert exchange is None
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
def hyper_connect(
    streams: Tensor, y: Tensor, mix: Tensor, boundary: Boundary, exchange: Exchange | None = None
) -> Normed:
    """Writes one sublayer's output `y` into the streams, and returns the next sublayer's normalised input.

    streams: [tokens, 4, hidden]. y: [tokens, hidden]. mix: [tokens, 5, 4] float32, the share of `y` and then of each
    old stream in each new one. All contiguous. Mutates `streams`, and `mix` into the next sublayer's.
    With an `exchange`, on GPUs, `y` is first summed over its ranks.
    """
    tokens, hidden = y.shape
    projection, base, scale, norm, norm_eps, eps, rounds, fp8 = boundary
    # Few tokens are split more finely along the width, or they would leave most SMs idle.
    rows, steps = (16, 1) if tokens <= 256 else (32, 4)
    splits = triton.cdiv(hidden, steps * STEP.value)
    partial = mix.new_empty(tokens, splits, CELLS.value)
    _write_back[(splits, triton.cdiv(tokens, rows))](
        *(
            streams,
            y,
            mix,
            projection,
            partial,
            exchange,
            tokens,
            steps,
            hidden,
            rows,
            tokens <= 64,
            count_terms(y, exchange),
        ),
        num_stages=1,
        launch_pdl=True,
    )
    out = torch.empty_like(y)
    quantized = Matrix(torch.empty_like(y, dtype=FP8), mix.new_empty(tokens, hidden // BLOCK)) if fp8 else None
    split_block = triton.next_power_of_2(splits)
    mixed = min(max(128 // split_block, 4), 16)
    _mix_and_read[(triton.cdiv(tokens, mixed) + tokens,)](
        *(streams, partial, base, scale, norm, mix, out, *(quantized or (None, None)), tokens, norm_eps, eps, rounds),
        *(hidden, triton.next_power_of_2(triton.cdiv(hidden, BLOCK)), splits, split_block, mixed),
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
    exchange: Exchange,
    tokens: tl.tensor,
    steps: tl.tensor,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Updates some columns of the streams, and leaves their part of each token's sums in `partial`.

    If `EARLY`, there is one step, whose weights load while the kernel before this one still runs.
    """
    split = tl.program_id(0)
    if EARLY:
        weights = _weights(projection, split * STEP + tl.arange(0, STEP), HIDDEN)
    follow()
    token = (tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live = token < tokens
    mix += tl.minimum(token, tokens - 1) * 20
    shares = [_four(mix + 4 * source) for source in (0, 1, 2, 3, 4)]
    projected = tl.zeros((64, ROWS), tl.float32)
    # An SM holds three blocks only up to 168 registers. Hence one sum for each thread's 16 bytes, and a run-time loop.
    squares = tl.zeros((ROWS, STEP // 8), tl.float32)
    for step in range(steps):
        column = (split * steps + step) * STEP + tl.arange(0, STEP)
        inside = live & _exists(column, HIDDEN)
        place = streams + token * 4 * HIDDEN + column
        if not RANKS:
            update = tl.load(y + token * HIDDEN + column, inside, 0.0).to(tl.float32)
        old = [tl.load(place + i * HIDDEN, inside, 0.0).to(tl.float32) for i in (0, 1, 2, 3)]
        if RANKS:
            update = _summed(y, split, tokens, exchange, HIDDEN, ROWS, RANKS)
        if not EARLY:  # last, or ptxas waits for the weights before it has asked for all the streams
            weights = _weights(projection, column, HIDDEN)
        for j in tl.static_range(4):
            new = shares[0][j] * update
            for i in tl.static_range(4):
                new += shares[1 + i][j] * old[i]
            squares += tl.sum((new * new).reshape(ROWS, STEP // 8, 8), 2)
            narrow = new.to(streams.dtype.element_ty)
            tl.store(place + j * HIDDEN, narrow, inside)
            projected = tl.dot(weights[j], narrow.T, projected)
    partial += (token * tl.num_programs(0) + split) * CELLS
    lane = tl.arange(0, 64)
    tl.store(partial + FIRST + lane, projected.T, live & (lane < 24))
    tl.store(partial, tl.sum(squares, 1)[:, None], live)


@jit()
def _summed(
    y: tl.tensor,
    split: tl.tensor,
    tokens: tl.tensor,
    exchange: Exchange,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """The program's tile of the ranks' sum. So few tokens take one step."""
    QUADS: tl.constexpr = STEP // 4
    index = tl.arange(0, ROWS * QUADS)
    token, quad = tl.program_id(1) * ROWS + index // QUADS, split * QUADS + index % QUADS
    total = summed(
        y, token * (HIDDEN // 4) + quad, (token < tokens) & _exists(4 * quad, HIDDEN), exchange, RANKS, HIDDEN
    )
    return total.reshape(ROWS, STEP).to(tl.float32)


@jit()
def _weights(projection: tl.tensor, column: tl.tensor, HIDDEN: tl.constexpr) -> list[tl.tensor]:
    """For each stream, the 24 projections padded to the 64 rows that wgmma takes on its left."""
    lane = tl.arange(0, 64)[:, None]
    wanted = (lane < 24) & _exists(column, HIDDEN)
    return [tl.load(projection + (lane * 4 + i) * HIDDEN + column, wanted, 0.0) for i in (0, 1, 2, 3)]


@jit()
def _exists(column: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """A program takes 256 columns at the most, so at real widths this compiles to nothing."""
    return (column < HIDDEN) | (HIDDEN % 256 == 0)


@jit()
def _four(first: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


@jit("tokens")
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
    tokens: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ROUNDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    MIXED: tl.constexpr,
) -> None:
    """The first programs work out the next mixes, for `MIXED` tokens each. The others read one token each.

    Sinkhorn is a long chain of tiny steps that the read does not need. Both kinds load their weights before they wait.
    """
    mixers = tl.cdiv(tokens, MIXED)
    if tl.program_id(0) < mixers:
        first, four, cell = tl.program_id(0) * MIXED, tl.arange(0, 4), tl.arange(0, 16)
        write_scale, write_base = tl.load(scale + 1), tl.load(base + 4 + four)
        between_scale, between_base = tl.load(scale + 2), tl.load(base + 8 + cell)
        follow()
        sums = _sum_splits(partial, first, tokens, SPLITS, SPLIT_BLOCK, MIXED)
        inverse_rms = tl.rsqrt(_cells(sums, 0, 1) / (4 * HIDDEN) + norm_eps)
        row = first + tl.arange(0, MIXED)[:, None]
        write = _cells(sums, FIRST + 4, 4) * inverse_rms * write_scale + write_base
        tl.store(mix + row * 20 + four, 2 * tl.sigmoid(write), row < tokens)
        between = _cells(sums, FIRST + 8, 16) * inverse_rms * between_scale + between_base
        between = _sinkhorn(between.reshape(MIXED, 4, 4), eps, ROUNDS)
        tl.store(mix + row * 20 + 4 + cell, between.reshape(MIXED, 16), row < tokens)
    else:
        # Last token first: the streams that were written last are still in L2.
        token = (tokens - 1 - (tl.program_id(0) - mixers)).to(tl.int64)
        group, split = tl.arange(0, GROUPS), tl.arange(0, SPLIT_BLOCK)
        column = group[:, None] * 128 + tl.arange(0, 128)
        inside = column < HIDDEN
        gain, read_scale, read_base = tl.load(norm + column, inside), tl.load(scale), _four(base)
        follow()
        place = streams + token * 4 * HIDDEN + column
        new = [tl.load(place + j * HIDDEN, inside, 0.0, eviction_policy="evict_first") for j in (0, 1, 2, 3)]
        own, used = partial + (token * SPLITS + split) * CELLS, split < SPLITS
        squares, reads = tl.load(own, used, 0.0), [tl.load(own + FIRST + j, used, 0.0) for j in (0, 1, 2, 3)]
        factor = tl.rsqrt(tl.sum(squares) / (4 * HIDDEN) + norm_eps) * read_scale
        x = tl.zeros((GROUPS, 128), tl.float32)
        for j in tl.static_range(4):
            x += (tl.sigmoid(tl.sum(reads[j]) * factor + read_base[j]) + eps) * new[j].to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps) * gain.to(tl.float32)
        narrow = x.to(out.dtype.element_ty)
        tl.store(out + token * HIDDEN + column, narrow, inside)
        if codes is not None:
            # Unlike `store_fp8`, this keeps 8 values a thread. With 16, every load above would use half of each sector.
            x = narrow.to(tl.float32)
            unit = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
            by_eights = tl.max_contiguous(token * HIDDEN + column, [1, 8])
            tl.store(codes + by_eights, (x / unit[:, None]).to(tl.float8e4nv), inside)
            tl.store(scales + token * (HIDDEN // 128) + group, unit, group < HIDDEN // 128)


@jit()
def _sum_splits(
    partial: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    SPLITS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    MIXED: tl.constexpr,
) -> tl.tensor:
    """[MIXED, CELLS]. Four warps load 16 lines at a time, in an order that keeps all of a token's in one warp."""
    LINES: tl.constexpr = 16 // MIXED
    line = tl.arange(0, SPLIT_BLOCK * MIXED)[:, None]
    token, split = first + line % 16 // LINES, line // 16 * LINES + line % LINES
    parts = tl.load(
        partial + (token * SPLITS + split) * CELLS + tl.arange(0, CELLS), (token < tokens) & (split < SPLITS), 0.0
    )
    return tl.sum(tl.sum(parts.reshape(SPLIT_BLOCK // LINES, MIXED, LINES, CELLS), 0), 1)


@jit()
def _cells(sums: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """sums[:, START : START + COUNT], where START is a multiple of COUNT."""
    wanted = tl.where(tl.arange(0, CELLS) // COUNT == START // COUNT, sums, 0.0)
    return tl.sum(wanted.reshape(sums.shape[0], CELLS // COUNT, COUNT), 1)


@jit()
def _sinkhorn(logits: tl.tensor, eps: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    between = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    between = between / tl.sum(between, 2, keep_dims=True) + eps
    between *= 1 / (tl.sum(between, 1, keep_dims=True) + eps)
    for _ in range(ROUNDS - 1):
        between *= 1 / (tl.sum(between, 2, keep_dims=True) + eps)
        between *= 1 / (tl.sum(between, 1, keep_dims=True) + eps)
    return between
