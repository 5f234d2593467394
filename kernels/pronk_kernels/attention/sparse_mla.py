"""Multi-head latent attention over selected pools, absorbed: one latent row is every head's key and value."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.merge import merge_splits
from pronk_kernels.layout import Layout
from pronk_kernels.op import jit, op

HEAD_BLOCK = 16
ROW_BLOCK = 64


def store_latents_reference(x: Tensor, cache: Tensor, layout: Layout) -> None:
    cache.flatten(0, 1)[layout.rows] = x


@op(reference=store_latents_reference)
def store_latents(x: Tensor, cache: Tensor, layout: Layout) -> None:
    """Writes contiguous `x` [tokens, dim] to its rows of `cache` [pages, page_size, dim]."""
    _store_latents[(x.shape[0],)](x, cache, layout.rows, x.shape[1], num_warps=1)


def sparse_mla_reference(q: Tensor, cache: Tensor, pools: Tensor, pool: int, layout: Layout, scale: float) -> Tensor:
    out = torch.zeros_like(q)
    by_pool = cache.view(-1, pool, cache.shape[-1])
    for tokens, span in layout.sequences():
        for token, position in enumerate(range(span.start, span.start + span.count), tokens.start):
            rows = by_pool[pools[token][pools[token] >= 0]].flatten(0, 1).float()
            rows = rows[: len(rows) - -(position + 1) % pool]
            out[token] = (q[token].float() @ rows.T * scale).softmax(-1) @ rows
    return out


@op(reference=sparse_mla_reference)
def sparse_mla(q: Tensor, cache: Tensor, pools: Tensor, pool: int, layout: Layout, scale: float) -> Tensor:
    """Attention of each token over the rows of its pools, up to itself.

    q: [tokens, heads, dim], contiguous. cache: [pages, page_size, dim]. pools: from `select_pools`, each standing
    for `pool` adjacent rows. `dim` is a power of two. Returns [tokens, heads, dim].
    """
    tokens, heads, dim = q.shape
    budget = pools.shape[1] - 1
    head_blocks = triton.cdiv(heads, HEAD_BLOCK)
    row_blocks = triton.cdiv((budget + 1) * pool - 1, ROW_BLOCK)
    # A decode batch has too few tokens to fill the GPU, so its rows are split as well.
    span = triton.cdiv(row_blocks, max(1, 132 // (tokens * head_blocks)))
    splits = triton.cdiv(row_blocks, span)
    out = torch.empty_like(q)
    partial, lse = out, None
    if splits > 1:
        partial = q.new_empty(tokens, splits, heads, dim, dtype=torch.float32)
        lse = partial.new_empty(tokens, splits, heads)
    _attend[(tokens, splits, head_blocks)](
        q,
        cache,
        pools,
        layout.positions,
        partial,
        lse,
        scale * math.log2(math.e),
        span,
        budget,
        pool,
        heads,
        dim,
        HEAD_BLOCK,
        ROW_BLOCK,
        # With a program for each SM, deep prefetching hides the gather. With more, a second program does it better.
        num_stages=5 if splits > 1 else 2,
    )
    if lse is not None:
        merge_splits(partial, lse, out)
    return out


@jit()
def _store_latents(x: tl.tensor, cache: tl.tensor, rows: tl.tensor, DIM: tl.constexpr) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    tl.store(cache + tl.load(rows + token).to(tl.int64) * DIM + channel, tl.load(x + token * DIM + channel))


@jit("span")
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    pools: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    span: tl.tensor,
    BUDGET: tl.constexpr,
    POOL: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel = tl.program_id(2) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, DIM)
    length = tl.load(positions + token) + 1
    end = tl.minimum(tl.minimum(length // POOL, BUDGET) * POOL + length % POOL, (split + 1) * span * ROW_BLOCK)
    pools += token * (BUDGET + 1)
    query = tl.load(q + (token * HEADS + head[:, None]) * DIM + channel[None, :], head[:, None] < HEADS, 0.0)
    top = tl.full((HEAD_BLOCK,), -float("inf"), tl.float32)
    mass = tl.zeros((HEAD_BLOCK, ROW_BLOCK), tl.float32)
    total = tl.zeros((HEAD_BLOCK, DIM), tl.float32)
    for start in range(split * span * ROW_BLOCK, end, ROW_BLOCK):
        entry = start + tl.arange(0, ROW_BLOCK)
        # Past the end, read the last row again: what follows it in the cache may be NaN.
        safe = tl.minimum(entry, end - 1).to(tl.uint32)
        row = tl.load(pools + safe // POOL) * POOL + safe % POOL
        latents = tl.load(cache + row.to(tl.int64)[:, None] * DIM + channel[None, :])
        score = tl.where(entry[None, :] < end, tl.dot(query, latents.T) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, fade = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        total = tl.dot(weight.to(latents.dtype), latents, total * fade)
        mass, top = mass * fade + weight, new_top
    norm = tl.sum(mass, 1)
    place = (token * tl.num_programs(1) + split) * HEADS + head
    tl.store(out + place[:, None] * DIM + channel[None, :], total / norm[:, None], (head < HEADS)[:, None])
    if lse is not None:
        tl.store(lse + place, top + tl.log2(norm), head < HEADS)
