"""The warpgroups that multiply by MXFP8 or FP4 weights.

Hopper's tensor cores cannot scale every 32 elements. So each code is widened in registers, with its power of two, which
is exact: MXFP8 to bf16, and FP4 to FP8. Only an MMA's M side can come from registers, so the weights always take it.
Warpgroups share out the weights' rows, and none is widened twice.
"""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.gemm.pipeline.nibbles import sum_fp4
from pronk_kernels.gemm.pipeline.store import activated, new_staging, quantize_together, store, store_by_tma, swiglu
from pronk_kernels.gemm.pipeline.work import Job, Ring, advance, extent, live_rows, locate, next_item
from pronk_kernels.gluon import arrive, jit

# Two codes, times their gains. Spread to 16 bits with its sign and shifted, a code is its value / 2^120 in bf16.
WIDEN = gl.constexpr(
    """{ .reg .b32 a; cvt.u32.u16 a, $1;
    prmt.b32 a, a, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0; mul.bf16x2 $0, a, $2; }"""
)


@jit()
def consume_widening(job: Job, ring: Ring, common: gl.tuple, ME: gl.constexpr, P: gl.constexpr) -> None:
    """One warpgroup, which takes the `ME`th 64 columns of each half of a tile.

    A gated FP4 product has one buffer in `common` with the other warpgroup, and none of its own.
    """
    TOGETHER: gl.constexpr = len(common) > 0
    # An FP4 tile's sum can be so short that a fence for each of its stores would show.
    AT_ONCE: gl.constexpr = P.fp4 and not (P.gated or P.scatter)
    BUFFERS: gl.constexpr = P.rows // P.share * P.halves if AT_ONCE else 1
    staging: gl.tuple = ()
    for _ in gl.static_range(0 if TOGETHER else BUFFERS):
        staging += (new_staging(job, 64, P),)
    gdc_wait()
    gdc_launch_dependents()
    tiles, columns, steps = extent(job, P)
    stage, phase = 0, 0
    item, turn = gl.program_id(0), 0
    while item < tiles * columns * P.splits:
        tile, column, split = locate(item, tiles, columns, P)
        count = live_rows(job, tile, P)
        for shares in gl.static_range(1, P.rows // P.share + 1):
            if (count + P.share - 1) // P.share == shares:
                if P.fp4:
                    totals, stage, phase = sum_fp4(ring, stage, phase, steps, job.tiles < 0, shares, ME, P)
                else:
                    totals, stage, phase = _sum_mx(ring, stage, phase, steps, shares, ME, P)
                if TOGETHER:
                    for i in gl.static_range(shares):
                        y = activated(totals[i], totals[shares + i], P).permute((1, 0))
                        quantize_together(y, common[0], job, tile, count, column, i * P.share, ME, P)
                elif AT_ONCE:
                    turned: gl.tuple = ()
                    for i in gl.static_range(len(totals)):
                        turned += (totals[i].permute((1, 0)),)
                    store_by_tma(turned, staging, job, tile, count, column + ME * 64, 0, shares, P)
                else:
                    for i in gl.static_range(shares if P.gated else shares * P.halves):
                        total, place = totals[i].permute((1, 0)), column + i // shares * P.width + ME * 64
                        if P.gated:
                            up = totals[shares + i].permute((1, 0))
                            total = swiglu(total, up, job, tile, count, place, i * P.share, P)
                        store(total, staging[0], job, tile, count, place, split, i % shares * P.share, P)
        item, turn = next_item(job, ring, item, turn)
    if not (P.scatter or TOGETHER):
        tma.store_wait(0)


@jit()
def _sum_mx(
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    SHARES: gl.constexpr,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> Any:
    """The totals [64 columns, rows] of each half for each share of rows, and the ring's next position."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, P.share, 16])
    totals: gl.tuple = ()
    for _ in gl.static_range(P.halves * SHARES):
        totals += (gl.zeros((64, P.share), gl.float32, MMA),)
    for _ in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        running = totals
        for i in gl.static_range(P.depth):
            slot = stage * P.depth + i
            started: gl.tuple = ()
            for half in gl.static_range(P.halves):
                weights = _weights(ring, slot * P.halves + half, ME, gl.DotOperandLayout(0, MMA, 2))
                for share in gl.static_range(SHARES):
                    x = ring.x.index(slot).slice(share * P.share, P.share).permute((1, 0))
                    started += (warpgroup_mma(weights, x, running[half * SHARES + share], is_async=True),)
            running = started
        done = warpgroup_mma_wait(0, running)
        totals = (done,) if P.halves * SHARES == 1 else done
        arrive(ring.empty.index(stage))
        stage, phase = advance(stage, phase, P)
    return totals, stage, phase


@jit()
def _weights(ring: Ring, box: gl.tensor, ME: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """64 rows of 128 weights."""
    codes = ring.w.index(box).slice(ME * 64, 64).load(LAYOUT).to(gl.int8, bitcast=True)
    words = ring.w_scales.index(box).slice(ME * 64, 64).load(gl.SliceLayout(1, LAYOUT))[:, None]
    group = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :] >> 5
    gains = ((words >> 8 * group & 255) + 120 << 7).to(gl.int16)  # 2^(e - 7) in bf16
    return gl.inline_asm_elementwise(WIDEN, "=r,h,r", [codes, gains], gl.bfloat16, True, 2)
