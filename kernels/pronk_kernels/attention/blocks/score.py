"""Scores blocks of index keys.

A *group* is tokens of one sequence that share each load of keys: all its tokens if one MMA holds them, and otherwise
an aligned run of that many. Only blocks before a token's own count, and it sees all their keys, so nothing is masked.

Every program takes an equal run of the batch's pairs of group and block. So the grid depends on no length, and one
long sequence fills the GPU whatever its neighbours are.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.gluon import barriers, jit
from pronk_kernels.layout import TILE, Layout, span_of
from pronk_kernels.op import multiprocessors

FEW = gl.constexpr(16)
SHORT = 512  # tokens in a batch whose groups are a tile at the most. Longer ones have groups of a block
# These keep the memory bus full. With more in flight, long streams are up to 3% slower.
STAGES, PROGRAMS = gl.constexpr(2), {1: 3, 2: 2}  # for each SM, by the bytes of an element
OPENING = gl.constexpr(2)  # starting on a group takes as long as this many blocks
CHUNK = gl.constexpr(64)  # groups that a program weighs at a time


class Batch(NamedTuple):
    """A layout's arrays."""

    starts: Tensor
    lengths: Tensor
    slots: Tensor
    tile_seqs: Tensor
    tile_positions: Tensor


class Ring(NamedTuple):
    boxes: gl.tensor  # the cache, a block at a time
    tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor


