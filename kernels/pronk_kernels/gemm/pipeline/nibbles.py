"""The inner loop for FP4 weights, as `gemm/fp4.py` packs them.

One MMA takes 32 along K, which is one group, and a thread gives it eight weights of a row, which is one word. So the
group's eight magnitudes are built as E4M3 in two registers, and `prmt` looks up four weights at a time.
"""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from pronk_kernels.gemm.pipeline.work import Ring, advance, before
from pronk_kernels.gluon import arrive, jit, now

# From a word of codes ($2), its row's word of scales ($3) and its group's selector ($4), to two words of E4M3.
# Adding 8 to a normal E4M3 number doubles it. The `mad`s and the `shl` go to the multiplier, which has less to do.
WIDEN = gl.constexpr(
    """{ .reg .b32 e, small, large, m, s;
    and.b32 e, $3, 0x0F0F0F0F; prmt.b32 e, e, 0, $4;
    mad.lo.u32 small, e, 0x08080800, 0x14100800; mad.lo.u32 large, e, 0x08080808, 0x24201C18;
    and.b32 m, $2, 0x77777777; prmt.b32 s, small, large, m; lop3.b32 $0, s, $2, 0x80808080, 0xF8;
    shr.u32 m, m, 16; prmt.b32 m, small, large, m; shl.b32 s, $2, 4; lop3.b32 $1, m, s, 0x80808080, 0xF8; }"""
)
LOOP = gl.constexpr("{ .reg .pred p; setp.ne.s32 p, $1, 0; AGAIN: @p nanosleep.u32 0; @p bra.uni AGAIN; }")
SELECTOR = gl.constexpr(0x4440)  # plus j: takes byte j alone
# Over 32 lines of two rows each. A thread reads 16 bytes at a time, and eight threads a whole line.
LINES = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [4, 0]],
        lane_bases=[[0, 4], [0, 8], [0, 16], [1, 0], [2, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[32, 32],
    )
)


@jit()
def sum_fp4(
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    never: gl.tensor,
    SHARES: gl.constexpr,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> Any:
    """The totals [64 columns, rows] of each half for each share of rows, and the ring's next position.

    Each 128 along K go into a part of their own. A thread needs the scales of 16 rows for each, and reading those takes
    as much of shared memory's time as the MMAs do. So both halves pass one share of rows before the next.

    Weights are widened while the last ones multiply, unless the compiler puts that off: other warpgroups then fill the
    gap. With two shares, `never` keeps all parts in the same registers, as in `sum_wide`.
    """
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, P.share, 32])
    BOXES: gl.constexpr = P.depth * P.halves
    AHEAD: gl.constexpr = P.rows == 64  # widen a stage's first weights during the last stage. Other tiles gain nothing
    LATE: gl.constexpr = P.rows == 128  # free a stage during the next one's first MMA
    gl.static_assert(P.stages > 1 or not (AHEAD or LATE))
    part = gl.zeros((64, P.share), gl.float32, MMA)
    totals: gl.tuple = ()  # share by share, until they are returned half by half
    for _ in gl.static_range(P.halves * SHARES):
        totals += (part,)
    if LATE:
        gl.thread_barrier()  # or Triton puts one at the top of the loop
    if AHEAD:
        mbarrier.wait(ring.full.index(stage), phase)
        following = _weights(ring, stage * BOXES, ME)
    for step in range(steps):
        if not AHEAD:
            mbarrier.wait(ring.full.index(stage), phase)
            following = _weights(ring, stage * BOXES, ME)
        next_stage, next_phase = advance(stage, phase, P)
        more = step < steps - 1
        for i in gl.static_range(P.depth):
            slot = stage * P.depth + i
            weights: gl.tuple = ()
            added: gl.tuple = ()
            for share in gl.static_range(SHARES):
                for half in gl.static_range(P.halves):
                    if share == 0:
                        weights += (_operand(following, MMA),)
                    x = ring.x.index(slot).slice(share * P.share, P.share).permute((1, 0))
                    running = warpgroup_mma(
                        weights[half], x, part, use_acc=never if SHARES > 1 else False, is_async=True
                    )
                    if LATE and i + share + half == 0:
                        arrive(ring.empty.index(before(stage, P)), step > 0)
                    if share == 0 and i * P.halves + half + 1 < BOXES:
                        following = _weights(ring, slot * P.halves + half + 1, ME)
                    elif AHEAD:  # after the last stage, its own weights again
                        coming = gl.where(more, next_stage, stage)
                        mbarrier.wait(ring.full.index(coming), gl.where(more, next_phase, phase))
                        following = _weights(ring, coming * BOXES, ME)
                    if half == 0:
                        scales = ring.x_scales.index(slot).slice(share * P.share, P.share).load(gl.SliceLayout(0, MMA))
                    if AHEAD:
                        following = _pinned(following, never)
                    part = warpgroup_mma_wait(0, (running,))
                    added += (now(totals[share * P.halves + half] + part * scales[None, :]),)
            totals = added
        if not LATE:
            arrive(ring.empty.index(stage), more)
        stage, phase = next_stage, next_phase
    # The last stage is still ours, and every word of scales has its row's.
    scaled: gl.tuple = ()
    for half in gl.static_range(P.halves):
        words = ring.w_scales.index(before(stage, P) * BOXES + half).slice(ME * 64, 64).load(gl.SliceLayout(1, MMA))
        scale = (words >> 1 & 0x78000000 | words << 3 & 0x07800000).to(gl.float32, bitcast=True)
        for share in gl.static_range(SHARES):
            scaled += (totals[share * P.halves + half] * scale[:, None],)
    arrive(ring.empty.index(before(stage, P)))
    return scaled, stage, phase


@jit()
def _weights(ring: Ring, box: gl.tensor, ME: gl.constexpr) -> gl.tensor:
    """64 rows of 128 weights, four to a word. Each is already in the thread that needs it, so reshaping is free."""
    words = ring.w.index(box).slice(ME * 32, 32).load(LINES).reshape((64, 4, 4))  # row, thread, group
    LAYOUT: gl.constexpr = words.type.layout
    scales = ring.w_scales.index(box).slice(ME * 64, 64).load(gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    selectors = SELECTOR + gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    operands = words, scales[:, None][:, :, None], selectors[None, :][:, None, :]
    low, high = gl.inline_asm_elementwise(WIDEN, "=r,=r,r,r,r", operands, (gl.int32, gl.int32), True, 1)
    return gl.join(low, high).permute((0, 2, 3, 1)).reshape((64, 32))


@jit()
def _operand(fours: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """Triton has no cast from one word to four bytes. So each word stands in four columns, and one copy is taken."""
    fours = gl.join(fours, fours)
    fours = gl.convert_layout(gl.join(fours, fours).reshape((64, 128)), gl.DotOperandLayout(0, MMA, 4), True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fours], gl.float8e4nv, True, 4)


@jit()
def _pinned(values: gl.tensor, never: gl.tensor) -> gl.tensor:
    """`now`, for ptxas too: it moves nothing past a loop, even one that never runs."""
    values = now(values)
    gl.inline_asm_elementwise(LOOP, "=r,r", [never.to(gl.int32)], gl.int32, False, 1)
    return values
