"""Random inputs, and how a graph rotates over them. Never zeros: they draw less power, so they run faster."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench.case import Work
from pronk_kernels.gemm import fp4
from pronk_kernels.gemm.fp8 import FP8, Matrix, dequantize
from pronk_kernels.gemm.mx import GROUP, pack_exponents
from pronk_kernels.layout import Layout, Shape, Span, pack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_CALLS = 32
PAGE = 128  # as in the engine
CODE_STD = 96  # a checkpoint's codes fill their range, up to 448
FP4_STD = 3  # of evenly drawn codes
EVICTING_BYTES = 4 * 60 * 2**20  # several times the largest L2 of a Hopper card


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=std)


def fp8_randn(*shape: int, std: float = 1.0) -> Tensor:
    codes = torch.empty(shape, dtype=FP8, device=DEVICE)
    for part in codes.view(-1).split(2**27):
        part.copy_(randn(len(part), std=std).clamp_(-448, 448))
    return codes


def fp8_weight(*shape: int) -> Matrix:
    """An FP8 matrix, or a stack of them, that keeps its input's magnitude. A wrong scale shows in the output."""
    *stack, n, k = shape
    codes = fp8_randn(*shape, std=CODE_STD)
    return Matrix(codes, (torch.rand(*stack, n // 128, k // 128, device=DEVICE) + 0.5) / (CODE_STD * k**0.5))


def mx_weight(*shape: int) -> Matrix:
    """The same in MXFP8. Each group has one of three exponents."""
    *rows, k = shape
    middle = 127 - round(math.log2(CODE_STD * k**0.5))
    exponents = torch.randint(middle - 1, middle + 2, (math.prod(rows), k // GROUP), dtype=torch.uint8, device=DEVICE)
    return Matrix(fp8_randn(*shape, std=CODE_STD), pack_exponents(exponents).unflatten(0, rows))


def fp4_weight(experts: int, n: int, k: int) -> Matrix:
    """The same in FP4, for a stack."""
    middle = 127 - round(math.log2(FP4_STD * k**0.5))
    codes = torch.randint(256, (experts * n, k // 2), dtype=torch.uint8, device=DEVICE)
    exponents = torch.randint(middle - 1, middle + 2, (experts * n, k // GROUP), dtype=torch.uint8, device=DEVICE)
    return Matrix(*(each.unflatten(0, (experts, n)) for each in fp4.pack(codes, exponents)))


def as_block_fp8(weight: Matrix) -> Matrix:
    """Exactly the values of an `fp4_weight`."""
    assert weight.scales is not None
    (experts, n, _), k = weight.values.shape, weight.k
    codes = torch.empty(experts, n, k, dtype=FP8, device=DEVICE)
    scales = torch.empty(experts, n // 128, k // 128, device=DEVICE)
    tensors = codes, scales, weight.values, weight.scales
    for part, part_scales, *packed in zip(*(each.split(8) for each in tensors), strict=True):
        values = dequantize(Matrix(*packed))
        scale = values.max() / 384  # a power of two, since the largest code is 6
        part.copy_(values / scale)
        part_scales.fill_(scale)
    return Matrix(codes, scales)


def require_blocks(**widths: int) -> None:
    for name, width in widths.items():
        if width % 128:
            raise ValueError(f"--{name} must be a multiple of 128 for FP8 block scales, not {width}")


def count_calls(work: Work, most: int) -> int:
    """How many calls make a graph last about 500 µs, beside which its launch is lost in the noise."""
    seconds = max(work.bytes / 4e12, work.flops / 1.5e15)
    return max(1, min(most, int(500e-6 / seconds)))


def count_copies(calls: int, bytes_read: float) -> int:
    """How many copies of what one call reads must take turns, for each to have left L2 when its turn comes again."""
    return 1 if bytes_read >= EVICTING_BYTES else min(calls, 1 + math.ceil(EVICTING_BYTES / bytes_read))


def rotate(weight: Matrix, calls: int, bytes_read: float) -> list[Matrix]:
    """`weight` for each call, as copies that take turns. `bytes_read` counts the weights that one call reads."""
    count = count_copies(calls, bytes_read)
    values, scales = weight
    copies = [weight, *(Matrix(values.clone(), None if scales is None else scales.clone()) for _ in range(count - 1))]
    return [copies[call % count] for call in range(calls)]


def lay_out(spans: Sequence[Span], table: Tensor | None = None) -> tuple[Layout, int]:
    """A batch in slots from 1 on, and how many pages its cache needs. Without `table`, pages are dealt at random."""
    longest = max(span.start + span.count for span in spans)
    if table is None:
        dealt = 1 + torch.randperm(len(spans) * -(-longest // PAGE), dtype=torch.int32).view(len(spans), -1)
        table = torch.cat([torch.zeros_like(dealt[:1]), dealt]).to(DEVICE)
    shape = Shape.of(spans)
    packed = torch.from_numpy(pack(spans, table.cpu().numpy(), PAGE, shape)).to(DEVICE)
    return Layout.view(packed, shape, table, PAGE, longest, known=tuple(spans)), 1 + table[1:].numel()


def as_in_a_graph(layout: Layout, max_length: int) -> Layout:
    """The same batch as the engine's graphs see it: the host knows only the model's limit, which sizes the table."""
    max_length = max(max_length, layout.max_length)
    table = F.pad(layout.page_table, (0, -(-max_length // PAGE) - layout.page_table.shape[1]))
    return replace(layout, page_table=table, max_length=max_length, known=())
