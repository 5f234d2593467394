"""Sorts pairs into tiles of one expert each, and quantises the tokens in the same launch.

A *pair* is one token's visit to one expert, numbered token x choices + choice. Atomic counters rank any but a `FEW`, so
their order within an expert varies. No result does: a row of a product does not depend on its neighbours.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.fp8 import BLOCK, FP8, GROUPS, Matrix, quantize_part
from pronk_kernels.gemm.pipeline.launch import Groups
from pronk_kernels.gemm.tiling import Tiling
from pronk_kernels.op import follow, jit

PAIRS = tl.constexpr(1024)  # for each sorting program
FEW = tl.constexpr(64)  # pairs, which are ranked by comparing each with every other
APART = tl.constexpr(8)  # int32s from one counter to the next: atomics on one 32-byte sector take turns


class Grouped(NamedTuple):
    x: Matrix  # as the first product takes it
    groups: Groups  # an expert's tiles are adjacent
    places: Tensor  # [pairs]: each pair's row in the tiles
    tickets: Tensor  # [2, 4] zeros, a 16-byte aligned row for each product


class Sort(NamedTuple):
    """What the sorting kernels work on, all int32."""

    chosen: Tensor  # [pairs]
    counters: Tensor  # [experts x APART]
    places: Tensor  # between two launches, each pair's rank within its expert
    tickets: Tensor
    groups: Groups


def group(x: Matrix, chosen: Tensor, experts: int, tiling: Tiling, quantize: bool) -> Grouped:
    """Sorts `chosen` [tokens, choices], and quantises `x` if asked. Pairs whose expert is -1 are in no tile."""
    (tokens, width), total, rows = x.values.shape, chosen.numel(), tiling.rows
    tiles, sorters = min(total, (total + experts * (rows - 1)) // rows), triton.cdiv(total, PAIRS.value)
    groups = Groups(*(chosen.new_empty(size) for size in (tiles, tiles, tiles * rows, 1)))
    counters = (chosen.new_empty if sorters == 1 else chosen.new_zeros)(experts * APART.value)
    places, tickets = chosen.new_empty(total), chosen.new_empty(2, 4)
    values, scales = x
    if quantize:
        values = chosen.new_empty(tokens, width, dtype=FP8)
        scales = chosen.new_empty(tokens, width // BLOCK, dtype=torch.float32)
    work = (x.values, values, scales) if quantize else (None, None, None)
    sizes = rows.bit_length() - 1, experts, triton.next_power_of_2(experts)
    sort = Sort(chosen, counters, places, tickets, groups), total, *sizes
    programs = sorters + quantize * triton.cdiv(tokens * width, GROUPS * BLOCK)
    _rank[(programs,)](*sort, sorters == 1, *work, tokens, x.values.stride(0), width, GROUPS, launch_pdl=True)
    if sorters > 1:
        _place[(sorters,)](*sort, launch_pdl=True)
    if scales is not None and not tiling.swapped:
        # Gathering one scale from each of 128 cache lines, at every step, would slow the product by 3% or more.
        by_token, scales, steps = scales, scales.new_empty(width // BLOCK, tiles * rows).T, width // BLOCK
        _sort_scales[(tiles, triton.cdiv(steps, 32))](
            by_token, groups, scales, chosen.shape[1], steps, rows, num_warps=8, launch_pdl=True
        )
    return Grouped(Matrix(values, scales), groups, places, tickets)


@jit("total", "log_rows", "tokens")
def _rank(
    sort: Sort,
    total: tl.tensor,
    log_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ALONE: tl.constexpr,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """The first programs rank pairs, and the others quantise. One that ranks `ALONE` does the whole sort."""
    follow()
    sorters = tl.cdiv(total, PAIRS)
    if tl.program_id(0) >= sorters:
        if scales is not None:
            quantize_part(tl.program_id(0) - sorters, x, codes, scales, tokens, stride, WIDTH, GROUPS, ROW_MAJOR=True)
    elif ALONE and total <= FEW:
        _sort_few(sort, total, log_rows)
    else:
        pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
        expert = tl.load(sort.chosen + pair, mask=pair < total, other=-1)
        if ALONE:
            everyone = tl.arange(0, EXPERT_BLOCK)
            tl.store(sort.counters + everyone * APART, 0, mask=everyone < EXPERTS)
            tl.debug_barrier()
        rank = tl.atomic_add(sort.counters + expert * APART, 1, mask=expert >= 0, sem="relaxed")
        if ALONE:
            tl.debug_barrier()
            _fill(pair, expert, rank, sort, log_rows, EXPERTS, EXPERT_BLOCK)
        else:
            tl.store(sort.places + pair, rank, mask=pair < total)


@jit()
def _sort_few(sort: Sort, total: tl.tensor, log_rows: tl.tensor) -> None:
    """Waits for memory once, where counters wait three times."""
    pair, rows = tl.arange(0, FEW), 1 << log_rows
    expert = tl.load(sort.chosen + pair, mask=pair < total, other=-1)
    # One sum counts an expert's pairs in its low byte, and those before this one in the next.
    both = tl.sum(tl.where(expert[:, None] == expert, tl.where(pair[:, None] < pair, 257, 1), 0), 0)
    rank, count = both >> 8, both & 255
    first = (expert >= 0) & (rank & (rows - 1) == 0)
    earlier = tl.sum((tl.where(first, expert, 2**30)[:, None] < expert).to(tl.int32), 0)  # tiles, of lower experts
    _enter(pair, expert, rank, count, earlier, sort, log_rows)
    tl.store(sort.groups.used, tl.sum(first.to(tl.int32)))


@jit("total", "log_rows")
def _place(
    sort: Sort, total: tl.tensor, log_rows: tl.tensor, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr
) -> None:
    follow()
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    expert = tl.load(sort.chosen + pair, mask=pair < total, other=-1)
    rank = tl.load(sort.places + pair, mask=pair < total)
    _fill(pair, expert, rank, sort, log_rows, EXPERTS, EXPERT_BLOCK)


@jit()
def _fill(
    pair: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    sort: Sort,
    log_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
) -> None:
    """Lays out the tiles, once the counters have counted every pair."""
    everyone, known = tl.arange(0, EXPERT_BLOCK), tl.maximum(expert, 0)
    counts = tl.load(sort.counters + everyone * APART, mask=everyone < EXPERTS, other=0, cache_modifier=".cg")
    needs = (counts + (1 << log_rows) - 1) >> log_rows
    ends = tl.cumsum(needs, 0)
    _enter(pair, expert, rank, tl.gather(counts, known, 0), tl.gather(ends - needs, known, 0), sort, log_rows)
    tl.store(sort.groups.used + everyone * 0, ends, mask=(everyone == EXPERTS - 1) & (tl.program_id(0) == 0))


@jit()
def _enter(
    pair: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    count: tl.tensor,
    first_tile: tl.tensor,
    sort: Sort,
    log_rows: tl.tensor,
) -> None:
    """Puts pairs in their tiles, given their experts' `count` and `first_tile`. A tile's first pair describes it."""
    rows, live = 1 << log_rows, expert >= 0
    place = first_tile * rows + rank
    tl.store(sort.places + pair, place, mask=live)
    tl.store(sort.groups.pairs + place, pair, mask=live)
    first, tile = live & (rank & (rows - 1) == 0), place >> log_rows
    tl.store(sort.groups.experts + tile, expert, mask=first)
    tl.store(sort.groups.counts + tile, tl.minimum(count - rank, rows), mask=first)
    tl.store(sort.tickets + tl.arange(0, 8), 0, mask=tl.program_id(0) == 0)


@jit()
def _sort_scales(
    by_token: tl.tensor,
    groups: Groups,
    by_tile: tl.tensor,
    CHOICES: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    follow()
    tile, step = tl.program_id(0), tl.program_id(1) * 32 + tl.arange(0, 32)
    if tile < tl.load(groups.used):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        live = (row % ROWS < tl.load(groups.counts + tile)) & (step < STEPS)
        scales = tl.load(by_token + tl.load(groups.pairs + row) // CHOICES * STEPS + step, mask=live, other=0.0)
        tl.store(by_tile + step * (tl.num_programs(0) * ROWS) + row, scales, mask=step < STEPS)
