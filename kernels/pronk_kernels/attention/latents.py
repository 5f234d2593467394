"""MLA's cache of latents: values [pages, page_size, dim], and for FP8 a scale for each row, [pages, page_size].

A scale is a float32 that bf16 holds exactly, so that kernels can widen codes in bf16 arithmetic. That needs scales
under 256, and so values under 114,688. Latents are normalised, and stay far below it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.op import jit

ROWS = 8  # for each program that reads


def store_latents(x: Tensor, cache: Matrix, layout: Layout) -> None:
    """Writes `x` [tokens, dim] to its rows of `cache`. For references."""
    if cache.scales is not None:
        scales = x.float().abs().amax(1).clamp(min=1e-10) / 448
        scales = scales.bfloat16().float()
        cache.scales.view(-1)[layout.rows], x = scales, (x.float() / scales[:, None]).to(FP8)
    cache.values.flatten(0, 1).view(torch.uint8)[layout.rows] = x.view(torch.uint8)


def latents_at(cache: Matrix, rows: Tensor) -> Tensor:
    """Some rows of `cache`, in float32. For references."""
    values = cache.values.flatten(0, 1).view(torch.uint8)[rows].view(cache.values.dtype).float()
    return values if cache.scales is None else values * cache.scales.view(-1)[rows, None]


def read_latents(cache: Matrix, layout: Layout, seq: int, count: int) -> tuple[Tensor, Tensor]:
    """A sequence's first `count` rows in bf16, zero past its end; and each page's place among them, or -1."""
    (pages, page_size, dim), table = cache.values.shape, layout.page_table
    out, places = table.new_empty(count, dim, dtype=torch.bfloat16), table.new_full((pages,), -1)
    where = table, table.stride(0), layout.slots, layout.lengths, seq
    _read_latents[(triton.cdiv(count, ROWS),)](*cache, *where, out, places, count, page_size, dim, ROWS)
    return out, places


@jit()
def store_latent(latent: tl.tensor, values: tl.tensor, scales: tl.tensor, row: tl.tensor) -> None:
    DIM: tl.constexpr = latent.shape[0]
    wide = latent.to(tl.float32)
    if row != 0:  # padding would race for this row, and a simulated rank spreads what padding reads from it
        if scales is not None:
            scale = (tl.maximum(tl.max(tl.abs(wide)), 1e-10) / 448).to(tl.bfloat16).to(tl.float32)
            tl.store(scales + row, scale)
            wide /= scale
        tl.store(values + row.to(tl.int64) * DIM + tl.arange(0, DIM), wide)


@jit("stride", "seq", "count")
def _read_latents(
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    seq: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place, length = tl.program_id(0) * ROWS // PAGE_SIZE, tl.load(lengths + seq)
    page = tl.load(table + tl.load(slots + seq) * stride + place, place * PAGE_SIZE < length, 0)
    tl.store(places + page, place, place * PAGE_SIZE < length)
    position, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)
    row = page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE
    latents = tl.load(values + row * DIM + channel).to(tl.float32)
    if scales is not None:
        latents *= tl.load(scales + row)
    tl.store(out + position * DIM + channel, tl.where(position < length, latents, 0.0), position < count)
