"""RMSNorm, alone or fused with the residual sum before it."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.collectives.reduce import Exchange, count_terms, summed
from pronk_kernels.op import follow, jit, op


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def add_rms_norm_reference(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float, exchange: Exchange | None = None
) -> Tensor:
    assert exchange is None
    return rms_norm_reference(residual.add_(x.float(), alpha=scale), weight, eps)


@op(reference=rms_norm_reference)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [tokens, width], with any row stride. weight: [width]. Returns [tokens, width], contiguous."""
    return _launch(x, None, weight, eps, 1.0)


@op(reference=add_rms_norm_reference)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float, exchange: Exchange | None = None
) -> Tensor:
    """Adds `x * scale` to `residual` in place, and returns the norm of the sum as it was stored.

    x, residual: [tokens, width], with any row strides. weight: [width].
    With an `exchange`, on GPUs, `x` is contiguous and is first summed over its ranks.
    """
    return _launch(x, residual, weight, eps, scale, exchange)


def _launch(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float, exchange: Exchange | None = None
) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    block = triton.next_power_of_2(width)
    residual_stride = 0 if residual is None else residual.stride(0)
    warps = min(max(block // 512, 1), 16)
    sizes = x.stride(0), residual_stride, float(eps), float(scale), width, block, count_terms(x, exchange)
    _rms_norm[(tokens,)](x, residual, weight, out, exchange, *sizes, num_warps=warps, launch_pdl=True)
    return out


@jit()
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    exchange: Exchange,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    follow()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if RANKS:
        quad = tl.arange(0, BLOCK // 4)
        row = summed(x, tl.program_id(0) * (WIDTH // 4) + quad, quad < WIDTH // 4, exchange, RANKS, WIDTH).to(
            tl.float32
        )
    else:
        row = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + token * residual_stride + columns
        total = (tl.load(stream, inside, 0.0).to(tl.float32) + row * scale).to(residual.dtype.element_ty)
        tl.debug_barrier()  # several threads may read an element that one of them overwrites
        tl.store(stream, total, inside)
        row = total.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(out + token * WIDTH + columns, row * gain, inside)
