"""Scores the cached pools for each token, and selects the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout
from pronk_kernels.op import jit, op

SCRATCH = 1 << 27  # scores held at once, however long the context: 512 MiB


def select_pools_reference(q: Tensor, weights: Tensor, cache: Tensor, budget: int, layout: Layout) -> Tensor:
    per_page = cache.shape[1]
    pool = layout.page_size // per_page
    out = q.new_full((q.shape[0], budget + 1), -1, dtype=torch.int32)
    for tokens, span in layout.sequences():
        addresses = (layout.pages(span)[:, None] * per_page + torch.arange(per_page, device=q.device)).flatten()
        keys = cache.flatten(0, 1)[addresses].float()
        for token, position in enumerate(range(span.start, span.start + span.count), tokens.start):
            complete, unfinished = divmod(position + 1, pool)
            scores = weights[token].float() @ (q[token].float() @ keys[:complete].T).relu()
            best = scores.argsort(descending=True, stable=True)[:budget].sort().values
            out[token, : len(best)] = addresses[best]
            if unfinished:
                out[token, len(best)] = addresses[complete]
    return out


@op(reference=select_pools_reference)
def select_pools(q: Tensor, weights: Tensor, cache: Tensor, budget: int, layout: Layout) -> Tensor:
    """Each token's `budget` best complete pools by sum over heads of weight x relu(q . key). Earlier ones win ties.

    q: [tokens, heads, dim], contiguous. weights: [tokens, heads]. cache: [pages, pools a page, dim].
    Returns [tokens, budget + 1] int32: cache rows (page x pools a page + offset) of the chosen pools in sequence
    order, then of the token's own pool if that is unfinished, then -1.
    """
    tokens, heads, dim = q.shape
    per_page = cache.shape[1]
    pool = layout.page_size // per_page
    width = triton.cdiv(layout.max_length, pool * 16) * 16
    slab = min(tokens, max(1, SCRATCH // width))
    scores = q.new_empty(slab, width, dtype=torch.float32)
    out = q.new_empty(tokens, budget + 1, dtype=torch.int32)
    splits = min(triton.cdiv(512, slab), triton.cdiv(width, 128))
    head_block = max(16, triton.next_power_of_2(heads))
    table = layout.page_table
    for first in range(0, tokens, slab):
        count = min(slab, tokens - first)
        where = (scores, width, first, layout.positions, layout.token_slots, table, table.stride(0))
        sizes = (pool, per_page, budget)
        _score[(count, splits)](*where, q, weights, weights.stride(0), cache, *sizes, heads, head_block, dim, 128)
        _select[(count,)](*where, out, *sizes, triton.next_power_of_2(budget + 1), 2048, num_warps=8)
    return out


@jit("first", "table_stride")
def _score(
    scores: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    cache: tl.tensor,
    POOL: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (first + tl.program_id(0)).to(tl.int64)
    complete = (tl.load(positions + token) + 1) // POOL
    if complete <= BUDGET:
        return
    table += tl.load(token_slots + token) * table_stride
    head, channel = tl.arange(0, HEAD_BLOCK)[None, :], tl.arange(0, DIM)
    query = tl.load(q + (token * HEADS + head) * DIM + channel[:, None], head < HEADS, 0.0)
    weight = tl.load(weights + token * weight_stride + head, head < HEADS, 0.0).to(tl.float32)
    for start in range(tl.program_id(1) * BLOCK, complete, tl.num_programs(1) * BLOCK):
        pool = start + tl.arange(0, BLOCK)
        page = tl.load(table + pool // PER_PAGE, pool < complete, 0).to(tl.int64)
        keys = tl.load(cache + (page * PER_PAGE + pool % PER_PAGE)[:, None] * DIM + channel)
        score = tl.sum(tl.maximum(tl.dot(keys, query), 0.0) * weight, 1)
        tl.store(scores + tl.program_id(0) * width + pool, score, pool < complete)


@jit()
def _ranks(scores: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Loads floats as int32s in the same order. The rest get the lowest."""
    bits = tl.load(scores.to(tl.pointer_type(tl.int32)), wanted, -1)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@jit("first", "table_stride")
def _select(
    scores: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    out: tl.tensor,
    POOL: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BUDGET: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (first + tl.program_id(0)).to(tl.int64)
    length = tl.load(positions + token) + 1
    complete = length // POOL
    scores += tl.program_id(0) * width
    table += tl.load(token_slots + token) * table_stride
    out += token * (BUDGET + 1)
    lane = tl.arange(0, BLOCK)

    # Bisect, a bit at a time, for the highest bar that BUDGET scores reach. Stop if exactly that many do.
    bar = tl.full((), -(2**31), tl.int64)
    bit = tl.full((), 2**31, tl.int64)
    reaching, above = complete, 0
    while (reaching > BUDGET) & (bit > 0):
        trial = (bar + bit).to(tl.int32)
        votes = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, complete, BLOCK):
            votes += (_ranks(scores + start + lane, start + lane < complete) >= trial).to(tl.int32)
        count = tl.sum(votes)
        if count >= BUDGET:
            bar, reaching = bar + bit, count
        else:
            above = count
        bit >>= 1

    # Within the budget nothing was scored, and every pool ties with the lowest bar.
    taken, ties = 0, 0
    for start in range(0, complete, BLOCK):
        pool = start + lane
        rank = _ranks(scores + pool, (pool < complete) & (complete > BUDGET))
        tie = ((rank == bar.to(tl.int32)) & (pool < complete)).to(tl.int32)
        take = (rank > bar.to(tl.int32)) | ((tie > 0) & (ties + tl.cumsum(tie, 0) <= BUDGET - above))
        row = tl.load(table + pool // PER_PAGE, take, 0) * PER_PAGE + pool % PER_PAGE
        tl.store(out + taken + tl.cumsum(take.to(tl.int32), 0) - 1, row, take)
        taken += tl.sum(take.to(tl.int32))
        ties += tl.sum(tie)
    unfinished = length % POOL != 0
    own = tl.load(table + complete // PER_PAGE, unfinished, 0) * PER_PAGE + complete % PER_PAGE
    rest = taken + tl.arange(0, OUT_BLOCK)
    tl.store(out + rest, tl.where((rest == taken) & unfinished, own, -1), rest <= BUDGET)
