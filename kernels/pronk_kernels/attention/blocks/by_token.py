"""Attention for a few tokens. A program takes one token's heads that share a KV head, over a split of their blocks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.merge import merge_splits
from pronk_kernels.gemm.fp8 import FP8
from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit, multiprocessors, prefetch

CFG = {"splits": 0, "step": 128, "warps": 4, "stages": 3, "table": 1, "partial": torch.float32}


def attend_by_token(q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout, scale: float, out: Tensor) -> None:
    """`block_attention` into `out`, with `scale` in log2 units."""
    (tokens, heads, dim), (_, kv_heads, top), table = q.shape, blocks.shape, layout.page_table
    room = max(1, 2 * multiprocessors(q.device) // (tokens * kv_heads))
    splits = CFG["splits"] or min(top, 1 << room.bit_length() - 1)
    partial = q.new_empty(tokens, splits, heads, dim, dtype=CFG["partial"]) if splits > 1 else out
    lse = q.new_empty(tokens, splits, heads, dtype=torch.float32) if splits > 1 else None
    group = heads // kv_heads
    _attend_by_token[(splits, kv_heads, tokens)](
        *(q, q.stride(0), kv.view(torch.int16) if kv.dtype == FP8 else kv, blocks, partial, lse, scale),
        *(layout.positions, layout.token_slots, table, table.stride(0)),
        *(kv_heads, group, max(16, triton.next_power_of_2(group)), dim, layout.page_size, top, splits),
        min(CFG["step"], layout.page_size),
        CFG["table"],
        num_warps=CFG["warps"],
        num_stages=CFG["stages"],
        launch_pdl=True,
    )
    if lse is not None:
        merge_splits(partial, lse, out)


@jit()
def _widen(pairs: tl.tensor) -> Any:
    """The even and the odd E4M3 codes, in float16. Shared memory transposes 16 bits at a time, but not 8."""
    even, odd = pairs.to(tl.int8), (pairs >> 8).to(tl.int8)
    return even.to(tl.float8e4nv, bitcast=True).to(tl.float16), odd.to(tl.float8e4nv, bitcast=True).to(tl.float16)


@jit("table_stride")
def _attend_by_token(
    q: tl.tensor,
    q_stride: tl.tensor,
    kv: tl.tensor,
    blocks: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    SPLITS: tl.constexpr,
    STEP: tl.constexpr,
    TABLE: tl.constexpr,
) -> None:
    PAIRED: tl.constexpr = kv.dtype.element_ty == tl.int16
    WIDTH: tl.constexpr = DIM // 2 if PAIRED else DIM
    ROW: tl.constexpr = 2 * KV_HEADS * WIDTH
    STEPS: tl.constexpr = TOP * BLOCK // STEP // SPLITS
    split, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    position = tl.load(positions + token)
    pages = page_table + tl.load(token_slots + token).to(tl.int64) * table_stride
    if TABLE:
        prefetch(pages + tl.minimum(tl.arange(0, 128) * 32, position // BLOCK))
    follow()
    # Each step's first row and how many it sees, all looked up at once: the loop then waits for keys alone.
    step = tl.arange(0, STEPS)
    place = (split * STEPS + step) * STEP
    block = tl.load(blocks + (token * KV_HEADS + head) * TOP + place // BLOCK)
    member, column, key = tl.arange(0, MEMBERS), tl.arange(0, WIDTH), tl.arange(0, STEP)
    live = member[:, None] < GROUP
    query = tl.load(q + token * q_stride + (head * GROUP + member[:, None]) * DIM + tl.arange(0, DIM), live, 0.0)
    firsts = tl.load(pages + block, block >= 0, 0) * BLOCK + place % BLOCK
    counts = tl.where(block >= 0, position + 1 - block * BLOCK - place % BLOCK, 0)
    if PAIRED:
        query, odd_query = tl.split(query.to(tl.float16).reshape(MEMBERS, WIDTH, 2))
    elements = key[:, None] * ROW + head * WIDTH + column
    peak = tl.full((MEMBERS,), -1e30, tl.float32)  # finite, so that a step that sees nothing weighs 0 and not NaN
    masses = tl.zeros((MEMBERS, STEP), tl.float32)
    total, odd_total = tl.zeros((MEMBERS, WIDTH), tl.float32), tl.zeros((MEMBERS, WIDTH), tl.float32)
    for now in range(STEPS):
        rows = kv + tl.sum(tl.where(step == now, firsts, 0)).to(tl.int64) * ROW + elements
        seen = key < tl.sum(tl.where(step == now, counts, 0))
        keys, values = tl.load(rows, seen[:, None], 0), tl.load(rows + ROW // 2, seen[:, None], 0)
        if PAIRED:
            keys, odd_keys = _widen(keys.T)
            values, odd_values = _widen(values)
            scores = tl.dot(odd_query, odd_keys, tl.dot(query, keys))
        else:
            scores = tl.dot(query, keys.T)
        scores = tl.where(seen, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak)[:, None], tl.exp2(scores - new_peak[:, None])
        peak, masses = new_peak, masses * decay + weights
        total = tl.dot(weights.to(values.dtype), values, total * decay)
        if PAIRED:
            odd_total = tl.dot(weights.to(values.dtype), odd_values, odd_total * decay)
    if PAIRED:
        total = tl.join(total, odd_total).reshape(MEMBERS, DIM)
    mass, result = tl.sum(masses, 1), ((token * SPLITS + split) * KV_HEADS + head) * GROUP + member
    # The heaviest key weighs 1, so the bound only matters when there is none.
    tl.store(partial + result[:, None] * DIM + tl.arange(0, DIM), total * (1 / tl.maximum(mass, 0.5))[:, None], live)
    if lse is not None:
        tl.store(lse + result, peak + tl.log2(mass), member < GROUP)
