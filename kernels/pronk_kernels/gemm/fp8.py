"""FP8 (E4M3) with block scales: one for each 128 x 128 weights, and one for each 1 x 128 activations."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm import fp4
from pronk_kernels.gemm.mx import expand, unpack_exponents
from pronk_kernels.op import follow, jit, op

FP8 = torch.float8_e4m3fn
BLOCK = 128
GROUPS = 16  # groups of BLOCK activations for each program of a row-wise kernel


class Matrix(NamedTuple):
    """Plain values, or codes that stand for code x scale. Leading dimensions count experts."""

    values: Tensor
    scales: Tensor | None = None  # float32 for blocks; int32 from `mx.pack_exponents` or `fp4.pack`

    @property
    def block_fp8(self) -> bool:
        """A product with such a weight takes block FP8 activations, as with FP4. With any other it takes bf16."""
        return self.scales is not None and not self.mx

    @property
    def mx(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.int32 and not self.fp4

    @property
    def fp4(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def k(self) -> int:
        """The length of a row."""
        return self.values.shape[-1] * (2 if self.fp4 else 1)


def dequantize(matrix: Matrix, block_rows: int = BLOCK) -> Tensor:
    """The values that a matrix stands for, in float32. Blocks at the edges may be partial."""
    values, scales = matrix
    if scales is None:
        return values.float()
    if matrix.fp4:
        return fp4.expand(*fp4.unpack(values, scales))
    if matrix.mx:
        return expand(values, unpack_exponents(scales))
    rows, columns = values.shape[-2:]
    spread = scales.repeat_interleave(block_rows, -2).repeat_interleave(BLOCK, -1)
    return values.float() * spread[..., :rows, :columns]


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in a cache's type. As on a GPU, what is too large for FP8 becomes its largest value, and not NaN."""
    return (x.clamp(-448, 448) if dtype == FP8 else x).to(dtype)


def empty_activations(like: Tensor, rows: int, width: int, fp8: bool) -> Matrix:
    """Scales are column-major: a product reads one column for many rows at a time."""
    if not fp8:
        return Matrix(like.new_empty(rows, width))
    return Matrix(like.new_empty(rows, width, dtype=FP8), like.new_empty(width // BLOCK, rows, dtype=torch.float32).T)


def quantize_reference(x: Tensor) -> Matrix:
    groups = x.float().unflatten(1, (-1, BLOCK))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / 448
    return Matrix((groups / scales[..., None]).to(FP8).flatten(1), scales)


@op(reference=quantize_reference)
def quantize(x: Tensor) -> Matrix:
    """Activations [tokens, width] as FP8 codes with scales [tokens, width / 128]. `width` is a multiple of 128."""
    tokens, width = x.shape
    out = empty_activations(x, tokens, width, fp8=True)
    _quantize[(triton.cdiv(tokens * width, GROUPS * BLOCK),)](
        x, *out, tokens, x.stride(0), width, GROUPS, launch_pdl=True
    )
    return out


@jit()
def store_fp8(
    x: tl.tensor, factor: tl.tensor, codes: tl.tensor, group: tl.tensor, scales: tl.tensor, live: tl.tensor
) -> None:
    """Quantises float32 `x` [groups, 128], times each group's `factor`. `scales` points at each group's own."""
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
    tl.store(scales, scale * factor, mask=live)
    place = group[:, None] * 128 + tl.arange(0, 128)
    tl.store(codes + place, (x / scale[:, None]).to(tl.float8e4nv), mask=live[:, None])


@jit()
def quantize_part(
    part: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
) -> None:
    group = part.to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    token, step = group // (WIDTH // 128), group % (WIDTH // 128)
    live = token < tokens
    values = tl.load(x + (token * stride + step * 128)[:, None] + tl.arange(0, 128), mask=live[:, None], other=0.0)
    store_fp8(values.to(tl.float32), 1.0, codes, group, scales + (group if ROW_MAJOR else step * tokens + token), live)


@jit("tokens")
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    follow()
    quantize_part(tl.program_id(0), x, codes, scales, tokens, stride, WIDTH, GROUPS, ROW_MAJOR=False)
