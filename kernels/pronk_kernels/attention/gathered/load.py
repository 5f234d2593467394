"""The warpgroup that fills the ring. Hopper's TMA cannot gather, so threads copy, each from four adjacent entries."""

from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from pronk_kernels.attention.gathered.work import (
    FLAT,
    LANES,
    QUARTER,
    ROWS,
    Job,
    Ring,
    by_head,
    first_turn,
    locate,
    stage_of,
    turns_for,
    wait,
)
from pronk_kernels.gluon import arrive, jit

VALUES = gl.constexpr(gl.BlockedLayout([4, 8], [4, 8], [4, 1], [1, 0]))
CODES = gl.constexpr(gl.BlockedLayout([4, 2], [2, 16], [4, 1], [1, 0]))
HALF_CODES = gl.constexpr(gl.BlockedLayout([4, 1], [2, 16], [4, 1], [1, 0]))
WORDS = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32))
# Four codes, times a pair of gains. Spread to 16 bits with its sign and shifted, a code is its value / 2^120 in bf16.
WIDEN = gl.constexpr(
    """{ .reg .b32 a, b;
    prmt.b32 a, $2, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
    prmt.b32 b, $2, 0, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
    mul.bf16x2 b, b, $3; mul.bf16x2 $0, a, $3; mov.b32 $1, b; }"""
)


@jit()
def load(job: Job, ring: Ring, P: gl.constexpr) -> None:
    gdc_wait()
    item, count, turn = gl.program_id(0), 0, first_turn(P)
    while item < job.items:
        token, indices, entries = locate(job, item, P)
        _open(ring, item, count, turn, P)
        opened = ring.opened.index(count & 1)
        mbarrier.expect(opened, P.heads * 4 * QUARTER * 2)
        for part in gl.static_range(4):
            corner = [(token * P.groups + item % P.groups) * P.heads, part * QUARTER]
            target = ring.queries.index((count & 1) * 4 + part) if P.direct else by_head(ring, turn + 1, part, P)
            tma.async_copy_global_to_shared(job.q, corner, opened, target)
        if not P.direct:
            turn += 1
            _publish(ring, turn, P)
        if job.row_scales is None:
            _copy(job, ring, indices, entries, turn, P)
        else:
            _widen(job, ring, indices, entries, turn, P)
        count, turn = count + 1, turn + turns_for(entries)
        # SMs differ in how fast they reach L2, so blocks draw their items.
        item = job.items if job.ticket is None else gl.num_programs(0) + gl.atomic_add(job.ticket, 1, sem="relaxed")
    _open(ring, item, count, turn, P)
    mbarrier.arrive(ring.opened.index(count & 1))


@jit()
def _open(ring: Ring, item: gl.tensor, count: gl.tensor, turn: gl.tensor, P: gl.constexpr) -> None:
    """Names the next item. Once the next stage is empty, the last item but one is done."""
    wait(ring.empty, turn + 1 - P.stages, P)
    ring.items.index(count & 1).store(gl.full([1], item, gl.int32, LANES))
    gl.thread_barrier()


@jit()
def _publish(ring: Ring, turn: gl.tensor, P: gl.constexpr) -> None:
    """Each thread arrives once its copies have landed, and the warpgroup arrives for its stores."""
    async_copy.mbarrier_arrive(ring.full.index(stage_of(turn, P)), increment_count=False)
    arrive(ring.full.index(stage_of(turn, P)))


