"""Dense products. bf16 ones of more than a few rows go to cuBLAS."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import Matrix, dequantize, quantize
from pronk_kernels.gemm.pipeline.launch import multiply
from pronk_kernels.gemm.tiling import tile_dense
from pronk_kernels.op import follow, jit, multiprocessors, op

SKINNY_ROWS = 64


def linear(x: Tensor | Matrix, weight: Matrix) -> Tensor:
    """x [tokens, K] @ weight [N, K]^T. For a block FP8 weight, `x` is quantised unless it already is.

    Weights start to load while the last two kernels may still run, so neither may be the one that writes them.
    """
    values, scales = Matrix(x) if isinstance(x, Tensor) else x
    if weight.scales is None:
        return plain_linear(values, weight.values)
    if weight.mx:
        return mx_linear(values, weight)
    if scales is None:
        values, scales = quantize(values)
    assert scales is not None
    return fp8_linear(values, scales, weight)


def plain_linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    # With the weight on the left, the CPU's BLAS is about twice as fast at 2 to 16 tokens, and no slower elsewhere.
    return (weight @ x.T).T.contiguous()


@op(reference=plain_linear_reference)
def plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    return _product(Matrix(x), Matrix(weight), x.dtype) if _is_skinny(x, weight) else F.linear(x, weight)


def float32_linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    return plain_linear_reference(x, weight).float()


@op(reference=float32_linear_reference)
def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight^T in float32, for logits: rounded to bf16, close ones would tie."""
    if _is_skinny(x, weight):
        return _product(Matrix(x), Matrix(weight), torch.float32)
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def fp8_linear_reference(codes: Tensor, scales: Tensor, weight: Matrix) -> Tensor:
    return F.linear(dequantize(Matrix(codes, scales), block_rows=1), dequantize(weight)).bfloat16()


@op(reference=fp8_linear_reference)
def fp8_linear(codes: Tensor, scales: Tensor, weight: Matrix) -> Tensor:
    """Quantised activations [tokens, K] @ FP8 weight [N, K]^T, as bf16. N and K are multiples of 128."""
    return _product(Matrix(codes, scales), weight, torch.bfloat16)


def mx_linear_reference(x: Tensor, weight: Matrix) -> Tensor:
    return F.linear(x.float(), dequantize(weight)).to(x.dtype)


@op(reference=mx_linear_reference)
def mx_linear(x: Tensor, weight: Matrix) -> Tensor:
    """bf16 [tokens, K] @ MXFP8 weight [N, K]^T, which the kernel widens exactly. N and K are multiples of 128."""
    return _product(Matrix(x), weight, torch.bfloat16)


def _is_skinny(x: Tensor, weight: Tensor) -> bool:
    """Whether reading the weight takes all the time, and every row starts on the 16 bytes that our copies need."""
    offsets = *weight.shape, x.stride(0), x.storage_offset(), weight.storage_offset()
    aligned = weight.is_contiguous() and x.stride(1) == 1 and all(offset % 8 == 0 for offset in offsets)
    return len(x) <= SKINNY_ROWS and x.dtype == weight.dtype == torch.bfloat16 and aligned


def _product(x: Matrix, weight: Matrix, dtype: torch.dtype) -> Tensor:
    rows, (n, k) = len(x.values), weight.values.shape
    out = x.values.new_empty(rows, n, dtype=dtype)
    tiling = tile_dense(rows, n, k * weight.values.element_size(), multiprocessors(out.device), weight.mx)
    parts = out if tiling.splits == 1 else out.new_empty(tiling.splits, rows, n, dtype=torch.float32)
    multiply(x, weight, Matrix(parts), tiling)
    if tiling.splits > 1:
        _add_splits[(triton.cdiv(rows * n, 1024),)](parts, out, rows * n // 8, tiling.splits, launch_pdl=True)
    return out


@jit("eights")
def _add_splits(parts: tl.tensor, out: tl.tensor, eights: tl.tensor, SPLITS: tl.constexpr) -> None:
    index, size = tl.program_id(0) * 1024 + tl.arange(0, 1024), eights * 8
    follow()
    total = tl.zeros((1024,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, index < size)
    tl.store(out + index, total, index < size)
