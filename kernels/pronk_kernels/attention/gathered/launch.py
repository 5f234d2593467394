"""Starts the kernel, and gives each of its warpgroups a job."""

import math
from functools import cache
from typing import NamedTuple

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

MOST_SPLITS = 8  # of runs, whose splits are joined one after another
WIDENING = gl.constexpr(((96, 96, 184), (80, 80, 224)))  # registers, for FP8 rows and for packed ones
_plan = cache(Plan)


class Listing(NamedTuple):
    """Which rows each token gathers. By default, those in the first `lengths` entries of its own row of `indices`.

    With a `pool` or a `run`, `indices` are from `select_pools`, and `lengths` are positions. An index then stands for
    `pool` adjacent rows, or for one row that `run` tokens have completed.
    """

    indices: Tensor
    lengths: Tensor | None
    pool: int = 1
    run: int = 0
    owners: Tensor | None = None  # with a `run`: each token's row of `indices`, which lists all rows in order


class Splits(NamedTuple):
    """Attention over parts of each token's rows. A part without rows has zeros, and a mass of 0."""

    values: Tensor  # [tokens, splits, heads, dim]
    log_masses: Tensor  # [tokens, splits, heads], float32, to base 2


def gather(q: Tensor, rows: Matrix, listing: Listing, scale: float) -> Tensor:
    """`sparse_attention`, for any listing."""
    if (heads := q.shape[1]) % 8:
        return gather(F.pad(q, (0, 0, 0, -heads % 8)), rows, listing, scale)[:, :heads].contiguous()
    out = torch.empty_like(q)
    if not out.numel():
        return out
    share, splits = _divide(q, listing, 64 if rows.scales is None else 32)
    if splits > 1:
        merge_splits(*gather_splits(q, rows, listing, scale), out)
    else:
        _launch(q, rows, listing, scale, share, out, None)
    return out


def gather_splits(q: Tensor, rows: Matrix, listing: Listing, scale: float) -> Splits:
    """`gather`, unmerged. Heads come in eights."""
    share, splits = _divide(q, listing, 16 if _is_packed(rows) else 32)
    shape = len(q), splits, q.shape[1]
    out = Splits(q.new_empty(*shape, DIM), q.new_empty(shape, dtype=torch.float32))
    _launch(q, rows, listing, scale, share, *out)
    return out


def _is_packed(rows: Matrix) -> bool:
    return rows.values.shape[-1] > DIM


def _divide(q: Tensor, listing: Listing, most_heads: int) -> tuple[int, int]:
    """The heads of an item, and the splits of a token."""
    (tokens, heads, _), blocks = q.shape, multiprocessors(q.device)
    # 64 heads leave the loader no registers to widen FP8 in, or to find a split. 32 leave too few for packed rows.
    share = math.gcd(heads, most_heads, 64 if 2 * tokens * triton.cdiv(heads, 64) > blocks else 32)
    items, width = tokens * heads // share, listing.indices.shape[1]
    tiles = (
        min(triton.cdiv(width - 1, ROWS.value), MOST_SPLITS) if listing.run else -(-width * listing.pool // ROWS.value)
    )
    # The merge starts early, on the SMs that are left free. A small one would crowd onto the last few, and be slow.
    # But while every tile can have an SM it gets one, so that a token rounds alike with and without three drafts.
    room = blocks * 3 // 4 if items <= 8 and items * tiles > blocks else blocks
    return share, max(1, min(room // items, tiles))


def _launch(
    q: Tensor, rows: Matrix, listing: Listing, scale: float, share: int, out: Tensor, log_masses: Tensor | None
) -> None:
    (indices, lengths, pool, run, owners), (tokens, heads, _) = listing, q.shape
    groups, swap, splits = heads // share, share < 64, 1 if log_masses is None else log_masses.shape[1]
    items, blocks, box = tokens * splits * groups, multiprocessors(q.device), [share, QUARTER.value]
    _gather[(min(items, blocks),)](
        TensorDescriptor.from_tensor(q.view(-1, DIM), box, TILE.value),
        rows.values if rows.scales is None else rows.values.view(torch.int32),
        *(rows.scales, indices, lengths, owners),
        TensorDescriptor.from_tensor(out.view(-1, DIM), box, RESULT.value),
        log_masses,
        indices.new_zeros(1) if items > blocks else None,
        *(scale * math.log2(math.e), items, splits, indices.shape[1]),
        _plan(
            *(share, groups, pool, run, _is_packed(rows), swap),
            # Few heads wait on the gather. Shared memory beyond 164 KiB slows that: it shrinks the L1 that copies use.
            stages=2 if swap else 3,
            direct=share <= 16,
            held=0 if swap else 3,
        ),
        maxnreg=128,
        launch_pdl=True,
    )


@jit("indices", "lengths", "items", "splits", "width")
def _gather(
    q: gl.tensor,
    rows: gl.tensor,
    row_scales: gl.tensor,
    indices: gl.tensor,
    lengths: gl.tensor,
    owners: gl.tensor,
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
    _specialize(
        Job(q, rows, row_scales, indices, lengths, owners, out, log_masses, ticket, scale, items, splits, width), P
    )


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
        [160, 160, 32] if not P.swap else [128, 128, 64] if job.row_scales is None else WIDENING[P.packed],
    )
