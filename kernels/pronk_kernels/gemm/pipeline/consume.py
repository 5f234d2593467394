"""The warpgroups that multiply operands of one type.

Tensor cores keep only about 14 bits when they sum FP8 products, and scales change every 128 along K. So each such step
is multiplied into a `part` of its own, which is then scaled and added to the float32 total.
"""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.gemm.pipeline.store import new_staging, store, swiglu
from pronk_kernels.gemm.pipeline.work import Job, Ring, advance, before, extent, live_rows, locate, next_item
from pronk_kernels.gluon import arrive, jit, now


@jit()
def consume(job: Job, ring: Ring, ME: gl.constexpr, P: gl.constexpr) -> None:
    """One warpgroup, which takes the `ME`th share of each tile's rows."""
    SHAPE: gl.constexpr = (P.width, P.share) if P.swap else (P.share, P.width)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE[1], 2 * P.vector])
    FIRST_ROW: gl.constexpr = ME * P.share
    staging = new_staging(job, P.width, P)
    gdc_wait()
    gdc_launch_dependents()
    tiles, columns, steps = extent(job, P)
    stage, phase = 0, 0
    item, turn = gl.program_id(0), 0
    while item < tiles * columns * P.splits:
        tile, column, split = locate(item, tiles, columns, P)
        count = live_rows(job, tile, P)
        if count > FIRST_ROW:
            zeros = gl.zeros(SHAPE, gl.float32, MMA)
            if P.halves == 2 and job.w_scales is not None:
                left, right, stage, phase = sum_wide(zeros, ring, stage, phase, steps, job.tiles < 0, ME, P)
            else:
                left, right, stage, phase = _sum(zeros, ring, stage, phase, steps, job.w_scales is not None, ME, P)
            if P.gated:
                left = swiglu(left, right, job, tile, count, column, FIRST_ROW, P)
            store(left.permute((1, 0)) if P.swap else left, staging, job, tile, count, column, split, FIRST_ROW, P)
            if P.halves == 2 and not P.gated:
                store(right, staging, job, tile, count, column + P.width, split, FIRST_ROW, P)
        elif ME > 0 and count > 0:  # a half-empty tile
            stage, phase = skip(ring, stage, phase, steps, P)
        item, turn = next_item(job, ring, item, turn)
    if not P.scatter:
        tma.store_wait(0)


@jit()
def skip(ring: Ring, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, P: gl.constexpr) -> Any:
    """Frees an item's stages unread."""
    for _ in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        arrive(ring.empty.index(stage))
        stage, phase = advance(stage, phase, P)
    return stage, phase


@jit()
def _start(
    total: gl.tensor, add: gl.tensor, ring: Ring, slot: gl.tensor, HALF: gl.constexpr, ME: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """Starts the MMAs of one 128-byte step."""
    x, w = ring.x.index(slot).slice(ME * P.share, P.share), ring.w.index(slot * P.halves + HALF)
    return warpgroup_mma(w if P.swap else x, (x if P.swap else w).permute((1, 0)), total, use_acc=add, is_async=True)


@jit()
def _scale(
    like: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    STEP: gl.constexpr,
    HALF: gl.constexpr,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> gl.tensor:
    """The product of both operands' scales, shaped to multiply `like`."""
    AXIS: gl.constexpr = 0 if P.swap else 1
    LAYOUT: gl.constexpr = gl.SliceLayout(AXIS, like.type.layout)
    x_scale = ring.x_scales.index(stage * P.depth + STEP).slice(ME * P.share, P.share).load(LAYOUT)
    return gl.expand_dims(x_scale * ring.w_scales.index(stage).slice(STEP * P.halves + HALF, 1).load(LAYOUT), AXIS)


@jit()
def _sum(
    zeros: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    FP8: gl.constexpr,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> Any:
    """A tile's two halves, and the ring's next position. A stage's MMAs start together, to pay their latency once."""
    left, right = zeros, zeros
    for _ in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        if FP8:
            parts: gl.tuple = ()
            scales: gl.tuple = ()
            for i in gl.static_range(P.depth):
                parts += (_start(zeros, False, ring, stage * P.depth + i, 0, ME, P),)
            for i in gl.static_range(P.depth):
                scales += (_scale(zeros, ring, stage, i, 0, ME, P),)
            done = warpgroup_mma_wait(0, parts)
            arrive(ring.empty.index(stage))
            for i in gl.static_range(P.depth):
                left += (done if P.depth == 1 else done[i]) * scales[i]
        else:
            for i in gl.static_range(P.depth):
                left = _start(left, True, ring, stage * P.depth + i, 0, ME, P)
                if P.halves == 2:
                    right = _start(right, True, ring, stage * P.depth + i, 1, ME, P)
            if P.halves == 2:
                left, right = warpgroup_mma_wait(0, (left, right))
            else:
                left = warpgroup_mma_wait(0, (left,))
            arrive(ring.empty.index(stage))
        stage, phase = advance(stage, phase, P)
    return left, right, stage, phase


@jit()
def sum_wide(
    zeros: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    never: gl.tensor,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> Any:
    """`_sum` for FP8 tiles of 256 weights, which at 128 rows are bound by arithmetic.

    The tensor cores stay busy only if one warpgroup gets from an MMA's end to its next one while the other's runs. So
    nothing but the scaling stands between them: waits, barriers and loads of scales all hide behind something else.

    Two totals and one part fill the registers. `never` is false, but the compiler cannot know: it keeps each MMA in
    the last part's registers, where it would otherwise start one early and spill.
    """
    left, right, part = zeros, zeros, zeros
    AXIS: gl.constexpr = 0 if P.swap else 1
    right_scale = gl.expand_dims(gl.zeros((P.share,), gl.float32, gl.SliceLayout(AXIS, zeros.type.layout)), AXIS)
    gl.thread_barrier()  # or Triton puts one at the top of the loop, for the sake of the last tile's store
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        right = now(right + part * right_scale)
        running = _start(part, never, ring, stage, 0, ME, P)
        arrive(ring.empty.index(before(stage, P)), step > 0)
        left_scale, right_scale = _scale(zeros, ring, stage, 0, 0, ME, P), _scale(zeros, ring, stage, 0, 1, ME, P)
        part = warpgroup_mma_wait(0, (running,))
        left = now(left + part * left_scale)
        part = warpgroup_mma_wait(0, (_start(part, never, ring, stage, 1, ME, P),))
        stage, phase = advance(stage, phase, P)
    arrive(ring.empty.index(before(stage, P)))
    return left, right + part * right_scale, stage, phase
