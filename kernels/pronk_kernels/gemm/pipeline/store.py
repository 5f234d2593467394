"""Epilogues: from a warpgroup's accumulators to global memory."""

from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pronk_kernels.gemm.pipeline.ragged import box_of, corner_of
from pronk_kernels.gemm.pipeline.work import Job, pairs_of
from pronk_kernels.gluon import jit, now


@jit()
def new_staging(job: Job, WIDTH: gl.constexpr, P: gl.constexpr) -> gl.shared_memory_descriptor:
    OUT: gl.constexpr = job.out.dtype.element_ty if P.scatter else job.out.dtype
    return gl.allocate_shared_memory(OUT, [P.share, WIDTH], gl.NVMMASharedLayout.get_default_for([P.share, WIDTH], OUT))


@jit()
def swiglu(
    gate: gl.tensor,
    up: gl.tensor,
    job: Job,
    tile: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
    FIRST_ROW: gl.constexpr,
    P: gl.constexpr,
) -> gl.tensor:
    """Clamped SwiGLU, times each pair's weight. For an FP8 output, stores the rows' scales and returns their codes."""
    ROWS: gl.constexpr = gl.SliceLayout(1, gate.type.layout)
    # With weights on the MMA's M side a thread holds 16 rows: too many to look up for itself.
    row = FIRST_ROW + gl.arange(0, P.share, gl.BlockedLayout([1], [32], [4], [0]) if P.widen else ROWS)
    weight = gl.load(job.pair_weights + pairs_of(job, tile, row, P), row < count, 0.0)
    weight = gl.convert_layout(weight, ROWS)
    y = activated(gate, up, P)
    if job.out_scales is None:
        y *= weight[:, None]
    else:
        y = quantized(y, weight, job.out_scales + (column // 128 * job.out_rows + tile * P.rows + row))
    return y


@jit()
def activated(gate: gl.tensor, up: gl.tensor, P: gl.constexpr) -> gl.tensor:
    if P.limit is not None:
        gate, up = gl.minimum(gate, P.limit), tl.clamp(up, -P.limit, P.limit)
    # sigmoid(x) = (tanh(x/2) + 1) / 2 takes one special-function instruction instead of two. Its error is 2^-12.
    half = gate * 0.5
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half * P.alpha], gl.float32, True, 1)
    return (half * tanh + half) * (up + P.shift if P.shift != 0 else up)


@jit()
def quantized(y: gl.tensor, weight: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Stores each row's scale, times its `weight`, and returns its codes before rounding."""
    scale = gl.maximum(gl.max(gl.abs(y), 1), 1e-10) / 448
    gl.store(scales, scale * weight)
    return y * (1 / scale)[:, None]


@jit()
def quantize_together(
    y: gl.tensor,
    common: gl.shared_memory_descriptor,
    job: Job,
    tile: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
    FIRST_ROW: gl.constexpr,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> None:
    """Stores 64 rows as FP8, where each of two warpgroups has 64 of the 128 columns that share a scale.

    They pass through `common`, and each warpgroup takes 32 whole rows back.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1])
    # Without `now`, addresses are worked out before the inner loop, which has no registers for them.
    row = now(FIRST_ROW + ME * 32 + gl.arange(0, 32, gl.SliceLayout(1, LAYOUT)))
    weight = gl.load(job.pair_weights + pairs_of(job, tile, row, P), row < count, 0.0)
    _meet()  # both have read the last rows
    common.slice(ME * 64, 64, 1).store(y)
    _meet()
    place = tile * P.rows + row
    scales = job.out_scales + (column // 128 * job.out_rows + place)
    codes = quantized(common.slice(ME * 32, 32).load(LAYOUT), weight, scales).to(gl.float8e4nv)
    columns = column + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    width = job.n_eights // 4 * 16  # half of N, in a form that shows its alignment
    gl.store(job.out + (place.to(gl.int64)[:, None] * width + columns), codes, (row < count)[:, None])


@jit()
def _meet() -> None:
    """A barrier for both consumer warpgroups. Triton's own are numbered from 0 to 5, and order the memory accesses."""
    gl.thread_barrier()
    gl.inline_asm_elementwise("barrier.sync 8, 256;", "=r", [], gl.int32, False, 1)
    gl.thread_barrier()


@jit()
def spread(staging: gl.shared_memory_descriptor) -> Any:
    """Its rows and its columns, dealt out so that a thread has 16 bytes and eight threads a line."""
    VECTOR: gl.constexpr = 128 // staging.dtype.primitive_bitwidth
    LANES: gl.constexpr = min(8, staging.shape[1] // VECTOR)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0])
    rows = gl.arange(0, staging.shape[0], gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, staging.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]


@jit()
def store(
    values: gl.tensor,
    staging: gl.shared_memory_descriptor,
    job: Job,
    tile: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
    split: gl.tensor,
    FIRST_ROW: gl.constexpr,
    P: gl.constexpr,
) -> None:
    """Accumulators hold two neighbouring columns a thread, so they pass through `staging`, which is swizzled."""
    values = values.to(staging.dtype)
    if P.scatter:
        row, columns = spread(staging)
        row += FIRST_ROW
        target = (pairs_of(job, tile, row, P) + split * job.out_rows).to(gl.int64)
        n, columns = job.n_eights * 8, column + columns
        staging.store(values)
        gl.store(job.out + (target * n + columns), staging.load(row.type.layout), (row < count) & (columns < n))
    else:
        store_by_tma((values,), (staging,), job, tile, count, column, FIRST_ROW, 1, P)


@jit()
def store_by_tma(
    values: gl.tuple,
    staging: gl.tuple,
    job: Job,
    tile: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
    FIRST_ROW: gl.constexpr,
    SHARES: gl.constexpr,
    P: gl.constexpr,
) -> None:
    """Stores `SHARES` shares of rows for each half, with a buffer for each and one fence for all.

    The warpgroup goes on to its next tile while TMA drains this one.
    """
    tma.store_wait(0)
    gl.thread_barrier()
    for i in gl.static_range(len(values)):
        staging[i].store(values[i].to(staging[i].dtype))
    fence_async_shared()
    gl.thread_barrier()
    for i in gl.static_range(len(values)):
        corner = corner_of(tile * P.rows, count, FIRST_ROW + i % SHARES * P.share, column + i // SHARES * P.width)
        tma.async_copy_shared_to_global(job.out, corner, box_of(staging[i], job.out))
