"""Dense products: x [m, k] @ weight [n, k]^T."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench import peers, tilings
from kernel_bench.case import Benchmark, Case, Work, planned
from kernel_bench.inputs import count_calls, fp8_weight, mx_weight, randn, require_blocks, rotate
from pronk_kernels.gemm.dense import float32_linear, fp8_linear, linear, plain_linear
from pronk_kernels.gemm.fp8 import Matrix, dequantize, quantize
from pronk_kernels.gemm.mx import GROUP


def deep_gemm(codes: Tensor, scales: Tensor, weight: Matrix) -> Tensor:
    out = codes.new_empty(len(codes), len(weight.values), dtype=torch.bfloat16)
    peers.deep_gemm().fp8_gemm_nt((codes, scales), tuple(weight), out, disable_ue8m0_cast=True)
    return out


def scaled_mm(codes: Tensor, scales: Tensor, weight: Matrix) -> Tensor:
    by_row, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return F.scaled_mm(codes, weight.values.T, scales, by_row, weight.scales.T, by_block)


def vllm_layer(x: Tensor, weight: Matrix) -> Tensor:
    fp8 = peers.load("vllm.model_executor.layers.quantization.utils.fp8_utils")
    return deep_gemm(*fp8.per_token_group_quant_fp8(x, 128, column_major_scales=True, tma_aligned_scales=True), weight)


def column_major(scales: Tensor, multiple: int) -> Tensor:
    """A copy of `scales` whose columns are contiguous, and start at multiples of `multiple`."""
    rows, columns = scales.shape
    return scales.new_ones(columns, rows + -rows % multiple).T[:rows].copy_(scales)


def build_fp8(m: int, most_calls: int, n: int, k: int) -> Case:
    """Inputs are (codes, scales, weight): the product alone."""
    torch.manual_seed(0)
    work = Work(2 * m * n * k, m * k + n * k + 2 * m * n, "fp8")
    codes, scales = quantize(randn(m, k))
    # Each peer gets the same scales in the layout that it wants, outside the timed call. TMA needs 16 bytes.
    aligned, packed = column_major(scales, 4), column_major(scales, 1)
    x = dequantize(Matrix(codes, scales), block_rows=1)
    return Case(
        inputs=[(codes, scales, weight) for weight in rotate(fp8_weight(n, k), count_calls(work, most_calls), n * k)],
        ours=fp8_linear,
        peers={
            "deepgemm": lambda codes, _, weight: deep_gemm(codes, aligned, weight),
            "scaled_mm": lambda codes, _, weight: scaled_mm(codes, packed, weight),
        },
        reference=lambda rows, _codes, _scales, weight: F.linear(x[rows], dequantize(weight)),
        tolerance=0.004,
        work=work,
        tilings=tilings.of_dense(fp8_linear, m),
    )


def build_fp8_layer(m: int, most_calls: int, n: int, k: int) -> Case:
    """Inputs are (x, weight): quantisation and the product."""
    torch.manual_seed(0)
    work = Work(2 * m * n * k, 2 * m * k + n * k + 2 * m * n, "fp8")
    x = randn(m, k)
    return Case(
        inputs=[(x, weight) for weight in rotate(fp8_weight(n, k), count_calls(work, most_calls), n * k)],
        ours=linear,
        peers={"vllm-deepgemm": vllm_layer},
        reference=lambda rows, x, weight: F.linear(x[rows].float(), dequantize(weight)),
        tolerance=0.035,  # rounding x to FP8 costs 0.026
        work=work,
    )


def expanded_cublas(x: Tensor, weight: Matrix) -> Callable[[], Tensor]:
    """The weights are expanded beforehand, which is exact, and takes twice the memory."""
    return partial(F.linear, x, dequantize(weight).bfloat16())


def build_mx(m: int, most_calls: int, n: int, k: int) -> Case:
    """Inputs are (x, weight): bf16 activations and MXFP8 weights."""
    torch.manual_seed(0)
    read = n * k + n * k // GROUP
    work = Work(2 * m * n * k, 2 * m * k + read + 2 * m * n, "bf16")
    x = randn(m, k)
    return Case(
        inputs=[(x, weight) for weight in rotate(mx_weight(n, k), count_calls(work, most_calls), read)],
        ours=linear,
        peers={"cublas": planned(expanded_cublas)},
        reference=lambda rows, x, weight: F.linear(x[rows].float(), dequantize(weight)),
        tolerance=0.004,
        work=work,
        tilings=tilings.of_dense(linear, m, mx=True),
    )


def build_bf16(float32: bool, m: int, most_calls: int, n: int, k: int) -> Case:
    """Inputs are (x, weight), both bf16 tensors. The output is bf16 or float32."""
    torch.manual_seed(0)
    work = Work(2 * m * n * k, 2 * (m * k + n * k) + (4 if float32 else 2) * m * n, "bf16")
    x, weights = randn(m, k), rotate(Matrix(randn(n, k, std=k**-0.5)), count_calls(work, most_calls), 2 * n * k)
    return Case(
        inputs=[(x, weight.values) for weight in weights],
        ours=float32_linear if float32 else plain_linear,
        peers={"cublas": (lambda x, weight: torch.mm(x, weight.T, out_dtype=torch.float32)) if float32 else F.linear},
        reference=lambda rows, x, weight: F.linear(x[rows].float(), weight.float()),
        tolerance=0.0005 if float32 else 0.004,  # one rounding to bf16 costs 0.0017
        work=work,
    )


BENCHMARKS = (
    Benchmark("dense-fp8", build_fp8, {"n": 4096, "k": 4096}, (1, 64, 13312), require_blocks),
    Benchmark("dense-fp8-layer", build_fp8_layer, {"n": 4096, "k": 4096}, (1, 64, 13312), require_blocks),
    Benchmark("dense-bf16", partial(build_bf16, False), {"n": 6416, "k": 4096}, (1, 16, 64)),
    Benchmark("dense-bf16", partial(build_bf16, False), {"n": 4096, "k": 2048}, (1, 16, 64)),
    Benchmark("dense-mxfp8", build_mx, {"n": 2560, "k": 6144}, (1, 16, 64, 256, 1024, 13312), require_blocks),
    Benchmark("dense-router", partial(build_bf16, True), {"n": 288, "k": 4096}, (1, 16, 64)),
)
