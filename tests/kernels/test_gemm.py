import pytest
import torch
import torch.nn.functional as F

from pronk_kernels.activation import swiglu
from pronk_kernels.gemm.dense import float32_linear, fp8_linear, plain_linear
from pronk_kernels.gemm.fp8 import Matrix, dequantize, quantize
from tests.kernels.cases import error, fp8_weight, randn, real


@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (7, 384), real(13312, 4096), real(333, 1536)])
def test_quantize(tokens, width):
    x = randn(tokens, width + 64)[:, :width]
    x[0, :128] = 0

    got, want = quantize.kernel(x), quantize.reference(x)

    assert error(got.scales, want.scales) < 1e-6
    assert error(got.values, want.values) < 4e-3  # an approximate division rounds a few ties the other way
    assert error(dequantize(got, block_rows=1), x) < 0.04


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize(
    ("rows", "width", "fp8"), [(5, 200, False), (9, 384, True), real(3001, 1536, False), real(20001, 512, True)]
)
def test_swiglu(rows, width, fp8, limit):
    gate_up = randn(rows, 2 * width, std=2)

    got, want = swiglu.kernel(gate_up, limit, fp8), swiglu.reference(gate_up, limit, fp8)

    assert error(dequantize(got, block_rows=1), dequantize(want, block_rows=1)) < 4e-3


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (0, 128, 128),
        (1, 128, 256),
        (17, 256, 128),
        (131, 256, 384),
        *(real(tokens, 4096, 4096) for tokens in (1, 13, 64, 100, 250, 500, 1001, 13312)),
        real(3, 6144, 4096),
        real(257, 4096, 1536),
    ],
)
def test_fp8_linear(tokens, n, k):
    x, weight = quantize.reference(randn(tokens, k)), fp8_weight(n, k)

    assert error(fp8_linear.kernel(*x, weight), fp8_linear.reference(*x, weight)) < 3e-3


def test_a_block_scale_applies_to_its_own_128_by_128_weights():
    codes = torch.ones(130, 256).to(torch.float8_e4m3fn)

    values = dequantize(Matrix(codes, torch.tensor([[1.0, 2.0], [3.0, 4.0]])))

    assert values[[0, 127, 128, 129], [127, 128, 0, 255]].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("tokens", "n", "k", "skip"),
    [
        (3, 72, 200, 0),
        (40, 136, 64, 8),  # a slice of wider rows
        (5, 64, 64, 3),  # rows that are not aligned go to cuBLAS
        (5, 61, 64, 0),
        *(real(tokens, 6464, 4096, 0) for tokens in (1, 16, 33, 65)),
        real(64, 4096, 2048, 0),
    ],
)
def test_plain_linear(tokens, n, k, skip):
    x, weight = randn(tokens, k + skip)[:, skip:], randn(n, k)

    assert error(plain_linear.kernel(x, weight), F.linear(x.double(), weight.double())) < 2.5e-3


@pytest.mark.parametrize(
    ("tokens", "n"), [(2, 16), real(33, 288), real(33, 4104), real(64, 38720), real(250, 288), real(300, 288)]
)
def test_float32_linear_is_not_rounded_to_bf16(tokens, n):
    x, weight = randn(tokens, 4096), randn(n, 4096)

    assert error(float32_linear.kernel(x, weight), F.linear(x.double(), weight.double())) < 1e-4
