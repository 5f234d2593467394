"""Scores the cached pools for each token, and selects the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.top_pools import sieved, top_pools
from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit, multiprocessors, op

SCRATCH = 1 << 27  # words held at once, however long the context: 512 MiB


def drops_pools(layout: Layout, pool: int, budget: int) -> bool:
    """Whether any token may have more complete pools than the budget."""
    return layout.max_length // pool > budget


def select_pools_reference(
    q: Tensor, weights: Tensor, cache: Tensor, budget: int, layout: Layout, first: int = 0
) -> Tensor:
    per_page = cache.shape[1]
    pool = layout.page_size // per_page
    out = q.new_full((len(layout.positions), budget + 1), -1, dtype=torch.int32)
    for tokens, span in layout.sequences():
        addresses = (layout.pages(span)[:, None] * per_page + torch.arange(per_page, device=q.device)).flatten()
        keys = cache.flatten(0, 1)[addresses].float()
        for token in range(max(tokens.start, first), min(tokens.stop, first + len(q))):
            complete, unfinished = divmod(span.start + token - tokens.start + 1, pool)
            scores = weights[token - first].float() @ (q[token - first].float() @ keys[:complete].T).relu()
            best = scores.argsort(descending=True, stable=True)[:budget].sort().values
            out[token, : len(best)] = addresses[best]
            if unfinished:
                out[token, len(best)] = addresses[complete]
    return out[first : first + len(q)]


@op(reference=select_pools_reference)
def select_pools(q: Tensor, weights: Tensor, cache: Tensor, budget: int, layout: Layout, first: int = 0) -> Tensor:
    """Each token's `budget` best complete pools by sum over heads of weight x relu(q . key). Earlier ones win ties.

    q: [tokens, heads, dim], contiguous. weights: [tokens, heads]. Both are for the batch's tokens from `first` on, and
    matter only if `drops_pools`. cache: [pages, pools a page, dim].
    Returns [tokens, budget + 1] int32: cache rows (page x pools a page + offset) of the chosen pools in sequence
    order, then of the token's own pool if that is unfinished, then -1.
    """
    tokens, heads, dim = q.shape
    per_page, table = cache.shape[1], layout.page_table
    pool = layout.page_size // per_page
    width = triton.cdiv(layout.max_length, pool * 16) * 16
    slab = max(1, min(tokens, SCRATCH // (width + sieved(budget))))
    scores = q.new_empty(slab, width, dtype=torch.float32)
    out = q.new_empty(tokens, budget + 1, dtype=torch.int32)
    head_block = max(16, triton.next_power_of_2(heads))
    # A prompt's neighbouring tokens share their keys, and fill an MMA's width together.
    group, block = (max(1, 256 // head_block), 64) if layout.tiles else (1, 128)
    for done in range(0, tokens, slab):
        count = min(slab, tokens - done)
        where = (scores, width, first + done, layout.positions, layout.token_slots, table, table.stride(0))
        if drops_pools(layout, pool, budget):
            groups = triton.cdiv(count, group)
            splits = min(
                triton.cdiv((8 if layout.tiles else 4) * multiprocessors(q.device), groups), triton.cdiv(width, block)
            )
            _score[(groups, splits)](
                *(*where, q[done:], weights[done:], weights.stride(0), cache, count),
                *(pool, per_page, budget, heads, head_block, dim, group, block),
                launch_pdl=True,
            )
        top_pools(where, out[done : done + count], pool, per_page)
    return out


@jit("first", "table_stride", "count")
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
    count: tl.tensor,
    POOL: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    token = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    complete = (tl.load(positions + first + token, token < count, 0) + 1) // POOL
    complete = tl.where(complete > BUDGET, complete, 0)
    if tl.max(complete) <= tl.program_id(1) * BLOCK:
        return
    slots = tl.load(token_slots + first + token, token < count, 0)
    lane, channel = tl.arange(0, GROUP * HEAD_BLOCK)[None, :], tl.arange(0, DIM)
    owner, head = (tl.program_id(0) * GROUP + lane // HEAD_BLOCK).to(tl.int64), lane % HEAD_BLOCK
    real = (owner < count) & (head < HEADS)
    query = tl.load(q + (owner * HEADS + head) * DIM + channel[:, None], real, 0.0)
    weight = tl.load(weights + owner * weight_stride + head, real, 0.0).to(tl.float32)
    while tl.max(complete) > 0:  # once for each sequence among the tokens
        slot = tl.max(tl.where(complete > 0, slots, 0))
        wanted = tl.where(slots == slot, complete, 0)
        end = tl.max(wanted)
        for start in range(tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
            pool = start + tl.arange(0, BLOCK)[:, None]
            page = tl.load(table + slot * table_stride + pool // PER_PAGE, pool < end, 0).to(tl.int64)
            keys = tl.load(cache + (page * PER_PAGE + pool % PER_PAGE) * DIM + channel)
            by_head = tl.maximum(tl.dot(keys, query), 0.0) * weight
            score = tl.sum(tl.reshape(by_head, (BLOCK, GROUP, HEAD_BLOCK)), 2)
            tl.store(scores + token[None, :] * width + pool, score, pool < wanted[None, :])
        complete -= wanted
