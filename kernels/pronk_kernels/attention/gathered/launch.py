"""Starts the kernel, and gives each of its warpgroups a job."""

import math
from functools import cache

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pronk_kernels.attention.gathered.consume import add, score
from pronk_kernels.attention.gathered.load import load
from pronk_kernels.attention.gathered.work import DIM, FLAT, QUARTER, RESULT, ROWS, TILE, Job, Plan, Ring
from pronk_kernels.attention.merge import merge_splits
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.gluon import barriers, jit
from pronk_kernels.op import multiprocessors

_plan = cache(Plan)


def gather(q: Tensor, rows: Matrix, indices: Tensor, lengths: Tensor | None, pool: int, scale: float) -> Tensor:
    """`sparse_attention`, if `pool` is 1. Otherwise `indices` are from `select_pools`, and `lengths` are positions."""
    (tokens, heads, _), width, fp8 = q.shape, indices.shape[1], rows.scales is not None
    if heads % 8:
        return gather(F.pad(q, (0, 0, 0, -heads % 8)), rows, indices, lengths, pool, scale)[:, :heads].contiguous()
    out, blocks = torch.empty_like(q), multiprocessors(q.device)
    if not out.numel():
        return out
    # 64 heads leave the loader no registers to widen FP8 in, or to find a split.
    share = math.gcd(heads, 32 if fp8 or 2 * tokens * triton.cdiv(heads, 64) <= blocks else 64)
    groups, swap = heads // share, share < 64
    # The merge starts early, on the SMs that are left free. A small one would crowd onto the last few, and be slow.
    # But while every tile can have an SM it gets one, so that a token rounds alike with and without three drafts.
    tiles = triton.cdiv(width * pool, ROWS.value)
    room = blocks * 3 // 4 if tokens * groups <= 8 and tokens * groups * tiles > blocks else blocks
    splits = max(1, min(room // (tokens * groups), tiles))
    items, partial, log_masses = tokens * splits * groups, out, None
    if splits > 1:
        partial = q.new_empty(tokens, splits, heads, DIM)
        log_masses = q.new_empty(tokens, splits, heads, dtype=torch.float32)
    box = [share, QUARTER.value]
    _gather[(min(items, blocks),)](
        TensorDescriptor.from_tensor(q.view(-1, DIM), box, TILE.value),
        rows.values.view(torch.int32) if fp8 else rows.values,
        rows.scales,
        indices,
        lengths,
        TensorDescriptor.from_tensor(partial.view(-1, DIM), box, RESULT.value),
        log_masses,
        indices.new_zeros(1) if items > blocks else None,
        *(scale * math.log2(math.e), items, splits, width),
        # Few heads wait on the gather. Shared memory beyond 164 KiB slows that: it shrinks the L1 that copies use.
        _plan(share, groups, pool, swap, stages=2 if swap else 3, direct=share <= 16, held=0 if swap else 3),
        maxnreg=128,
        launch_pdl=True,
    )
    if log_masses is not None:
        merge_splits(partial, log_masses, out)
    return out


@jit("indices", "lengths", "items", "splits", "width")
def _gather(
    q: gl.tensor,
    rows: gl.tensor,
    row_scales: gl.tensor,
    indices: gl.tensor,
    lengths: gl.tensor,
    out: gl.tensor,
    log_masses: gl.tensor,
    ticket: gl.tensor,
    scale: gl.tensor,
    items: gl.tensor,
    splits: gl.tensor,
    width: gl.tensor,
    P: gl.constexpr,
) -> None:
    # Assigning a tuple that holds None fails in Triton 3.6, so the job is built in a call.
    _specialize(Job(q, rows, row_scales, indices, lengths, out, log_masses, ticket, scale, items, splits, width), P)


@jit()
def _specialize(job: Job, P: gl.constexpr) -> None:
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, [P.stages * 4, ROWS, QUARTER], TILE),
        gl.allocate_shared_memory(gl.int64, [P.stages, 1], FLAT),
        gl.allocate_shared_memory(gl.bfloat16, [P.stages - 1, P.heads, ROWS], TILE),
        gl.allocate_shared_memory(gl.float32, [P.stages, P.heads], FLAT),
        barriers(P.stages, 128 + 1),
        barriers(P.stages, 1),
        barriers(P.stages, 2),
        gl.allocate_shared_memory(gl.int32, [2, 1], FLAT),
        gl.allocate_shared_memory(gl.bfloat16, [2 * 4 if P.direct else 4 - P.held, P.heads, QUARTER], TILE),
        barriers(2, 1),
    )
    fence_async_shared()
    # The first job runs in the block's own four warps, with the registers that the others leave.
    gl.warp_specialize(
        [(score, (job, ring, P)), (add, (job, ring, 0, P)), (add, (job, ring, 1, P)), (load, (job, ring, P))],
        [4, 4, 4],
        [160, 160, 32] if not P.swap else [128, 128, 64] if job.row_scales is None else [96, 96, 184],
    )
