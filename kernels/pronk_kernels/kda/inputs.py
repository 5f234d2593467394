"""What the chunked and the recurrent kernel both do around the delta rule: gates, and the gated norm."""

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


class KdaSlots(NamedTuple):
    """What each sequence keeps, contiguous within a slot. `drafts` is the most that a sequence may have."""

    states: Tensor  # [slots, heads, value, key] float32, before any drafts
    tails: Tensor  # [slots, taps - 1 + drafts, 3 * heads * dim]: the convolution's last inputs, and then the drafts'
    writes: Tensor | None = None  # [slots, drafts, heads, 3, dim] float32: what each draft wrote, its key and its decay


@jit()
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, whose exponential and division take care over subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@jit()
def log2_decay(forget: tl.tensor, bias: tl.tensor, rate: tl.tensor, lower_bound: tl.tensor) -> tl.tensor:
    return lower_bound * 1.4426950408889634 * sigmoid(rate * (forget.to(tl.float32) + bias))


@jit()
def gated_norm(x: tl.tensor, gate: tl.tensor, norm: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    x *= tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + eps)
    return x * norm.to(tl.float32) * sigmoid(gate.to(tl.float32))
