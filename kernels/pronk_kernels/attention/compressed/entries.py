"""A cache of entries: values [pages, entries a page, dim]. An entry lies in the page of its last token.

A *packed* cache has uint8 values [..., dim + rotary], and a power of two for each entry that scales its FP8 codes.
The rotary channels follow those in bf16.
"""

import torch
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.op import jit


def store_entries(x: Tensor, cache: Matrix, rows: Tensor, rotary: int) -> None:
    """Writes float32 `x` [entries, dim] to its `rows` of `cache`. For references."""
    if cache.scales is not None:
        scales = (x[:, :-rotary].abs().amax(1).clamp(min=1e-10) / 448).log2().ceil().exp2()
        cache.scales.view(-1)[rows] = scales
        parts = (x[:, :-rotary] / scales[:, None]).to(FP8), x[:, -rotary:].bfloat16()
        x = torch.cat([part.view(torch.uint8) for part in parts], 1)
    cache.values.flatten(0, 1)[rows] = x.to(cache.values.dtype)


def entries_at(cache: Matrix, rows: Tensor, dim: int) -> Tensor:
    """Some `rows` of `cache`, in float32. For references."""
    values = cache.values.flatten(0, 1)[rows]
    if cache.scales is None:
        return values.float()
    codes, turned = values.tensor_split([2 * dim - values.shape[-1]], -1)
    return torch.cat([codes.view(FP8).float() * cache.scales.view(-1)[rows, None], turned.view(torch.bfloat16)], -1)


@jit()
def store_entry(x: tl.tensor, values: tl.tensor, scales: tl.tensor, row: tl.tensor, ROTARY: tl.constexpr) -> None:
    """`store_entries` for one, at int64 `row`."""
    DIM: tl.constexpr = x.shape[0]
    channel = tl.arange(0, DIM)
    if scales is None:
        tl.store(values + row * DIM + channel, x)
    else:
        values += row * (DIM + ROTARY)
        turned = channel - (DIM - ROTARY)
        least = tl.maximum(tl.max(tl.where(turned < 0, tl.abs(x), 0.0)), 1e-10) / 448
        scale = (least.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(scales + row, scale)
        tl.store(values + channel, (x / scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True), turned < 0)
        tl.store((values + (DIM - ROTARY)).to(tl.pointer_type(tl.bfloat16)) + turned, x, turned >= 0)
