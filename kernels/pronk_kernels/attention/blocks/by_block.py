"""Attention for many tokens. Fetching each token's blocks for it alone would be bound by L2, and use few MMA rows.

So the *choices*, each a token's block for one KV head, are sorted into *items*: up to CHUNK choices of one page and
head. A program holds an item's keys and values while its queries pass by. Each choice gets a result of its own,
which does not depend on its place in the item, and a token's results are merged last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.blocks.items import APART, CHUNK, Items, attend_items
from pronk_kernels.attention.blocks.merge import merge
from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit

SCRATCH = 1 << 28  # elements of results held at once: 512 MiB


def attend_by_block(q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout, scale: float, out: Tensor) -> None:
    """`block_attention` into `out`, with `scale` in log2 units.

    Beside SCRATCH it takes 256 bytes, and 8 for each CHUNK of tokens, for each page and KV head in the cache.
    """
    (tokens, heads, dim), (_, kv_heads, top), table = q.shape, blocks.shape, layout.page_table
    slab = triton.cdiv(tokens, triton.cdiv(tokens * top * heads * dim, SCRATCH))
    choices, homes, depth = slab * kv_heads * top, 2 * len(kv) * kv_heads, triton.cdiv(slab, CHUNK.value)
    most, group = choices // CHUNK.value + min(homes, choices), heads // kv_heads
    partial, weights = q.new_empty(slab, top, heads, dim), q.new_empty(slab, top, heads, 2, dtype=torch.float32)
    items = Items(*map(blocks.new_empty, [(1 + homes, APART.value), (most, 2), (most, CHUNK.value)]))
    ranks, directory = blocks.new_empty(choices), blocks.new_empty(homes, depth)
    sizes = kv_heads, group, triton.next_power_of_2(group), layout.page_size, top
    for first in range(0, tokens, slab):
        count = min(slab, tokens - first)
        items.counters.zero_()
        for second in (False, True):
            _sort[(triton.cdiv(count * kv_heads * top, 128),)](
                *(blocks, layout.positions, layout.token_slots, table, table.stride(0), first, count),
                *(items, ranks, directory, depth, weights, *sizes, second),
                launch_pdl=True,
            )
        attend_items(q[first:], kv, items, scale, partial, weights)
        merge(partial[:count], weights[:count], out[first:])


@jit("table_stride", "first", "count", "depth")
def _sort(
    blocks: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    items: Items,
    ranks: tl.tensor,
    directory: tl.tensor,
    depth: tl.tensor,
    weights: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """The first pass `ranks` each home's choices, and lists an item for every CHUNK in its row of the `directory`.

    The second fills the items.
    """
    follow()
    choice = tl.program_id(0) * 128 + tl.arange(0, 128)
    token, head, exists = choice // (KV_HEADS * TOP), choice // TOP % KV_HEADS, choice < count * KV_HEADS * TOP
    part, block = token * TOP + choice % TOP, tl.load(blocks + first * KV_HEADS * TOP + choice, exists, -1)
    pages, live = page_table + tl.load(token_slots + first + token, exists, 0).to(tl.int64) * table_stride, block >= 0
    last = tl.minimum(tl.load(positions + first + token, exists, 0) - block * BLOCK, BLOCK - 1)
    home = (tl.load(pages + block, live, 0) * KV_HEADS + head) * 2 + (last < BLOCK - 1)
    if SECOND:
        rank = tl.load(ranks + choice, live, 0)
        item = tl.load(directory + home.to(tl.int64) * depth + rank // CHUNK, live, 0)
        tl.store(items.members + item * CHUNK + rank % CHUNK, part * BLOCK + last, live)
    else:
        rank = tl.atomic_add(items.counters + (1 + home) * APART, 1, live, sem="relaxed")
        opens = live & (rank % CHUNK == 0)
        item = tl.atomic_add(items.counters + choice * 0, 1, opens, sem="relaxed")
        tl.store(ranks + choice, rank, live)
        tl.store(directory + home.to(tl.int64) * depth + rank // CHUNK, item, opens)
        tl.store(items.homes + 2 * item, home, opens)
        tl.store(items.homes + 2 * item + 1, rank, opens)
        column = tl.arange(0, 2 * MEMBERS)
        empty = (exists & (block < 0))[:, None] & (column < 2 * GROUP)
        pairs = weights + (part * KV_HEADS + head)[:, None] * 2 * GROUP + column
        tl.store(pairs, tl.where(column % 2 == 0, -float("inf"), 0.0)[None, :], empty)
