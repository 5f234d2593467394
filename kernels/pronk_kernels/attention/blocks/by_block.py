"""Attention for many tokens. Fetching each token's blocks for it alone would be bound by L2, and use few MMA rows.

So the *choices*, each a token's block for one KV head, are sorted into *items*: up to CHUNK choices of one page and
head. A program holds an item's keys and values while its queries pass by. Each choice gets a result of its own,
which does not depend on its place in the item, and a token's results are merged last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout
from pronk_kernels.op import follow, jit, multiprocessors

SCRATCH = 1 << 28  # elements of results held at once: 512 MiB
APART = tl.constexpr(8)  # counters, so that each has a sector of its own: atomics on one sector take turns
CFG = {"chunk": 64, "rows": 64, "warps": 4, "stages": 3, "per_sm": 16, "mh": 8, "mw": 4}


class Items(NamedTuple):
    """All int32. A *home* is page x KV heads + head."""

    counters: Tensor  # [1 + homes, APART]: the number of items, then of each home's choices
    directory: Tensor  # [homes, most items that a home can have]
    homes: Tensor  # [items, 2]: the home, and how many of its choices come before this item's
    ranks: Tensor  # [choices]: among their home's
    members: Tensor  # [items, CHUNK]: choice x block size + the last key that it sees


def attend_by_block(q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout, scale: float, out: Tensor) -> None:
    """`block_attention` into `out`, with `scale` in log2 units."""
    (tokens, heads, dim), (_, kv_heads, top), table = q.shape, blocks.shape, layout.page_table
    CHUNK = CFG["chunk"]
    slab = triton.cdiv(tokens, triton.cdiv(tokens * top * heads * dim, SCRATCH))
    choices, homes, depth, group = slab * kv_heads * top, len(kv) * kv_heads, triton.cdiv(slab, CHUNK), heads // kv_heads
    most = choices // CHUNK + min(homes, choices)
    partial, lse = q.new_empty(slab, top, heads, dim), q.new_empty(slab, top, heads, dtype=torch.float32)
    arrays = [blocks.new_empty(size) for size in (homes * depth, most * 2, choices, most * CHUNK)]
    sizes = kv_heads, group, triton.next_power_of_2(group), layout.page_size, top, CHUNK
    for first in range(0, tokens, slab):
        count, items = min(slab, tokens - first), Items(blocks.new_zeros((1 + homes) * APART.value), *arrays)
        for second in (False, True):
            _sort[(triton.cdiv(count * kv_heads * top, 256),)](
                *(blocks, layout.positions, layout.token_slots, table, table.stride(0), first, count),
                *(items, depth, lse, *sizes, second),
                launch_pdl=True,
            )
        _attend_by_block[(min(most, CFG["per_sm"] * multiprocessors(q.device)),)](
            q[first:], q.stride(0), kv, items, partial, lse, scale, *sizes, dim, CFG["rows"],
            num_warps=CFG["warps"], num_stages=CFG["stages"], launch_pdl=True
        )
        _merge[(count, triton.cdiv(heads, CFG["mh"]))](partial, lse, out[first:], heads, top, dim, CFG["mh"], num_warps=CFG["mw"], launch_pdl=True)


@jit()
def _results(choice: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    """The first of a choice's results, in [tokens, top, heads]. Choices lie as [tokens, KV heads, top]."""
    return ((choice // (KV_HEADS * TOP) * TOP + choice % TOP) * KV_HEADS + choice // TOP % KV_HEADS) * GROUP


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
    depth: tl.tensor,
    lse: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    CHUNK: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """The first pass ranks the choices of each home, and opens an item for every CHUNK. The second fills those."""
    follow()
    choice = tl.program_id(0) * 256 + tl.arange(0, 256)
    token, exists = first + choice // (KV_HEADS * TOP), choice < count * KV_HEADS * TOP
    block = tl.load(blocks + first * KV_HEADS * TOP + choice, exists, -1)
    pages, live = page_table + tl.load(token_slots + token, exists, 0).to(tl.int64) * table_stride, block >= 0
    home = tl.load(pages + block, live, 0) * KV_HEADS + choice // TOP % KV_HEADS
    if SECOND:
        rank = tl.load(items.ranks + choice, live, 0)
        item = tl.load(items.directory + home.to(tl.int64) * depth + rank // CHUNK, live, 0)
        last = tl.minimum(tl.load(positions + token, live, 0) - block * BLOCK, BLOCK - 1)
        tl.store(items.members + item * CHUNK + rank % CHUNK, choice * BLOCK + last, live)
    else:
        rank = tl.atomic_add(items.counters + (1 + home) * APART, 1, live, sem="relaxed")
        opens = live & (rank % CHUNK == 0)
        item = tl.atomic_add(items.counters + choice * 0, 1, opens, sem="relaxed")
        tl.store(items.ranks + choice, rank, live)
        tl.store(items.directory + home.to(tl.int64) * depth + rank // CHUNK, item, opens)
        tl.store(items.homes + 2 * item, home, opens)
        tl.store(items.homes + 2 * item + 1, rank, opens)
        member = tl.arange(0, MEMBERS)
        empty = (exists & (block < 0))[:, None] & (member < GROUP)
        tl.store(lse + _results(choice, KV_HEADS, GROUP, TOP)[:, None] + member, -float("inf"), empty)


@jit()
def _widen(x: tl.tensor) -> tl.tensor:
    """Triton's own way from FP8 to bf16 takes an instruction that runs at an eighth of the rate."""
    return x if x.dtype == tl.bfloat16 else x.to(tl.float32).to(tl.bfloat16)


@jit()
def _attend_by_block(
    q: tl.tensor,
    q_stride: tl.tensor,
    kv: tl.tensor,
    items: Items,
    partial: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    CHUNK: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    ROW: tl.constexpr = 2 * KV_HEADS * DIM
    follow()
    key, dims, row = tl.arange(0, BLOCK), tl.arange(0, DIM), tl.arange(0, ROWS)
    for item in range(tl.program_id(0), tl.load(items.counters), tl.num_programs(0)):
        home, members = tl.load(items.homes + 2 * item), items.members + item * CHUNK
        count = tl.minimum(tl.load(items.counters + (1 + home) * APART) - tl.load(items.homes + 2 * item + 1), CHUNK)
        written = tl.max(tl.where(tl.arange(0, CHUNK) < count, tl.load(members + tl.arange(0, CHUNK)) & BLOCK - 1, 0))
        head = home % KV_HEADS
        rows = kv + (home // KV_HEADS).to(tl.int64) * BLOCK * ROW + head * DIM + (key[:, None] * ROW + dims)
        keys = _widen(tl.load(rows))
        values = _widen(tl.load(rows + ROW // 2, key[:, None] <= written, 0.0))
        for start in range(0, count * MEMBERS, ROWS):
            place, member = (start + row) // MEMBERS, (start + row) % MEMBERS
            live = (place < count) & (member < GROUP)
            packed = tl.load(members + place, live, 0).to(tl.uint32)
            choice, last = (packed // BLOCK).to(tl.int32), (packed % BLOCK).to(tl.int32)
            queries = q + (choice // (KV_HEADS * TOP)).to(tl.int64) * q_stride + (head * GROUP + member) * DIM
            scores = tl.dot(tl.load(queries[:, None] + dims, live[:, None], 0.0), keys.T)
            scores = tl.where(key <= last[:, None], scores, -float("inf"))
            peak = tl.max(scores, 1) * scale
            weights = tl.exp2(scores * scale - peak[:, None])
            mass, result = tl.sum(weights, 1), _results(choice, KV_HEADS, GROUP, TOP) + member
            total = tl.dot(weights.to(values.dtype), values)
            tl.store(partial + result[:, None] * DIM + dims, total * (1 / mass)[:, None], live[:, None])
            tl.store(lse + result, peak + tl.log2(mass), live)


@jit()
def _merge(
    partial: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    TOP: tl.constexpr,
    DIM: tl.constexpr,
    SOME: tl.constexpr,
) -> None:
    """`merge_splits`, for rows enough to be bound by memory: a thread takes all of a few elements' results."""
    follow()
    token, head = tl.program_id(0), tl.program_id(1) * SOME + tl.arange(0, SOME)[:, None]
    first, dims, live = token * TOP * HEADS + head, tl.arange(0, DIM), head < HEADS
    peak = tl.full((SOME, 1), -1e30, tl.float32)  # finite, so that empty choices weigh 0 and not NaN
    mass, total = tl.zeros((SOME, 1), tl.float32), tl.zeros((SOME, DIM), tl.float32)
    for entry in tl.static_range(TOP):
        result = first + entry * HEADS
        log, values = tl.load(lse + result, live), tl.load(partial + result * DIM + dims, live)
        new_peak = tl.maximum(peak, log)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(log - new_peak)
        total = total * decay + tl.where(weight > 0, values.to(tl.float32) * weight, 0.0)
        peak, mass = new_peak, mass * decay + weight
    tl.store(out + (token * HEADS + head) * DIM + dims, total * (1 / tl.maximum(mass, 0.5)), live)
