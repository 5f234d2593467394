"""What the chunked and the recurrent kernel both do around the delta rule: convolution, gates and norms."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit


class KdaWeights(NamedTuple):
    conv: Tensor  # [taps, 3 * heads * dim], oldest tap first
    log_rate: Tensor  # [heads] float32
    forget_bias: Tensor  # [heads * dim] float32
    norm: Tensor  # [dim]
    lower_bound: float  # of a token's log decay
    eps: float


class KdaInputs(NamedTuple):
    """Projections of the batch, before any activation. Each may be a slice of columns."""

    qkv: Tensor  # [tokens, 3 * heads * dim]
    forget: Tensor  # [tokens, heads * dim]
    beta: Tensor  # [tokens, heads]
    gate: Tensor  # [tokens, heads * dim]


@jit()
def convolve(
    qkv: tl.tensor,
    stride: tl.tensor,
    tail: tl.tensor,
    conv: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    live: tl.tensor,
    reaches_tail: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """SiLU of the causal convolution at `position` and `channel`, which broadcast; zero unless `live`.

    `qkv` is indexed by position, from `start` on. `tail` holds the TAPS - 1 rows before that.
    """
    total = tl.zeros((position + channel).shape, tl.float32)
    for tap in tl.static_range(TAPS):
        source = position - (TAPS - 1) + tap
        x = tl.load(qkv + source.to(tl.int64) * stride + channel, live & (source >= start), 0.0)
        total += x.to(tl.float32) * tl.load(conv + tap * CHANNELS + channel).to(tl.float32)
    if reaches_tail:
        for tap in tl.static_range(TAPS - 1):
            row = position - start + tap
            x = tl.load(tail + row * CHANNELS + channel, live & (row < TAPS - 1), 0.0)
            total += x.to(tl.float32) * tl.load(conv + tap * CHANNELS + channel).to(tl.float32)
    return total * tl.sigmoid(total)


@jit()
def keep_tail(
    qkv: tl.tensor,
    stride: tl.tensor,
    tail: tl.tensor,
    target: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Writes the TAPS - 1 rows before `length` to `target`, which may be `tail`, for q, k and v. TAPS is 2, 4 or 8."""
    row = tl.arange(0, TAPS)[None, :, None]
    part = tl.arange(0, 4)[:, None, None]
    column = part * (CHANNELS // 3) + channel[None, None, :]
    wanted = (row < TAPS - 1) & (part < 3)
    source = length - (TAPS - 1) + row
    rows = tl.where(source >= start, qkv + source.to(tl.int64) * stride, tail + (length - start + row) * CHANNELS)
    values = tl.load(rows + column, wanted)
    tl.debug_barrier()  # rows move up within the tail, from one thread to another
    tl.store(target + row * CHANNELS + column, values, wanted)


@jit()
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, whose exponential and division take care over subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@jit()
def log2_decay(forget: tl.tensor, bias: tl.tensor, rate: tl.tensor, lower_bound: tl.tensor) -> tl.tensor:
    return lower_bound * 1.4426950408889634 * sigmoid(rate * (forget.to(tl.float32) + bias))


@jit()
def unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@jit()
def gated_norm(x: tl.tensor, gate: tl.tensor, norm: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    x *= tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + eps)
    return x * norm.to(tl.float32) * sigmoid(gate.to(tl.float32))
