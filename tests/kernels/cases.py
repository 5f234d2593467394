"""What kernel tests share. Each runs on the GPU if there is one, and otherwise in Triton's interpreter."""

import math

import numpy as np
import pytest
import torch

from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.gemm.mx import pack_exponents
from pronk_kernels.layout import Layout, Shape, Span, pack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POOL = 4
RAGGED = [Span(2, 0, 3), Span(1, 29, 11), Span(4, 130, 1), Span(3, 255, 1), Span(5, 301, 6)]
LONG = [Span(1, 1990, 700), Span(2, 13001, 311), Span(3, 5, 1)]
DECODES = [Span(slot, 1500 + 37 * slot, 1) for slot in range(1, 65)]


def real(*values):
    """A case at a real model's size, too slow for the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def randn(*shape, dtype=torch.bfloat16, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).to(dtype)


def error(got, want):
    """The relative distance of two tensors; infinite if either holds a NaN."""
    assert got.shape == want.shape
    distance = (got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30)
    return distance.nan_to_num(torch.inf).item()


def make_layout(spans, page_size=128, padding=3, first_page=1):
    """A padded layout over shuffled pages, and the number of pages that a cache for it needs."""
    needs = [-(-(span.start + span.count) // page_size) for span in spans]
    free = iter(np.random.default_rng(0).permutation(sum(needs)) + first_page)
    table = np.zeros((max(span.slot for span in spans) + 1, max(needs) + 1), np.int32)
    for span, need in zip(spans, needs, strict=True):
        table[span.slot, :need] = [next(free) for _ in range(need)]
    tokens, seqs, tiles = Shape.of(spans)
    shape = Shape(tokens + padding, seqs + padding, tiles and tiles + padding)
    packed = torch.from_numpy(pack(spans, table, page_size, shape)).to(DEVICE)
    longest = max(span.start + span.count for span in spans)
    layout = Layout.view(packed, shape, torch.from_numpy(table).to(DEVICE), page_size, longest, tuple(spans))
    return layout, sum(needs) + first_page


def fp8_weight(*shape):
    """An FP8 matrix, or a stack of them, whose scales differ enough that a wrong one shows."""
    *stack, n, k = shape
    scales = (torch.rand(*stack, n // 128, k // 128, device=DEVICE) + 0.25) / (32 * k**0.5)
    return Matrix(torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).mul_(32).to(FP8), scales)


def mx_weight(*shape):
    *rows, k = shape
    least = 120 - k.bit_length() // 2
    exponents = torch.randint(least, least + 4, (math.prod(rows), k // 32), dtype=torch.uint8, device=DEVICE)
    codes = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).mul_(32).to(FP8)
    return Matrix(codes, pack_exponents(exponents).unflatten(0, rows))


def random_weight(*shape, kind):
    """8 is block FP8, m is MXFP8 and b is bf16."""
    if kind == "b":
        return Matrix(randn(*shape, std=shape[-1] ** -0.5))
    return {"8": fp8_weight, "m": mx_weight}[kind](*shape)