@jit()
def _indices(
    indices: gl.tensor, first: gl.tensor, entries: gl.tensor, LANES: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """A stage's indices, for `LANES` threads to a row. A pool of four takes a thread one load and one address."""
    FOURS: gl.constexpr = gl.SliceLayout(2, gl.BlockedLayout([1, 4, 1], [32 // LANES, 1, LANES], [4, 1, 1], [2, 1, 0]))
    entry = first + gl.arange(0, ROWS // 4, gl.SliceLayout(1, FOURS))[:, None] * 4
    if P.pool < 4:
        entry += gl.arange(0, 4, gl.SliceLayout(0, FOURS))[None, :]
    return gl.load(indices + entry.to(gl.uint32) // P.pool, entry < entries, -1)


@jit()
def _rows(index: gl.tensor, left: gl.tensor, LAYOUT: gl.constexpr, P: gl.constexpr) -> Any:
    """A stage's rows, and which of them exist, with so many entries `left`."""
    entry = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    index = index.broadcast_to((ROWS // 4, 4)).reshape((ROWS,))
    index = gl.convert_layout(index, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    return index.to(gl.int64) * P.pool + entry % P.pool, index >= 0 if P.pool == 1 else (index >= 0) & (entry < left)


@jit()
def _bits(live: gl.tensor) -> gl.tensor:
    """A byte for each eight rows, which lie in one warp."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, live.type.layout))[:, None]
    return gl.sum(gl.where(live, 1 << row % 8, 0).reshape((8, 8)), 1).to(gl.int8)


@jit()
def _mark(ring: Ring, bits: gl.tensor, turn: gl.tensor, P: gl.constexpr) -> None:
    ring.live.index(stage_of(turn, P))._reinterpret(gl.int8, [8], FLAT).store(bits)


@jit()
def _copy(job: Job, ring: Ring, indices: gl.tensor, entries: gl.tensor, turn: gl.tensor, P: gl.constexpr) -> None:
    """An item's bf16 rows. Those that do not exist become zeros."""
    # The next indices would queue behind this stage's copies, so they go first if there are registers for them.
    EARLY: gl.constexpr = P.swap or P.pool >= 4
    index = _indices(indices, 0, entries, 8, P)
    for first in tl.range(0, gl.maximum(entries, 1), ROWS, disable_licm=True):
        turn += 1
        row, live = _rows(index, entries - first, VALUES, P)
        source = job.rows + gl.arange(0, QUARTER, gl.SliceLayout(0, VALUES))[None, :] + row * (4 * QUARTER)
        if EARLY:
            index = _indices(indices, first + ROWS, entries, 8, P)
        wait(ring.empty, turn - P.stages, P)
        for part in gl.static_range(4):
            target = ring.tiles.index(stage_of(turn, P) * 4 + part)
            async_copy.async_copy_global_to_shared(target, source + part * QUARTER, live, ".cg")
        _mark(ring, _bits(live), turn, P)
        _publish(ring, turn, P)
        if not EARLY:
            index = _indices(indices, first + ROWS, entries, 8, P)


@jit()
def _widen(job: Job, ring: Ring, indices: gl.tensor, entries: gl.tensor, turn: gl.tensor, P: gl.constexpr) -> None:
    """An item's FP8 rows. They pass through registers, one stage arriving while the one before is widened."""
    row, live = _rows(_indices(indices, 0, entries, 16, P), entries, CODES, P)
    index, scales = _indices(indices, ROWS, entries, 16, P), gl.load(job.row_scales + row, live, 0.0)
    codes = _codes(job, row, live, P)
    for first in range(ROWS, gl.maximum(entries, 1) + ROWS, ROWS):
        turn += 1
        gains = ((scales * 2.0**120).to(gl.uint32, bitcast=True) >> 16) * 0x10001
        bits = _bits(live)
        row, live = _rows(index, entries - first, CODES, P)
        index, scales = _indices(indices, first + ROWS, entries, 16, P), gl.load(job.row_scales + row, live, 0.0)
        following = _codes(job, row, live, P)
        wait(ring.empty, turn - P.stages, P)
        for part in gl.static_range(4):
            tile = ring.tiles.index(stage_of(turn, P) * 4 + part)._reinterpret(gl.int32, [ROWS, QUARTER // 2], WORDS)
            if P.packed and part == 3:
                tile.slice(0, QUARTER // 4, 1).store(_widened(codes[3], _halved(gains)))
                tile.slice(QUARTER // 4, QUARTER // 4, 1).store(codes[4])
            else:
                tile.store(_widened(codes[part], gains))
        _mark(ring, bits, turn, P)
        _publish(ring, turn, P)
        codes = following


@jit()
def _widened(codes: gl.tensor, gains: gl.tensor) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(WIDEN, "=r,=r,r,r", [codes, gains], (gl.int32, gl.int32), True, 1)
    return gl.join(low, high).reshape((ROWS, 2 * codes.shape[1]))


@jit()
def _codes(job: Job, row: gl.tensor, live: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """Each quarter's codes, four to a word: as bytes, each would take a register.

    A packed row's last quarter has half as many, and a fifth part has its bf16 pairs.
    """
    first = job.rows + row * (QUARTER + 16 * P.packed)
    codes: gl.tuple = ()
    for part in gl.static_range(3):
        codes += (_words(first + part * QUARTER // 4, live, QUARTER // 4),)
    if P.packed:
        codes += (_words(_halved(first) + 3 * QUARTER // 4, _halved(live), QUARTER // 8),)
    codes += (_words(first + (3 * QUARTER // 4 + 16 * P.packed), live, QUARTER // 4),)
    return codes


@jit()
def _words(first: gl.tensor, live: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return gl.load(first + gl.arange(0, COUNT, gl.SliceLayout(0, first.type.layout))[None, :], live, 0)


@jit()
def _halved(column: gl.tensor) -> gl.tensor:
    """A value for each row, to go with half a quarter's codes."""
    return gl.convert_layout(column, HALF_CODES, assert_trivial=True)
