"""Scores blocks of index keys.

A *group* is tokens of one sequence that share each load of keys: all its tokens if they are FEW, and otherwise those
within one block. Only blocks before a token's own are scored, and it sees all their keys, so nothing is masked.

Every program takes an equal run of the batch's pairs of group and block. So the grid depends on no length, and one
long sequence fills the GPU whatever its neighbours are.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from pronk_kernels.layout import Layout, span_of
from pronk_kernels.op import follow, jit, multiprocessors, prefetch

FEW = tl.constexpr(16)
GROUPS = tl.constexpr(128)  # that a program weighs at a time
CFG = {"per_sm": 2, "stages": 5, "warps": 4, "tile_per_sm": 2, "tile_stages": 3, "tile_warps": 8, "ahead": 1}


class Batch(NamedTuple):
    """A layout's arrays. Without the last two, the groups are the sequences."""

    starts: Tensor
    lengths: Tensor
    slots: Tensor
    page_table: Tensor
    tile_seqs: Tensor
    tile_positions: Tensor


def score_blocks(q: Tensor, keys: Tensor, layout: Layout, top: int, first: int, out: Tensor) -> None:
    """Writes max(q . key) of each earlier block to `out` [tokens from `first` on, heads, blocks].

    Tokens with fewer than `top` such blocks have no choice to make, and may be left out.
    """
    (count, heads, width), table = out.shape, layout.page_table
    batch = Batch(layout.starts, layout.lengths, layout.slots, table, layout.tile_seqs, layout.tile_positions)
    shared = q, q.stride(0), keys, out, width, first, count, batch, table.stride(0), top, *keys.shape[1:]
    sms = multiprocessors(q.device)
    if layout.tiles:
        _score[(CFG["tile_per_sm"] * sms, heads)](*shared, layout.tiles, True, 0, num_warps=CFG["tile_warps"], num_stages=CFG["tile_stages"], launch_pdl=True)
    _score[(CFG["per_sm"] * sms, heads)](*shared, layout.seqs, False, CFG["ahead"], num_warps=CFG["warps"], num_stages=CFG["stages"], launch_pdl=True)


@jit()
def _group(
    group: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    batch: Batch,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILED: tl.constexpr,
) -> Any:
    """How many blocks a group scores; its sequence; its positions, `low` to `high`; and what makes them tokens."""
    seq = tl.minimum(group, groups - 1)
    if TILED:
        tile, seq = tl.load(batch.tile_positions + seq), tl.load(batch.tile_seqs + seq)
    low, high, to_token = span_of(seq, batch.starts, batch.lengths)
    due, to_token = (group < groups) & ((high - low > FEW) == TILED), to_token.to(tl.int32)
    if TILED:  # the first tile in each block stands for the others
        due &= (tile >= 0) & ((tile % BLOCK == 0) | (tile <= low))
        low, high = tl.maximum(low, tile), tl.minimum(high, (tile // BLOCK + 1) * BLOCK)
    low, high = tl.maximum(low, first - to_token), tl.minimum(high, first + count - to_token)
    blocks = (high - 1) // BLOCK
    return tl.where(due & (low < high) & (blocks >= TOP), blocks, 0), seq, low, high, to_token


@jit("width", "first", "count", "table_stride", "groups")
def _score(
    q: tl.tensor,
    q_stride: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    batch: Batch,
    table_stride: tl.tensor,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    groups: tl.tensor,
    TILED: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    LINE: tl.constexpr = 1024 // keys.dtype.element_ty.primitive_bitwidth
    head, heads, some = tl.program_id(1), tl.num_programs(1), tl.arange(0, GROUPS)
    member, dims = tl.arange(0, BLOCK if TILED else FEW), tl.arange(0, DIM)
    elements = tl.arange(0, BLOCK)[:, None] * DIM + dims
    needs = _group(some, groups, first, count, batch, TOP, BLOCK, TILED)[0]
    totals = needs
    for more in range(GROUPS, groups, GROUPS):
        totals += _group(more + some, groups, first, count, batch, TOP, BLOCK, TILED)[0]
    total = tl.sum(totals)
    share, extra = total // tl.num_programs(0), total % tl.num_programs(0)
    skip = tl.program_id(0) * share + tl.minimum(tl.program_id(0), extra)
    left, base = share + (tl.program_id(0) < extra), 0
    while left > 0:
        # The run goes on in the group that holds the `skip`th pair of those from `base` on.
        passed = tl.cumsum(needs, 0) <= skip
        before = tl.sum(tl.where(passed, needs * 256 + 1, 0))
        if before % 256 == GROUPS:
            base, skip = base + GROUPS, skip - before // 256
            needs = _group(base + some, groups, first, count, batch, TOP, BLOCK, TILED)[0]
        else:
            blocks, seq, low, high, to_token = _group(base + before % 256, groups, first, count, batch, TOP, BLOCK, TILED)
            pages = batch.page_table + tl.load(batch.slots + seq).to(tl.int64) * table_stride
            start = skip - before // 256
            stop = tl.minimum(blocks, start + left)
            for ahead in tl.static_range(AHEAD):
                page = tl.load(pages + tl.minimum(start + ahead, stop - 1)).to(tl.int64)
                prefetch(keys + page * (BLOCK * DIM) + tl.arange(0, BLOCK * DIM // LINE) * LINE)
            follow()
            token, live = low + to_token + member, member < high - low
            query = tl.load(q + token[:, None].to(tl.int64) * q_stride + head * DIM + dims, live[:, None], 0.0)
            query, scores = query.to(keys.dtype.element_ty), out + ((token - first) * heads + head) * width
            for block in range(start, stop):
                rows = tl.load(keys + tl.load(pages + block).to(tl.int64) * (BLOCK * DIM) + elements)
                # An MMA's M side takes 64 rows, so a few tokens go on its N side.
                best = tl.max(tl.dot(query, rows.T), 1) if TILED else tl.max(tl.dot(rows, query.T), 0)
                tl.store(scores + block, best, live)
            skip, left = skip + stop - start, left - (stop - start)
    follow()