def score_blocks(q: Tensor, keys: Tensor, layout: Layout, top: int, first: int, out: Tensor) -> None:
    """Writes max(q . key) of each earlier block to `out` [tokens from `first` on, heads, blocks].

    Tokens with fewer than `top` such blocks have no choice to make, and may be left out.
    """
    (count, heads, width), (_, block, dim), table = out.shape, keys.shape, layout.page_table
    size, sms = keys.element_size(), triton.cdiv(multiprocessors(q.device), heads)
    shared = gl.NVMMASharedLayout(min(128, dim * size), 8 * size)
    boxes = TensorDescriptor.from_tensor(keys.flatten(0, 1), [block, dim], shared)
    batch = Batch(layout.starts, layout.lengths, layout.slots, layout.tile_seqs, layout.tile_positions)
    arguments = q, q.stride(0), boxes, table, table.stride(0), out, width, first, count, batch, top
    tokens = len(layout.positions) if layout.tiles else 1
    group = FEW.value if tokens <= FEW.value else TILE if tokens <= SHORT else block
    groups, warps = layout.seqs + (group > FEW.value) * layout.tiles, max(4, group // 16)
    programs, registers = (PROGRAMS[size] if warps == 4 else 2) * sms, 160 if (group, size) == (TILE, 2) else 128
    _score[programs, heads](*arguments, layout.seqs, groups, group, num_warps=warps, maxnreg=registers, launch_pdl=True)


@jit()
def _groups(
    base: gl.tensor,
    seqs: gl.tensor,
    groups: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    batch: Batch,
    TOP: gl.constexpr,
    BLOCK: gl.constexpr,
    GROUP: gl.constexpr,
) -> Any:
    """For each group from `base` on: its blocks to score, slot, first token and tokens, and its blocks that are old.

    The first `seqs` groups are whole sequences, and the others are tiles. Each is empty if the other kind serves.
    """
    group = base + gl.arange(0, CHUNK, gl.BlockedLayout([CHUNK // 32], [32], [gl.num_warps()], [0]))
    seq, tiled = gl.minimum(group, seqs - 1), (group >= seqs) & (group < groups)
    if GROUP > FEW:
        tile = gl.load(batch.tile_positions + (group - seqs), tiled, 0)
        seq = gl.load(batch.tile_seqs + (group - seqs), tiled, seq)
    start, high, to_token = span_of(seq, batch.starts, batch.lengths)
    due, low, to_token = (group < groups) & ((high - start > GROUP) == tiled), start, to_token.to(gl.int32)
    if GROUP > FEW:  # the first tile in each run stands for the others
        due &= (tile >= 0) & ((tile % GROUP == 0) | (tile <= low))
        low, high = gl.maximum(low, tile), gl.where(tiled, gl.minimum(high, (tile // GROUP + 1) * GROUP), high)
    low, high = gl.maximum(low, first - to_token), gl.minimum(high, first + count - to_token)
    blocks = (high - 1) // BLOCK
    blocks = gl.where(due & (low < high) & (blocks >= TOP), blocks, 0)
    return blocks, gl.load(batch.slots + seq), low + to_token, high - low, start // BLOCK


@jit("table_stride", "width", "first", "count", "seqs", "groups")
def _score(
    q: gl.tensor,
    q_stride: gl.tensor,
    boxes: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    batch: Batch,
    TOP: gl.constexpr,
    seqs: gl.tensor,
    groups: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    BLOCK: gl.constexpr = boxes.block_shape[0]
    DIM: gl.constexpr = boxes.block_shape[1]
    ring = Ring(boxes, gl.allocate_shared_memory(boxes.dtype, [STAGES, BLOCK, DIM], boxes.layout), barriers(STAGES, 1))
    fence_async_shared()
    head, heads, total, turn = gl.program_id(1), gl.num_programs(1), 0, 0
    for base in range(0, groups, CHUNK):
        blocks = _groups(base, seqs, groups, first, count, batch, TOP, BLOCK, GROUP)[0]
        total += gl.sum(gl.where(blocks > 0, blocks + OPENING, 0), 0)
    share, extra = total // gl.num_programs(0), total % gl.num_programs(0)
    skip = gl.program_id(0) * share + gl.minimum(gl.program_id(0), extra)
    share += gl.program_id(0) < extra
    for base in range(0, groups, CHUNK):
        blocks, slots, firsts, counts, olds = _groups(base, seqs, groups, first, count, batch, TOP, BLOCK, GROUP)
        costs = gl.where(blocks > 0, blocks + OPENING, 0)
        starts = skip - tl.cumsum(costs, 0) + blocks  # where this program's run starts, among each group's blocks
        starts, stops = gl.maximum(starts, 0), gl.minimum(starts + share, blocks)
        skip, index = skip - gl.sum(costs, 0), gl.arange(0, CHUNK, blocks.type.layout)
        now = gl.min(gl.where(starts < stops, index, CHUNK), 0)
        while now < CHUNK:
            mine = (index == now).to(gl.int32)
            start, stop, token = gl.sum(mine * starts, 0), gl.sum(mine * stops, 0), gl.sum(mine * firsts, 0)
            pages = page_table + gl.sum(mine * slots, 0).to(gl.int64) * table_stride + start
            page = _start(ring, turn, pages, stop - start, stop > gl.sum(mine * olds, 0))
            gdc_wait()
            gdc_launch_dependents()
            tokens = gl.sum(mine * counts, 0)
            queries = q + token.to(gl.int64) * q_stride + head * DIM, q_stride, tokens
            scores = out + ((token - first) * heads + head) * width + start
            if gl.num_warps() > 4 or (GROUP > FEW and tokens > FEW):  # eight have no registers for both
                _stream(queries, ring, turn, pages, page, stop - start, scores, heads * width, GROUP)
            else:
                _stream(queries, ring, turn, pages, page, stop - start, scores, heads * width, FEW)
            turn += stop - start
            now = gl.min(gl.where((starts < stops) & (index > now), index, CHUNK), 0)
    gdc_wait()


@jit()
def _fetch(ring: Ring, turn: gl.tensor, page: gl.tensor, due: gl.tensor) -> None:
    tile, full = ring.tiles.index(turn % STAGES), ring.full.index(turn % STAGES)
    mbarrier.expect(full, ring.boxes.block_type.nbytes, due)
    tma.async_copy_global_to_shared(ring.boxes, [page * tile.shape[0], 0], full, tile, due)


@jit()
def _start(ring: Ring, turn: gl.tensor, pages: gl.tensor, blocks: gl.tensor, new: gl.tensor) -> gl.tensor:
    """Fills the ring, and returns the next page. Unless the kernel before this one writes `new` keys, it still runs."""
    soon: gl.tuple = ()
    for i in gl.static_range(STAGES + 1):
        soon += (gl.load(pages + i, i < blocks, 0),)
    if new:
        gdc_wait()
    for i in gl.static_range(STAGES):
        _fetch(ring, turn + i, soon[i], i < blocks)
    return soon[STAGES]


@jit()
def _stream(
    queries: gl.tuple,
    ring: Ring,
    turn: gl.tensor,
    pages: gl.tensor,
    page: gl.tensor,
    blocks: gl.tensor,
    out: gl.tensor,
    out_stride: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """An MMA's M side takes 64 rows, so FEW tokens go on its N side."""
    BLOCK: gl.constexpr = ring.tiles.shape[1]
    DIM: gl.constexpr = ring.tiles.shape[2]
    MANY: gl.constexpr = GROUP > FEW
    DEPTH: gl.constexpr = 256 // ring.tiles.dtype.primitive_bitwidth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK if MANY else GROUP, DEPTH])
    QUERY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [gl.num_warps(), 1], [1, 0])
    q, q_stride, tokens = queries
    row = gl.arange(0, GROUP, gl.SliceLayout(1, QUERY))[:, None]
    query = gl.load(q + (row * q_stride + gl.arange(0, DIM, gl.SliceLayout(0, QUERY))[None, :]), row < tokens, 0.0)
    held = gl.allocate_shared_memory(ring.tiles.dtype, [GROUP, DIM], ring.boxes.layout, query.to(ring.tiles.dtype))
    fence_async_shared()
    gl.thread_barrier()
    member = gl.arange(0, GROUP, gl.SliceLayout(1 if MANY else 0, MMA))
    for block in range(blocks):
        following = gl.load(pages + block + STAGES + 1, block + STAGES + 1 < blocks, 0)
        mbarrier.wait(ring.full.index((turn + block) % STAGES), (turn + block) // STAGES & 1)
        tile = ring.tiles.index((turn + block) % STAGES)
        zeros = gl.zeros((GROUP, BLOCK) if MANY else (BLOCK, GROUP), gl.float32, MMA)
        scores = warpgroup_mma(held if MANY else tile, (tile if MANY else held).permute((1, 0)), zeros, use_acc=False)
        gl.thread_barrier()
        _fetch(ring, turn + block, page, block + STAGES < blocks)
        gl.store(out + block + member * out_stride, gl.max(scores, 1 if MANY else 0), member < tokens)
        page = following
