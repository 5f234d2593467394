import pytest
import torch
import torch.nn.functional as F

from pronk_kernels.activation import Swiglu, swiglu
from pronk_kernels.gemm.by_head import by_head
from pronk_kernels.gemm.dense import float32_linear, fp8_linear, mx_linear, plain_linear
from pronk_kernels.gemm.fp8 import FP8, Matrix, dequantize, quantize
from pronk_kernels.gemm.mx import LARGEST_EXPONENT, pack_exponents
from tests.kernels.cases import DEVICE, error, fp8_weight, mx_weight, randn, real


@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (7, 384), real(13312, 4096), real(333, 1536)])
def test_quantize(tokens, width):
    x = randn(tokens, width + 64)[:, :width]
    x[0, :128] = 0

    got, want = quantize.kernel(x), quantize.reference(x)

    assert error(got.scales, want.scales) < 1e-6
    assert error(got.values, want.values) < 4e-3  # an approximate division rounds a few ties the other way
    assert error(dequantize(got, block_rows=1), x) < 0.04


@pytest.mark.parametrize("form", [Swiglu(), Swiglu(1.0), Swiglu(1.0, 1.702, 1.0)])
@pytest.mark.parametrize(
    ("rows", "width", "fp8"), [(5, 200, False), (9, 384, True), real(3001, 1536, False), real(20001, 512, True)]
)
def test_swiglu(rows, width, fp8, form):
    gate_up = randn(rows, 2 * width, std=2)

    got, want = swiglu.kernel(gate_up, form, fp8), swiglu.reference(gate_up, form, fp8)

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
        real(5, 1024, 12288),  # split
        real(257, 4096, 1536),
    ],
)
def test_fp8_linear(tokens, n, k):
    x, weight = quantize.reference(randn(tokens, k)), fp8_weight(n, k)

    assert error(fp8_linear.kernel(*x, weight), fp8_linear.reference(*x, weight)) < 3e-3


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (1, 128, 128),
        (3, 128, 4608),  # split
        (131, 256, 384),
        *(real(tokens, 2560, 6144) for tokens in (1, 13, 29, 64, 100, 250, 500, 1001, 13312)),
        real(3, 6144, 2048),
        real(2000, 1408, 384),
    ],
)
def test_mx_linear(tokens, n, k):
    x, weight = randn(tokens, k + 64)[:, :k], mx_weight(n, k)

    assert error(mx_linear.kernel(x, weight), F.linear(x.double(), dequantize(weight).double())) < 2.5e-3


def test_every_mx_code_is_widened_exactly():
    codes = torch.arange(256, device=DEVICE).repeat(128, 1).byte()
    codes = codes.masked_fill(codes % 128 == 127, 0).view(FP8)  # those two are NaN
    exponents = torch.randint(20, LARGEST_EXPONENT + 1, (128, 8), dtype=torch.uint8, device=DEVICE)
    exponents[0] = LARGEST_EXPONENT
    want = codes.float() * exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)

    got = mx_linear.kernel(torch.eye(256, device=DEVICE).bfloat16(), Matrix(codes, pack_exponents(exponents)))

    assert torch.equal(got.T.float(), want)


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
    for k in 4096, 6144:  # with few tokens, the second is split
        x, weight = randn(tokens, k), randn(n, k)

        assert error(float32_linear.kernel(x, weight), F.linear(x.double(), weight.double())) < 1e-4


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "n", "k"),
    [
        (1, 2, 72, 24),
        (17, 3, 16, 32),
        (257, 1, 16, 16),
        real(4, 16, 512, 256),
        real(65, 16, 256, 512),
        real(64, 2, 2048, 128),
    ],
)
def test_by_head(tokens, heads, n, k, transposed):
    x = randn(tokens, heads + 1, k)[:, 1:]
    weight = randn(heads, 2 * k, n)[:, k:].mT if transposed else randn(heads, 2 * n, k)[:, :n]
    out = randn(heads, tokens + 1, n).transpose(0, 1)
    beyond = out[tokens:].clone()

    by_head.kernel(x, weight, out[:tokens])

    assert error(out[:tokens], (x.double()[:, :, None] * weight.double()).sum(3)) < 3e-3
    assert torch.equal(out[tokens:], beyond)
