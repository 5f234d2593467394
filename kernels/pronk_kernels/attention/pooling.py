"""Writes the indexer's cache: the keys of each few adjacent tokens, pooled into one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout
from pronk_kernels.op import jit, op


class Pooling(NamedTuple):
    norm_weight: Tensor  # [dim], of the LayerNorm on each key
    norm_bias: Tensor  # [dim]
    place_bias: Tensor  # [pool, dim], added to the gates by place in the pool
    eps: float


def pool_keys_reference(x: Tensor, pooling: Pooling, tails: Tensor, cache: Tensor, layout: Layout) -> None:
    pool, dim = pooling.place_bias.shape
    for tokens, span in layout.sequences():
        held = span.start % pool
        rows = torch.cat([tails[span.slot, :held], x[tokens]])
        whole = len(rows) // pool * pool
        tails[span.slot, : len(rows) - whole] = rows[whole:]
        keys, gates = rows[:whole].float().view(-1, pool, 2 * dim).chunk(2, -1)
        keys = F.layer_norm(keys, [dim], pooling.norm_weight.float(), pooling.norm_bias.float(), pooling.eps)
        pooled = ((gates + pooling.place_bias).softmax(1) * keys).sum(1)
        cache.view(-1, dim)[layout.rows[tokens][pool - 1 - held :: pool] // pool] = pooled.to(cache.dtype)


@op(reference=pool_keys_reference)
def pool_keys(x: Tensor, pooling: Pooling, tails: Tensor, cache: Tensor, layout: Layout) -> None:
    """Caches each pool that this batch completes: its normalised keys, weighed by a softmax of its gates by channel.

    x: [tokens, 2 * dim], a key and then a gate. tails: [slots, pool, 2 * dim], the rows of each unfinished pool.
    cache: [pages, page_size / pool, dim]. `pool` and `dim` are powers of two. Mutates `tails` and `cache`.
    A page boundary ends a pool, so a snapshot needs nothing from here.
    """
    tokens = x.shape[0]
    where = (x, x.stride(0), tails, tails.stride(0), layout.positions, layout.token_slots)
    _pool[(tokens,)](*where, layout.rows, cache, *pooling, *pooling.place_bias.shape, num_warps=1)
    # A launch of its own, since a sequence's new tail overwrites rows that its first pool reads.
    _keep_tail[(tokens,)](*where, *pooling.place_bias.shape, num_warps=1)


@jit()
def _pool(
    x: tl.tensor,
    x_stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    rows: tl.tensor,
    cache: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    place_bias: tl.tensor,
    eps: tl.tensor,
    POOL: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    if tl.load(positions + token) % POOL != POOL - 1:
        return
    slot = tl.load(token_slots + token).to(tl.int64)
    place, channel = tl.arange(0, POOL)[:, None], tl.arange(0, DIM)[None, :]
    member = token - (POOL - 1) + place
    fresh = tl.load(token_slots + member, member >= 0, -1) == slot
    source = tl.where(fresh, x + member * x_stride, tails + slot * tail_stride + place * 2 * DIM) + channel
    key = tl.load(source).to(tl.float32)
    key -= tl.sum(key, 1)[:, None] / DIM
    key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] / DIM + eps)
    key = key * tl.load(norm_weight + channel).to(tl.float32) + tl.load(norm_bias + channel).to(tl.float32)
    gate = tl.load(source + DIM).to(tl.float32) + tl.load(place_bias + place * DIM + channel).to(tl.float32)
    weight = tl.exp(gate - tl.max(gate, 0)[None, :])
    pooled = tl.sum(weight * key, 0) / tl.sum(weight, 0)
    tl.store(cache + (tl.load(rows + token) // POOL).to(tl.int64) * DIM + tl.arange(0, DIM), pooled)


@jit()
def _keep_tail(
    x: tl.tensor,
    x_stride: tl.tensor,
    tails: tl.tensor,
    tail_stride: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    POOL: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, place = tl.load(token_slots + token).to(tl.int64), tl.load(positions + token) % POOL
    closer = token + POOL - 1 - place
    if tl.load(token_slots + closer, closer < tl.num_programs(0), -1) != slot:
        channel = tl.arange(0, 2 * DIM)
        tl.store(tails + slot * tail_stride + place * 2 * DIM + channel, tl.load(x + token * x_stride + channel))
