"""Writes the indexer's cache: the keys of each few adjacent tokens, pooled into one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout, span_of
from pronk_kernels.op import follow, jit


class Pooling(NamedTuple):
    norm_weight: Tensor  # [dim], of the LayerNorm on each key
    norm_bias: Tensor  # [dim]
    place_bias: Tensor  # [pool, dim], added to the gates by place in the pool
    eps: float


def pool_keys(x: Tensor, pooling: Pooling, tails: Tensor, cache: Tensor, layout: Layout) -> None:
    """Caches each pool that this batch completes: its normalised keys, weighed by a softmax of its gates by channel.

    x: [tokens, 2 * dim], a key and then a gate. cache: [pages, page_size / pool, dim]. tails: [slots, ring, 2 * dim],
    each sequence's last rows, by position modulo `ring`. With a ring of pool + n rows, the next batch may begin again
    at any of the last n + 1 tokens. All three sizes are powers of two. Mutates `tails` and `cache`.
    A page boundary ends a pool, so a snapshot needs nothing from here.
    """
    (pool, dim), ring = pooling.place_bias.shape, tails.shape[1]
    for tokens, span in layout.sequences():
        held = span.start % pool
        places = torch.arange(span.start - held, span.start + span.count, device=x.device) % ring
        rows = torch.cat([tails[span.slot, places[:held]], x[tokens]])
        tails[span.slot, places[-ring:]] = rows[-ring:]
        keys, gates = rows[: len(rows) // pool * pool].float().view(-1, pool, 2 * dim).chunk(2, -1)
        keys = F.layer_norm(keys, [dim], pooling.norm_weight.float(), pooling.norm_bias.float(), pooling.eps)
        pooled = ((gates + pooling.place_bias).softmax(1) * keys).sum(1)
        cache.view(-1, dim)[layout.rows[tokens][pool - 1 - held :: pool] // pool] = pooled.to(cache.dtype)


@jit()
def pool_program(
    program: tl.tensor,
    tokens: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    pooling: Pooling,
    cache: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    POOL: tl.constexpr,
    DIM: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """`pool_keys`, by a program for each token and then one for each sequence.

    A token's takes the pool that it closes, if all of that is in the batch. A sequence's takes the pool that its tail
    began, and only then overwrites the tail.
    """
    start, end, shift = span_of(tl.maximum(program - tokens, 0), starts, lengths)
    if program < tokens:
        slot, start = tl.load(token_slots + program), tl.load(positions + program) - (POOL - 1)
        shift = program - (POOL - 1) - start
        due = (start & POOL - 1 == 0) & (tl.load(token_slots + program - (POOL - 1), program >= POOL - 1, -1) == slot)
    else:
        slot, due = tl.load(slots + program - tokens), (start % POOL != 0) & (start | POOL - 1 < end)
    tails += slot.to(tl.int64) * tail_stride
    place, channel = tl.arange(0, POOL)[:, None], tl.arange(0, DIM)[None, :]
    if due:
        row = tl.load(rows + shift + (start | POOL - 1)) // POOL
        gain, bias = tl.load(pooling.norm_weight + channel), tl.load(pooling.norm_bias + channel)
        place_bias = tl.load(pooling.place_bias + place * DIM + channel)
        member = (start & -POOL) + place
        source = tl.where(member >= start, x + (member + shift) * x_stride, tails + member % RING * 2 * DIM) + channel
        follow()
        key, gate = tl.load(source).to(tl.float32), tl.load(source + DIM).to(tl.float32) + place_bias.to(tl.float32)
        key -= tl.sum(key, 1)[:, None] / DIM
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] / DIM + pooling.eps)
        key = key * gain.to(tl.float32) + bias.to(tl.float32)
        weight = tl.exp(gate - tl.max(gate, 0)[None, :])
        tl.store(cache + row.to(tl.int64) * DIM + tl.arange(0, DIM), tl.sum(weight * key, 0) / tl.sum(weight, 0))
    if program >= tokens:
        follow()
        position, column = end - RING + tl.arange(0, RING)[:, None], tl.arange(0, 2 * DIM)[None, :]
        last = tl.load(x + (position + shift) * x_stride + column, position >= start)
        tl.debug_barrier()
        tl.store(tails + position % RING * 2 * DIM + column, last, position >= start)
