"""Attends the choices of each item to its block.

A warpgroup holds the keys and values in shared memory, interleaved along dim. So queries go from global memory
straight into registers, results go straight back, and no barrier stands in the loop.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.attention.blocks.fragments import halves, interleave
from pronk_kernels.gluon import jit
from pronk_kernels.op import multiprocessors

ROWS = gl.constexpr(64)  # of an MMA
CHUNK = gl.constexpr(64)  # choices in an item
APART = gl.constexpr(32)  # int32s from one counter to the next: atomics on one cache line take turns


class Items(NamedTuple):
    """All int32. A choice's *home* is (page x KV heads + head) x 2, plus 1 if it sees only some of the page's keys."""

    counters: Tensor  # [1 + homes, APART]: the number of items, then of each home's choices
    homes: Tensor  # [items, 2]: the home, and how many of its choices come before this item's
    members: Tensor  # [items, CHUNK]: (token x top + its entry) x block size + the last key that it sees


def attend_items(q: Tensor, kv: Tensor, items: Items, scale: float, partial: Tensor, weights: Tensor) -> None:
    """Writes each choice's result, as `merge` takes them."""
    (_, top, heads, dim), (_, block, kv_rows, _) = partial.shape, kv.shape
    group = heads // (kv_rows // 2)
    sizes = kv_rows // 2, group, triton.next_power_of_2(group), dim, block, top
    # Only the device knows how many items there are. At 168 registers an SM holds three programs.
    grid = (min(len(items.homes), 24 * multiprocessors(q.device)),)
    _attend_items[grid](q, q.stride(0), kv, items, partial, weights, scale, *sizes, maxnreg=168, launch_pdl=True)


@jit()
def _hold(rows: gl.tensor, last: gl.tensor, target: gl.shared_memory_descriptor, ROW: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 32], [1024 // target.shape[1], target.shape[1] // 32], [4, 1], [1, 0])
    key = gl.arange(0, target.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    dims = gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    x = gl.load(rows + (key * ROW + dims), key <= last, 0.0)
    # Triton's own way from FP8 to bf16 takes a slow instruction for each element.
    target.store(interleave(x if x.dtype == gl.bfloat16 else x.to(gl.float32).to(gl.bfloat16), 8))


@jit()
def _attend_items(
    q: gl.tensor,
    q_stride: gl.tensor,
    kv: gl.tensor,
    items: Items,
    partial: gl.tensor,
    weights: gl.tensor,
    scale: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    MEMBERS: gl.constexpr,
    DIM: gl.constexpr,
    BLOCK: gl.constexpr,
    TOP: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    WORDS: gl.constexpr = gl.DotOperandLayout(0, SCORES, 4)
    RESULTS: gl.constexpr = gl.DotOperandLayout(0, SCORES, 8)
    ROW: gl.constexpr = 2 * KV_HEADS * DIM
    held = gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, DIM], gl.NVMMASharedLayout(min(128, 2 * DIM), 16))
    row, word = gl.arange(0, ROWS, gl.SliceLayout(1, WORDS)), gl.arange(0, DIM // 2, gl.SliceLayout(0, WORDS))[None, :]
    gdc_wait()
    gdc_launch_dependents()
    for item in range(gl.program_id(0), gl.load(items.counters), gl.num_programs(0)):
        home, members = gl.load(items.homes + 2 * item), items.members + item * CHUNK
        count = gl.minimum(gl.load(items.counters + (1 + home) * APART) - gl.load(items.homes + 2 * item + 1), CHUNK)
        head, written = home // 2 % KV_HEADS, BLOCK - 1
        if home % 2 == 1:  # later rows may be NaN
            some = gl.arange(0, CHUNK, gl.BlockedLayout([1], [32], [4], [0]))
            written = gl.max(gl.load(members + some, some < count, 0) % BLOCK, 0)
        rows = kv + (home // (2 * KV_HEADS)).to(gl.int64) * BLOCK * ROW + head * DIM
        gl.thread_barrier()
        _hold(rows, written, held.index(0), ROW)
        _hold(rows + ROW // 2, written, held.index(1), ROW)
        fence_async_shared()
        gl.thread_barrier()

        # Rows past the last choice or head repeat it, and store the same values again: that spares all masks.
        own_head = head * GROUP + gl.minimum(row % MEMBERS, GROUP - 1)
        queries = (q + own_head * DIM).to(gl.pointer_type(gl.int32))
        member = _member(members, row, count, MEMBERS)
        following = _member(members, row + ROWS, count, MEMBERS)
        query = gl.load((queries + (member // (TOP * BLOCK)).to(gl.int64) * (q_stride // 2))[:, None] + word)
        for start in range(0, count * MEMBERS, ROWS):
            operand = interleave(halves(query, gl.bfloat16).reshape(ROWS, DIM), 8)
            operand = gl.convert_layout(operand, gl.DotOperandLayout(0, SCORES, 2))
            scores = gl.zeros((ROWS, BLOCK), gl.float32, SCORES)
            scores = warpgroup_mma(operand, held.index(0).permute((1, 0)), scores, use_acc=False)
            if home % 2 == 1:
                last = gl.convert_layout((member % BLOCK).to(gl.int32), gl.SliceLayout(1, SCORES), True)[:, None]
                key = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))[None, :]
                scores = gl.where(key <= last, scores, -float("inf"))
            result = (member // BLOCK).to(gl.int32) * (KV_HEADS * GROUP) + own_head
            member, following = following, _member(members, start + 2 * ROWS + row, count, MEMBERS)
            query = gl.load((queries + (member // (TOP * BLOCK)).to(gl.int64) * (q_stride // 2))[:, None] + word)
            peak = gl.max(scores, 1) * scale
            scores = gl.exp2(scores * scale - peak[:, None])
            pair = weights + 2 * gl.convert_layout(result, gl.SliceLayout(1, SCORES), True)
            gl.store(pair, peak)
            gl.store(pair + 1, gl.sum(scores, 1))
            operand = gl.convert_layout(scores.to(gl.bfloat16), gl.DotOperandLayout(0, TOTALS, 2), True)
            total = warpgroup_mma(operand, held.index(1), gl.zeros((ROWS, DIM), gl.float32, TOTALS), use_acc=False)
            first = partial + gl.convert_layout(result, gl.SliceLayout(1, RESULTS), True) * DIM
            dims = gl.arange(0, DIM, gl.SliceLayout(0, RESULTS))[None, :]
            total = gl.convert_layout(interleave(total.to(gl.bfloat16), 8), RESULTS)
            gl.store(first[:, None] + dims, total, cache_modifier=".cs")


@jit()
def _member(members: gl.tensor, row: gl.tensor, count: gl.tensor, MEMBERS: gl.constexpr) -> gl.tensor:
    return gl.load(members + gl.minimum(row // MEMBERS, count - 1)).to(gl.uint32)
