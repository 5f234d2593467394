"""Starts the product kernel, and gives each of its warps a job."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pronk_kernels.activation import Swiglu
from pronk_kernels.gemm.fp8 import BLOCK, Matrix
from pronk_kernels.gemm.pipeline.consume import consume
from pronk_kernels.gemm.pipeline.load import load_rows, load_weights, publish_rows
from pronk_kernels.gemm.pipeline.ragged import describe
from pronk_kernels.gemm.pipeline.widen import consume_widening
from pronk_kernels.gemm.pipeline.work import DRAWN, Job, Plan, Ring
from pronk_kernels.gemm.tiling import Tiling
from pronk_kernels.gluon import jit
from pronk_kernels.op import multiprocessors

_plan = cache(Plan)  # Triton compares a launch's constants with its variants', and one same object is quickest


class Groups(NamedTuple):
    """Row tiles of one expert each, as int32 on the device. With `experts` alone, each tile is one pair."""

    experts: Tensor  # [tiles]; -1 is padding
    counts: Tensor | None = None  # [tiles]
    pairs: Tensor | None = None  # [tiles x rows]
    used: Tensor | None = None  # [1]: only the first tiles are filled in


class Gate(NamedTuple):
    """SwiGLU, as the epilogue of a product whose weights hold the gate's rows and then the up rows."""

    form: Swiglu
    pair_weights: Tensor


