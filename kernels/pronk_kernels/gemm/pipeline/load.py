"""The warps that fill the ring."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from pronk_kernels.gemm.pipeline.ragged import box_of, corner_of
from pronk_kernels.gemm.pipeline.work import (
    Job,
    Ring,
    advance,
    draw_item,
    extent,
    live_rows,
    locate,
    next_item,
    pairs_of,
)
from pronk_kernels.gluon import jit


@jit()
def load_weights(job: Job, ring: Ring, P: gl.constexpr) -> None:
    """One warp. If the plan is `early`, it fills the ring while the kernel before this one still runs."""
    if not P.early:
        gdc_wait()
    BOXES: gl.constexpr = P.depth * P.halves
    tiles, columns, steps = extent(job, P)
    stage, phase = 0, 1
    apart = job.n_eights * 4 if P.gated else P.width  # from the first half to the second
    item, turn = gl.program_id(0), 0
    while item < tiles * columns * P.splits:
        tile, column, split = locate(item, tiles, columns, P)
        expert = 0 if job.tile_experts is None else gl.load(job.tile_experts + tile)
        if expert >= 0:
            # A tile past N reads zeros or the next expert's rows. Those columns are never stored.
            row = expert * job.n_eights * 8 + column
            if P.widen:
                words = gl.arange(0, P.width, gl.BlockedLayout([P.width // 32], [32], [1], [0]))
            elif job.w_scales is not None:
                box, blocks = gl.arange(0, BOXES, gl.BlockedLayout([1], [32], [1], [0])), job.n_eights // 16
                block = expert * blocks + gl.minimum((column + box % P.halves * apart) // 128, blocks - 1)
                scales = job.w_scales + (block * (job.k_vectors // 8) + box // P.halves)
            for step in range(split * steps, (split + 1) * steps):
                full = ring.full.index(stage)
                mbarrier.wait(ring.empty.index(stage), phase)
                mbarrier.expect(full, BOXES * job.w.block_type.nbytes)
                for i in gl.static_range(BOXES):
                    corner = [row + i % P.halves * apart, (step * P.depth + i // P.halves) * job.w.block_shape[1]]
                    if P.fp4:
                        corner = [corner[0] >> 1, corner[1]]  # two rows share a line
                    tma.async_copy_global_to_shared(job.w, corner, full, ring.w.index(stage * BOXES + i))
                    if P.widen:  # a half past N takes the first one's
                        first = row + gl.where(column + apart < job.n_eights * 8, i % P.halves * apart, 0)
                        k = step * P.depth + i // P.halves
                        if P.fp4:
                            first = ((first >> 7) * (job.k_vectors // 8) + k) * 128 + (first >> 6 & 1) * 64
                        else:
                            first += k * job.scale_step_stride * 4
                        target = ring.w_scales.index(stage * BOXES + i)
                        async_copy.async_copy_global_to_shared(target, job.w_scales + first + words)
                if job.w_scales is not None:
                    if not P.widen:
                        async_copy.async_copy_global_to_shared(ring.w_scales.index(stage), scales + step * P.depth)
                    async_copy.mbarrier_arrive(full, increment_count=False)
                stage, phase = advance(stage, phase, P)
        if job.ticket is not None:
            draw_item(job, ring, turn)
        item, turn = next_item(job, ring, item, turn)


@jit()
def load_rows(job: Job, ring: Ring, P: gl.constexpr) -> None:
    """Four warps. Rows that do not exist become zeros.

    Hopper's TMA cannot gather and is slow to write those zeros, so mostly each thread copies 16 bytes at a time.
    """
    if not P.early:
        gdc_wait()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, P.x_vector], [4, 8], [4, 1], [1, 0])
    STEP: gl.constexpr = 8 * P.vector
    tiles, columns, steps = extent(job, P)
    stage, phase = 0, 1
    row = gl.arange(0, P.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))[None, :]
    scale_row = gl.arange(0, P.rows, gl.BlockedLayout([1], [32], [4], [0]))
    item, turn = gl.program_id(0), 0
    while item < tiles * columns * P.splits:
        tile, _, split = locate(item, tiles, columns, P)
        count = live_rows(job, tile, P)
        if not P.x_by_tma:
            source = _source(job, tile, row, P.pairs_per_row, P)
            values = job.x + ((source * job.x_stride_vectors).to(gl.int64) * P.x_vector + column)
        if job.x_scales is not None:
            scale_source = _source(job, tile, scale_row, P.pairs_per_row if P.swap else 0, P)
            scales = job.x_scales + scale_source * job.scale_row_stride
        gdc_wait()  # after the tile's own loads, which an early plan need not wait for
        if count > 0:
            for step in range(split * steps, (split + 1) * steps):
                mbarrier.wait(ring.empty.index(stage), phase)
                barrier = (ring.full if P.x_by_tma else ring.landed).index(stage)
                if P.x_by_tma:
                    mbarrier.expect(barrier, P.depth * P.rows * STEP * 16 // P.x_vector)
                for i in gl.static_range(P.depth):
                    k, slot = step * P.depth + i, stage * P.depth + i
                    if P.x_by_tma:
                        corner = corner_of(tile * P.rows, count, 0, k * STEP)
                        tma.async_copy_global_to_shared(job.x, corner, barrier, box_of(ring.x.index(slot), job.x))
                    else:
                        live = row < count
                        if job.w_scales is None:
                            live &= column < job.k_vectors * P.vector - k * STEP
                        async_copy.async_copy_global_to_shared(ring.x.index(slot), values + k * STEP, live, ".cg")
                    if job.x_scales is not None:
                        place = scales + k * job.scale_step_stride
                        async_copy.async_copy_global_to_shared(ring.x_scales.index(slot), place, scale_row < count)
                async_copy.mbarrier_arrive(barrier, increment_count=False)
                stage, phase = advance(stage, phase, P)
        item, turn = next_item(job, ring, item, turn)


@jit()
def publish_rows(job: Job, ring: Ring, P: gl.constexpr) -> None:
    """One warp. Threads' copies and the MMAs' reads go through different proxies, so a fence must lie between them.

    Any thread on the way may execute it. This warp spares the consumers, and has nothing to do if TMA loads x.
    """
    gdc_wait()
    tiles, columns, steps = extent(job, P)
    stage, phase = 0, 0
    item, turn = gl.program_id(0), 0
    while item < (0 if P.x_by_tma else tiles * columns * P.splits):
        if live_rows(job, locate(item, tiles, columns, P)[0], P) > 0:
            for _ in range(steps):
                mbarrier.wait(ring.landed.index(stage), phase)
                fence_async_shared()
                mbarrier.arrive(ring.full.index(stage))
                stage, phase = advance(stage, phase, P)
        item, turn = next_item(job, ring, item, turn)


@jit()
def _source(job: Job, tile: gl.tensor, row: gl.tensor, PAIRS_PER_ROW: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    return tile * P.rows + row if PAIRS_PER_ROW == 0 else pairs_of(job, tile, row, P).to(gl.uint32) // PAIRS_PER_ROW
