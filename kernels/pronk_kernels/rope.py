"""Rotary position embedding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit, op


def rope_reference(x: Tensor, table: Tensor, positions: Tensor) -> None:
    cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
    low, high = x.chunk(2, -1)
    turned = torch.addcmul(low * cos, high, sin, value=-1)
    high.copy_(torch.addcmul(high * cos, low, sin))
    low.copy_(turned)


@op(reference=rope_reference)
def rope(x: Tensor, table: Tensor, positions: Tensor) -> None:
    """Rotates `x` in place, pairing element i of a head with element i + dim / 2, as Llama does.

    x: [tokens, heads, dim], with any token and head strides. positions: [tokens].
    table: [max length, dim], float32, contiguous: dim / 2 cosines, then as many sines.
    """
    tokens, heads, dim = x.shape
    block = triton.next_power_of_2(dim // 2)
    block_heads = triton.cdiv(1024, block)
    grid = tokens, triton.cdiv(heads, block_heads)
    _rope[grid](x, table, positions, x.stride(0), x.stride(1), heads, dim // 2, block_heads, block)


@jit("positions")
def _rope(
    x: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    x += token * token_stride + heads * head_stride + pairs
    low = tl.load(x, inside).to(tl.float32)
    high = tl.load(x + HALF, inside).to(tl.float32)
    table += tl.load(positions + token).to(tl.int64) * 2 * HALF + pairs
    cos = tl.load(table, pairs < HALF)
    sin = tl.load(table + HALF, pairs < HALF)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites
    tl.store(x, low * cos - high * sin, inside)
    tl.store(x + HALF, high * cos + low * sin, inside)
