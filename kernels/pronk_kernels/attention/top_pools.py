"""The indexer's exact top-k, without a sort.

A token's program bisects for the bar that its best scores reach, and then lists those in order. A long row is sieved
first: cut into interleaved sets, its k-th best is no lower than the k-th best of the sets' maxima, and few scores reach
that. If too many do, as when they tie, the bisection runs over the whole row.

Each thread holds 32 adjacent scores, as eight tensors of four, so that its choices make one word of bits.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import LOWEST, follow, jit, ordered


def sieved(budget: int) -> int:
    """The scores that a token's program holds at once. As many int32s of scratch list those that pass the sieve."""
    return 8 * int(triton.next_power_of_2(max(budget, 4)))


def top_pools(where: tuple[Any, ...], out: Tensor, pool: int, per_page: int) -> None:
    """Fills `out` as `select_pools` describes. `where` is the first arguments of `_select`."""
    budget = out.shape[1] - 1
    block = sieved(budget)
    sizes = pool, per_page, budget, triton.next_power_of_2(budget + 1), block
    _select[(len(out),)](*where, out.new_empty(len(out), block), out, *sizes, launch_pdl=True)


@jit()
def _four(scores: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    place = tl.multiple_of(first, 4) + tl.arange(0, BLOCK // 32)[:, None] * 32 + tl.arange(0, 4)
    bits = tl.load(scores.to(tl.pointer_type(tl.int32)) + place, place < tl.cdiv(count, 16) * 16)
    return tl.where(place < count, ordered(bits), LOWEST)


@jit()
def _ranks(scores: tl.tensor, start: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """A block of floats, as int32s in the same order. Those past `count` get the lowest."""
    return [_four(scores, start + first, count, BLOCK) for first in (0, 4, 8, 12, 16, 20, 24, 28)]


@jit()
def _reaching(ranks: tl.tuple, bar: tl.tensor, AS_BITS: tl.constexpr) -> tl.tensor:
    """Each thread's ranks that reach `bar`: how many, or which."""
    total = tl.zeros_like(ranks[0])
    for four in tl.static_range(8):
        total += tl.where(ranks[four] >= bar, 1 << 4 * four + tl.arange(0, 4) if AS_BITS else 1, 0)
    return tl.sum(total, 1)


@jit()
def _bisect(held: tl.tuple, scores: tl.tensor, count: tl.tensor, BUDGET: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """A bar that BUDGET or more of `count` ranks reach, and how many of those level with it are within the budget.

    The first block is `held`. Finds the highest bar a bit at a time, but stops if exactly BUDGET reach it.
    """
    bar, bit = tl.full((), LOWEST, tl.int64), tl.full((), 2**31, tl.int64)
    reaching, above = count, 0
    while (reaching > BUDGET) & (bit > 0):
        trial = (bar + bit).to(tl.int32)
        votes = _reaching(held, trial, False)
        for start in range(BLOCK, count, BLOCK):
            votes += _reaching(_ranks(scores, start, count, BLOCK), trial, False)
        total = tl.sum(votes)
        if total >= BUDGET:
            bar, reaching = bar + bit, total
        else:
            above = total
        bit >>= 1
    return bar.to(tl.int32), tl.where(reaching > BUDGET, BUDGET - above, reaching)


@jit()
def _count_bits(word: tl.tensor) -> tl.tensor:
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@jit()
def _list(
    scores: tl.tensor,
    count: tl.tensor,
    bar: tl.tensor,
    level: tl.tensor,
    out: tl.tensor,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Counts the ranks above `bar` and the first `level` at it, and writes the first ROOM of their places to `out`."""
    taken, bar = 0, tl.minimum(bar, -2 - LOWEST)  # NaN ranks highest, and the next rank up must exist
    for start in range(0, count, BLOCK):
        ranks = _ranks(scores, start, count, BLOCK)
        word, above = _reaching(ranks, bar, True), _reaching(ranks, bar + 1, True)
        # One sum counts both kinds: those above the bar in its upper half, and those level with it in its lower.
        kinds = _count_bits(above) << 16 | _count_bits(word ^ above)
        before, total = tl.cumsum(kinds, 0) - kinds, tl.sum(kinds)
        ties = before & 0xFFFF
        place = taken + (before >> 16) + tl.minimum(ties, level)
        for _ in range(tl.max(_count_bits(word))):
            lowest = word & -word
            bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
            tie = lowest & above == 0
            take = (word != 0) & (~tie | (ties < level))
            tl.store(out + place, start + tl.arange(0, BLOCK // 32) * 32 + bit, take & (place < ROOM))
            word, place, ties = word ^ lowest, place + take, ties + tie
        used = tl.minimum(total & 0xFFFF, level)
        taken, level = taken + (total >> 16) + used, level - used
    tl.debug_barrier()
    return taken


@jit("first", "table_stride", "out")
def _select(
    scores: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    POOL: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BUDGET: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow()
    token = tl.program_id(0)
    length = tl.load(positions + first + token) + 1
    complete = length // POOL
    scores += token * width
    table += tl.load(token_slots + first + token) * table_stride
    kept += token * BLOCK
    out += token * (BUDGET + 1)

    count = complete
    if complete > BLOCK:
        maxima = _ranks(scores, tl.zeros_like(count), count, BLOCK)
        for start in range(BLOCK, count, BLOCK):
            ranks = _ranks(scores, start, count, BLOCK)
            maxima = [tl.maximum(maxima[four], ranks[four]) for four in (0, 1, 2, 3, 4, 5, 6, 7)]
        floor, _ = _bisect(maxima, scores, tl.full((), BLOCK, tl.int32), BUDGET, BLOCK)
        passed = _list(scores, count, floor, count, kept, BLOCK, BLOCK)
        if passed <= BLOCK:
            count = passed
            for start in range(0, count, OUT_BLOCK):  # they move to the front of the row
                place = start + tl.arange(0, OUT_BLOCK)
                moved = tl.load(scores + tl.load(kept + place, place < count), place < count)
                tl.debug_barrier()
                tl.store(scores + place, moved, place < count)
            tl.debug_barrier()

    # Within the budget nothing was scored, and every pool is taken.
    entry, chosen = tl.arange(0, OUT_BLOCK), tl.minimum(complete, BUDGET)
    pool = entry
    if complete > BUDGET:
        bar, level = _bisect(_ranks(scores, tl.zeros_like(count), count, BLOCK), scores, count, BUDGET, BLOCK)
        _list(scores, count, bar, level, out, BUDGET, BLOCK)
        pool = tl.load(out + entry, entry < BUDGET)
        if count < complete:
            pool = tl.load(kept + pool, entry < BUDGET)
        tl.debug_barrier()
    pool, listed = tl.where(entry < chosen, pool, complete), entry < chosen + (length % POOL != 0)
    row = tl.load(table + pool // PER_PAGE, listed) * PER_PAGE + pool % PER_PAGE
    tl.store(out + entry, tl.where(listed, row, -1), entry <= BUDGET)