def multiply(
    x: Matrix,
    weight: Matrix,
    out: Matrix,
    tiling: Tiling,
    groups: Groups | None = None,
    *,
    pairs_per_row: int = 0,
    scatter: bool = False,
    gate: Gate | None = None,
    ticket: Tensor | None = None,
    early: bool = True,
) -> None:
    """Writes x [rows, K] @ weight [N, K]^T to `out`; with `groups`, each tile by its own of weight [experts, N, K].

    Rows of `x` and `out` lie in the order of the tiles, unless `pairs_per_row` gathers them or `scatter` sends them to
    their pairs. A `swapped` tiling always scatters, and it alone gathers x's scales too. With splits, `out` is
    [splits, rows, N]. `weight` and `out` are contiguous, and all rows start at multiples of 16 bytes.

    A `ticket` is an int32 zero, which the call uses up: blocks then draw their work from it, as they become free. No
    tile may then be padding.

    The launch overlaps the kernel before it, and after `swiglu` the one before that too. If `early`, those must not
    write `weight`, `groups` or `ticket`.
    """
    n, k, mx, fp4 = weight.values.shape[-2], weight.k, weight.mx, weight.fp4
    widen = mx or fp4
    vector, x_vector = 16 // weight.values.element_size(), 16 // x.values.element_size()
    if n % (unit := 8 if weight.scales is None else BLOCK) or k % unit:
        raise ValueError(f"the sides of this weight must be multiples of {unit}, not {n} x {k}")
    if x.values.shape[1] != k or x.values.stride(1) != 1 or x.values.stride(0) % x_vector:
        raise ValueError(f"x needs 16-byte aligned rows of {k}, not {x.values.shape} with strides {x.values.stride()}")
    if fp4 and (groups is None or x.scales is None or weight.scales is None or not weight.scales.is_contiguous()):
        raise ValueError("FP4 weights must be experts' with contiguous scales, and need x in block FP8")
    if fp4 and gate and (out.scales is None or n % (2 * BLOCK) or scatter or tiling.swapped):
        raise ValueError("a gated FP4 product writes whole blocks of FP8, in the order of its wide tiles")
    share, width, out_rows = min(tiling.rows, 64), min(tiling.columns, 128), out.values.shape[-2]
    scatter, x_by_tma = scatter or tiling.swapped, tiling.columns > width and not pairs_per_row
    consumers = width // 64 if widen else tiling.rows // share
    plan = _plan(
        rows=tiling.rows,
        share=share,
        consumers=consumers,
        mx=mx,
        fp4=fp4,
        widen=widen,
        swap=tiling.swapped,
        halves=tiling.columns // width,
        width=width,
        depth=tiling.depth,
        stages=tiling.stages,
        splits=tiling.splits,
        band=tiling.band,
        blocks=tiling.blocks,
        vector=vector,
        x_vector=x_vector,
        pairs_per_row=pairs_per_row,
        x_by_tma=x_by_tma,
        scatter=scatter,
        gated=gate is not None,
        **(gate.form if gate else Swiglu())._asdict(),
        early=early,
    )
    tiles = groups.experts.numel() if groups else triton.cdiv(out_rows, tiling.rows)
    items = tiles * triton.cdiv(n, tiling.columns) * tiling.splits
    lines = weight.values.view(-1, k).view(torch.int32) if fp4 else weight.values.view(-1, k)  # FP4: two rows each
    box = [width // 2 if fp4 else width, 128 // lines.element_size()]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * lines.element_size())
    # The average over a block's threads: consumers get what the loaders give up. An SM holds two blocks if one consumer
    # leaves it at 80, or two at 64.
    registers = 128 // tiling.blocks if consumers == 2 else 112 if not tiling.swapped else 80 if widen else 64
    _multiply[(min(items, multiprocessors(out.values.device) * tiling.blocks),)](
        describe(x.values, tiling.rows, 8 * vector) if x_by_tma else x.values,
        x.scales,
        TensorDescriptor.from_tensor(lines, box, layout),
        weight.scales,
        out.values if scatter or (fp4 and gate) else describe(out.values, share, 64 if widen else width),
        out.scales,
        gate.pair_weights if gate else None,
        *(groups or (None,) * 4),
        ticket,
        tiles,
        out_rows,
        n // 8,
        k // vector,
        x.values.stride(0) // x_vector,
        *_scale_strides(x, weight),
        plan,
        maxnreg=registers,
        launch_pdl=True,
    )


def _scale_strides(x: Matrix, weight: Matrix) -> tuple[int, ...]:
    if weight.scales is None or not weight.mx:
        return (0, 0) if x.scales is None else x.scales.stride()
    if weight.scales.stride(-2) != 1:
        raise ValueError(f"MXFP8 exponents must be column-major, not with strides {weight.scales.stride()}")
    return 1, weight.scales.stride(-1) // 4


@jit(*Job._fields[Job._fields.index("tiles") :])
def _multiply(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    pair_weights: gl.tensor,
    tile_experts: gl.tensor,
    tile_counts: gl.tensor,
    tile_pairs: gl.tensor,
    used_tiles: gl.tensor,
    ticket: gl.tensor,
    tiles: gl.tensor,
    out_rows: gl.tensor,
    n_eights: gl.tensor,
    k_vectors: gl.tensor,
    x_stride_vectors: gl.tensor,
    scale_row_stride: gl.tensor,
    scale_step_stride: gl.tensor,
    P: gl.constexpr,
) -> None:
    # Assigning a tuple that holds None fails in Triton 3.6, so the job is built in a call.
    _specialize(
        Job(
            *(x, x_scales, w, w_scales, out, out_scales, pair_weights),
            *(tile_experts, tile_counts, tile_pairs, used_tiles, ticket, tiles, out_rows),
            *(n_eights, k_vectors, x_stride_vectors, scale_row_stride, scale_step_stride),
        ),
        P,
    )


@jit()
def _specialize(job: Job, P: gl.constexpr) -> None:
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    SLOTS: gl.constexpr = P.stages * P.depth
    X: gl.constexpr = gl.bfloat16 if P.mx else gl.float8e4nv if P.fp4 else job.w.dtype
    ring = Ring(
        gl.allocate_shared_memory(X, [SLOTS, P.rows, 8 * P.vector], gl.NVMMASharedLayout(128, X.primitive_bitwidth)),
        gl.allocate_shared_memory(gl.float32, [SLOTS, P.rows], FLAT),
        gl.allocate_shared_memory(
            job.w.dtype, [SLOTS * P.halves, job.w.block_shape[0], job.w.block_shape[1]], job.w.layout
        ),
        gl.allocate_shared_memory(gl.int32, [SLOTS * P.halves, P.width], FLAT)
        if P.widen
        else gl.allocate_shared_memory(gl.float32, [P.stages, P.depth * P.halves], FLAT),
        gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int32, [DRAWN, 1], FLAT),
        gl.allocate_shared_memory(gl.int64, [DRAWN, 1], mbarrier.MBarrierLayout()),
    )
    common: gl.tuple = ()
    if P.fp4 and P.gated:  # for `quantize_together`
        common = (gl.allocate_shared_memory(gl.float32, [P.share, P.width], gl.NVMMASharedLayout(128, 32)),)
    if job.ticket is not None:
        gl.static_assert(P.stages + 2 <= DRAWN)
        for turn in gl.static_range(DRAWN):
            mbarrier.init(ring.drawn.index(turn), 1)
    for stage in gl.static_range(P.stages):
        # Every thread that copies arrives for itself. Each operand's TMA or publisher arrives once.
        mbarrier.init(ring.landed.index(stage), 128)
        mbarrier.init(ring.full.index(stage), 2 + 128 * P.x_by_tma + 32 * (job.w_scales is not None))
        mbarrier.init(ring.empty.index(stage), P.consumers)
    fence_async_shared()
    # The first job runs in the block's own four warps. The lists give the others' warps, and their registers.
    if P.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (job, ring, common, 0, P)),
                (load_rows, (job, ring, P)),
                (load_weights, (job, ring, P)),
                (publish_rows, (job, ring, P)),
            ],
            [4, 1, 1],
            [40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (job, ring, common, 0, P)),
                (_consume, (job, ring, common, 1, P)),
                (load_rows, (job, ring, P)),
                (load_weights, (job, ring, P)),
                (publish_rows, (job, ring, P)),
            ],
            [4, 4, 1, 1],
            [224 if P.blocks == 1 else 96, 40, 24, 24],
        )


@jit()
def _consume(job: Job, ring: Ring, common: gl.tuple, ME: gl.constexpr, P: gl.constexpr) -> None:
    if P.widen:
        consume_widening(job, ring, common, ME, P)
    else:
        consume(job, ring, ME, P)
