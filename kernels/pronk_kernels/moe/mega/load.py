"""The two warps that fill the ring."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from pronk_kernels.collectives.peers import wait_for
from pronk_kernels.gemm.pipeline.ragged import box_of, corner_of
from pronk_kernels.gemm.pipeline.work import Ring, advance
from pronk_kernels.gluon import jit
from pronk_kernels.moe.mega.work import (
    BY_TILE,
    TICKET,
    Job,
    Product,
    count_rows,
    decode,
    encode,
    find,
    lanes,
    locate,
    pick,
    post,
    posted,
)


@jit()
def load_weights(job: Job, ring: Ring, P: gl.constexpr) -> None:
    """Draws the block's items too. It waits for no rows, so weights stream while those are on their way."""
    gdc_wait()
    totals = count_rows(job.box, P)
    needs = gl.cdiv(totals, P.rows)
    tiles = gl.minimum(gl.sum(needs, 0), job.tiles)
    item, turn, stage, phase = gl.program_id(0), 0, 0, 1
    while item < tiles * (P.inner // 128 + P.hidden // 256):
        second, tile, column = locate(item, tiles, job.lag, P)
        expert, index = find(tile, needs)
        count = gl.minimum(pick(totals, expert) - index * P.rows, P.rows)
        post(ring, turn, encode(second, tile, column, count))
        if second:
            stage, phase = _weights(job.second, expert * P.hidden + column * 256, 128, P.inner, ring, stage, phase, P)
        else:
            row = expert * 2 * P.inner + column * 128
            stage, phase = _weights(job.first, row, P.inner, P.hidden, ring, stage, phase, P)
        item, turn = gl.num_programs(0) + gl.atomic_add(job.counters + TICKET, 1, sem="relaxed"), turn + 1
    post(ring, turn, 0)


@jit()
def _weights(
    product: Product,
    row: gl.tensor,
    APART: gl.constexpr,
    K: gl.constexpr,
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    P: gl.constexpr,
) -> Any:
    """The 128 rows from `row` on, and those `APART` further."""
    scales = product.w_scales + (row + lanes(2) * APART) // 128 * (K // 128)
    for step in range(K // 128):
        full = ring.full.index(stage)
        mbarrier.wait(ring.empty.index(stage), phase)
        mbarrier.expect(full, 256 * 128)
        for half in gl.static_range(2):
            corner = [row + half * APART, step * 128]
            tma.async_copy_global_to_shared(product.w, corner, full, ring.w.index(stage * 2 + half))
        async_copy.async_copy_global_to_shared(ring.w_scales.index(stage), scales + step)
        async_copy.mbarrier_arrive(full, increment_count=False)
        stage, phase = advance(stage, phase, P)
    return stage, phase


@jit()
def load_rows(job: Job, ring: Ring, P: gl.constexpr) -> None:
    code, turn, stage, phase = posted(ring, 0), 0, 0, 1
    while code > 0:
        second, tile, _, count = decode(code)
        # Dispatch counts rows. Each warpgroup that has some counts its items of the first product.
        wanted = gl.where(second, P.inner // 128 * gl.cdiv(count, P.share), count)
        wait_for(job.counters + BY_TILE + 2 * tile + second.to(gl.int32), wanted, job.box.patience, "gpu")
        gl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], gl.int32, False, 1)
        gl.thread_barrier()
        if second:
            stage, phase = _rows(job.second, tile, count, P.inner, ring, stage, phase, P)
        else:
            stage, phase = _rows(job.first, tile, count, P.hidden, ring, stage, phase, P)
        code, turn = posted(ring, turn + 1), turn + 1


@jit()
def _rows(
    product: Product,
    tile: gl.tensor,
    count: gl.tensor,
    K: gl.constexpr,
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    P: gl.constexpr,
) -> Any:
    row = gl.arange(0, P.rows, gl.BlockedLayout([4], [32], [1], [0]))
    scales = product.x_scales + tile * (K // 128 * P.rows) + row
    for step in range(K // 128):
        full = ring.full.index(stage)
        mbarrier.wait(ring.empty.index(stage), phase)
        mbarrier.expect(full, P.rows * 128)
        corner = corner_of(tile * P.rows, count, 0, step * 128)
        tma.async_copy_global_to_shared(product.x, corner, full, box_of(ring.x.index(stage), product.x))
        async_copy.async_copy_global_to_shared(ring.x_scales.index(stage), scales + step * P.rows, cache_modifier=".cg")
        async_copy.mbarrier_arrive(full, increment_count=False)
        stage, phase = advance(stage, phase, P)
    return stage, phase
