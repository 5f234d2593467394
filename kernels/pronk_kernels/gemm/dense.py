"""Dense products. Plain bf16 ones go to cuBLAS."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import Matrix, dequantize, quantize
from pronk_kernels.gemm.tile import Tiling, multiply_tile
from pronk_kernels.op import jit, op


def linear(x: Tensor | Matrix, weight: Matrix) -> Tensor:
    """x [tokens, K] @ weight [N, K]^T. For an FP8 weight, `x` is quantised unless it already is."""
    values, scales = Matrix(x) if isinstance(x, Tensor) else x
    if weight.scales is None:
        return plain_linear(values, weight.values)
    if scales is None:
        values, scales = quantize(values)
    assert scales is not None
    return fp8_linear(values, scales, weight)


def plain_linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    # With the weight on the left, the CPU's BLAS is about twice as fast at 2 to 16 tokens, and no slower elsewhere.
    return (weight @ x.T).T.contiguous()


@op(reference=plain_linear_reference)
def plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def float32_linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    return plain_linear_reference(x, weight).float()


@op(reference=float32_linear_reference)
def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight^T in float32, for logits: rounded to bf16, close ones would tie."""
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def fp8_linear_reference(codes: Tensor, scales: Tensor, weight: Matrix) -> Tensor:
    return F.linear(dequantize(Matrix(codes, scales), block_rows=1), dequantize(weight)).bfloat16()


@op(reference=fp8_linear_reference)
def fp8_linear(codes: Tensor, scales: Tensor, weight: Matrix) -> Tensor:
    """Quantised activations [tokens, K] @ FP8 weight [N, K]^T, as bf16. N and K are multiples of 128."""
    tokens, (n, k) = codes.shape[0], weight.values.shape
    out = codes.new_empty(tokens, n, dtype=torch.bfloat16)
    rows, columns, stages = Tiling.choose(tokens, n)
    _fp8_linear[(n // columns, triton.cdiv(tokens, rows))](
        codes, scales, *weight, out, tokens, n, k, rows, columns, num_stages=stages
    )
    return out


@jit("tokens")
def _fp8_linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    source, only = tl.minimum(row, tokens - 1), tl.full((), 0, tl.int32)
    column = tl.program_id(0) * COLUMNS
    multiply_tile(x, x_scales, source, w, w_scales, only, column, out, row, row < tokens, N, K, COLUMNS)
