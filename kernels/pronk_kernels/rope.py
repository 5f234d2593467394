"""Rotary position embedding."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit, op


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


def turned_pairs(x: Tensor, table: Tensor, positions: Tensor, sign: int = 1) -> Tensor:
    """Float32 x [tokens, heads, dim], with the adjacent pairs of its last channels turned. For references."""
    cos, sin = table[positions, None].chunk(2, -1)
    still, turning = x.tensor_split([-table.shape[1]], -1)
    even, odd, sin = turning[..., ::2], turning[..., 1::2], sign * sin
    return torch.cat([still, torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)], -1)


def norm_rope_reference(x: Tensor, gain: Tensor | None, eps: float | None, table: Tensor, positions: Tensor) -> None:
    wide = (
        x.float() if eps is None else F.rms_norm(x.float(), x.shape[-1:], None if gain is None else gain.float(), eps)
    )
    x.copy_(turned_pairs(wide, table, positions))


@op(reference=norm_rope_reference)
def norm_rope(x: Tensor, gain: Tensor | None, eps: float | None, table: Tensor, positions: Tensor) -> None:
    """In place: an RMSNorm of each head, if there is an `eps`; then turns its last channels in pairs, as DeepSeek does.

    x: [tokens, heads, dim], with any token stride; `dim` is a power of two. table: as in `rope`, as wide as what turns.
    """
    tokens, heads, dim = x.shape
    block = min(triton.next_power_of_2(heads), triton.cdiv(4096, dim))
    sizes = heads, dim, table.shape[1], block
    _norm_rope[(tokens, triton.cdiv(heads, block))](
        x, x.stride(0), gain, eps, table, positions, *sizes, launch_pdl=True
    )


@jit("positions")
def _norm_rope(
    x: tl.tensor,
    stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    x += token * stride + head * DIM + channel
    wide = tl.load(x, head < HEADS, 0.0).to(tl.float32)
    if eps is not None:
        wide *= tl.rsqrt(tl.sum(wide * wide, 1) / DIM + eps)[:, None]
    if gain is not None:
        wide *= tl.load(gain + channel).to(tl.float32)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites
    tl.store(x, turn_pairs(wide, table, tl.load(positions + token), 1.0, ROTARY), head < HEADS)


@jit()
def turn_pairs(x: tl.tensor, table: tl.tensor, position: tl.tensor, sign: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    """`turned_pairs` for one token's [heads, dim]."""
    ROWS: tl.constexpr = x.shape[0]
    PAIRS: tl.constexpr = x.shape[1] // 2
    pair = tl.arange(0, PAIRS)[None, :] - (PAIRS - ROTARY // 2)
    table += position.to(tl.int64) * ROTARY + pair
    cos, sin = tl.load(table, pair >= 0, 1.0), tl.load(table + ROTARY // 2, pair >= 0, 0.0) * sign
    even, odd = tl.split(x.reshape(ROWS, PAIRS, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(ROWS, 2 * PAIRS)
