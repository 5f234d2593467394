"""All that lies between an attention layer's projection and its attention, where each head has a norm."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import narrowed
from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit, op
from pronk_kernels.rope import rope_reference


def prepare_heads_reference(
    x: Tensor, gains: Tensor, eps: float, rotations: Tensor, kv: Tensor, index_keys: Tensor | None, layout: Layout
) -> None:
    normed = F.rms_norm(x[:, : len(gains)].float(), x.shape[2:], eps=eps) * gains
    rope_reference(normed[..., : rotations.shape[1]], rotations, layout.positions)
    heads, first_key = torch.cat([normed, x[:, len(gains) :]], 1), x.shape[1] - kv.shape[2]
    x[:, :first_key] = heads[:, :first_key]
    for cache, rows in (kv, heads[:, first_key:]), (index_keys, heads[:, first_key - 1]):
        if cache is not None:
            cache.flatten(0, 1).view(torch.uint8)[layout.rows] = narrowed(rows, cache.dtype).view(torch.uint8)


@op(reference=prepare_heads_reference)
def prepare_heads(
    x: Tensor, gains: Tensor, eps: float, rotations: Tensor, kv: Tensor, index_keys: Tensor | None, layout: Layout
) -> None:
    """Norms and rotates all heads but the values. Queries stay in `x`, and the rest go to their caches.

    x: [tokens, heads, dim], with any token stride: queries, an index key if there are `index_keys`, keys, values.
    gains: [heads but the values, dim], float32. dim is a power of two.
    rotations: [max length, rotated], float32: cosines, then sines. A head's element i < rotated / 2 pairs with
        element i + rotated / 2, and those from `rotated` on do not turn.
    kv: [pages, page size, 2 * kv heads, dim]. index_keys: [pages, page size, dim]. FP8 ones have no scales.
    """
    tokens, heads, dim = x.shape
    sizes = heads, kv.shape[2] // 2, dim, rotations.shape[1] // 2, 8
    _prepare_heads[(tokens, triton.cdiv(heads, 8))](
        x, x.stride(0), gains, eps, rotations, kv, index_keys, layout.positions, layout.rows, *sizes, launch_pdl=True
    )


@jit()
def _prepare_heads(
    x: tl.tensor,
    stride: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    rotations: tl.tensor,
    kv: tl.tensor,
    index_keys: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    FIRST_KEY: tl.constexpr = HEADS - 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head, own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    low, turns, normed = own < HALF, own < 2 * HALF, head < HEADS - KV_HEADS
    # Written so that the compiler sees runs of neighbours, and loads them as vectors.
    other, pair = own + tl.where(low, HALF, -HALF), own - tl.where(low, 0, HALF)
    row = tl.load(rows + token).to(tl.int64)
    rotations += tl.load(positions + token).to(tl.int64) * 2 * HALF + pair
    cos = tl.load(rotations, turns, 1.0) * tl.load(gains + head * DIM + own, normed, 0.0)
    sin = tl.load(rotations + HALF, turns, 0.0) * tl.load(gains + head * DIM + other, normed & turns, 0.0)
    follow()
    x += token * stride + head * DIM
    values = tl.load(x + own, head < HEADS, 0.0).to(tl.float32)
    others = tl.load(x + other, normed & turns, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
    values = tl.where(normed, (values * cos + others * tl.where(low, -sin, sin)) * scale, values)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites
    tl.store(x + own, values, head < FIRST_KEY)
    tl.store(kv + (row * 2 * KV_HEADS + head - FIRST_KEY) * DIM + own, values, (head >= FIRST_KEY) & (head < HEADS))
    if index_keys is not None:
        tl.store(index_keys + (row + head * 0) * DIM + own, values, head == FIRST_KEY - 1)
