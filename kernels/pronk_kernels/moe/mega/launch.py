"""Starts the persistent kernel, and gives each of its warps a job."""

from functools import cache

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pronk_kernels.activation import Swiglu
from pronk_kernels.gemm.fp8 import BLOCK, FP8, Matrix
from pronk_kernels.gemm.pipeline.ragged import describe
from pronk_kernels.gemm.pipeline.work import DRAWN, Ring
from pronk_kernels.gemm.tiling import CACHED_BYTES, tile_mega
from pronk_kernels.gluon import barriers, jit
from pronk_kernels.moe.mega.consume import consume
from pronk_kernels.moe.mega.dispatch import dispatch
from pronk_kernels.moe.mega.load import load_rows, load_weights
from pronk_kernels.moe.mega.mailbox import Mailbox, publish
from pronk_kernels.moe.mega.work import BY_TILE, MOST_COLUMNS, MOST_TILES, Job, Plan, Product
from pronk_kernels.moe.routing import Routes
from pronk_kernels.op import multiprocessors

LAG = 48  # tiles; see `locate`

_plan = cache(Plan)


def can_fuse(gate_up: Matrix, down: Matrix) -> bool:
    _, hidden, width = down.values.shape
    sides = hidden % 256 == 0 and width % BLOCK == 0 and max(hidden // 256, width // BLOCK) <= MOST_COLUMNS
    return gate_up.block_fp8 and down.block_fp8 and not (gate_up.fp4 or down.fp4) and sides


def mega_experts(
    x: Tensor, routes: Routes, gate_up: Matrix, down: Matrix, form: Swiglu, mailbox: Mailbox, most: int, shared: bool
) -> Tensor:
    """`experts` for this rank's tokens, where each rank holds a run of the experts. Every rank must call it.

    x: [tokens, hidden] bf16; there may be none. `most`: no rank has more tokens. routes: by the model's numbers.
    If `shared`, each rank's last expert is the shared one, and takes that rank's own tokens.
    """
    (held, hidden, width), (tokens, choices) = down.values.shape, routes.experts.shape
    ranks, _, room = mailbox.lists.shape
    if not can_fuse(gate_up, down):
        raise ValueError(
            f"MegaMoE needs block FP8 experts of up to 16,384 x 8,192 in 256s and 128s, not {hidden} x {width}"
        )
    if not tokens <= most <= room or (held, choices, hidden) != (mailbox.lists.shape[1], *mailbox.results.shape[1:]):
        raise ValueError(
            f"the mailbox was not opened for {most} tokens x {choices} choices x {hidden}, with {held} experts"
        )
    tiling, pairs = tile_mega(most * (choices - shared), held - shared), ranks * most * min(choices, held)
    rows = tiling.rows
    # Room for the worst skew, in which every pair comes here.
    tiles = max(1, min(pairs, (pairs + held * (rows - 1)) // rows))
    if tiles > MOST_TILES:
        raise ValueError(f"{pairs} pairs are more than the {MOST_TILES} tiles that MegaMoE can number")

    def product(weight: Matrix, k: int) -> Product:
        codes, scales = (
            x.new_empty(tiles * rows, k, dtype=FP8),
            x.new_empty(tiles, k // BLOCK, rows, dtype=torch.float32),
        )
        boxes = TensorDescriptor.from_tensor(weight.values.view(-1, k), [128, 128], gl.NVMMASharedLayout(128, 8))
        return Product(describe(codes, rows, 128), codes, scales, boxes, weight.scales)

    share, out = min(rows, 64), x.new_empty(x.shape)
    sizes = ranks, held, max(32, triton.next_power_of_2(held)), choices, hidden, width
    plan = _plan(*sizes, rows, share, rows // share, tiling.swapped, tiling.stages, *form)
    counters = x.new_empty(BY_TILE.value + 2 * tiles, dtype=torch.int32)
    row_weights, targets = (x.new_empty(tiles * rows, dtype=dtype) for dtype in (torch.float32, torch.int64))
    # Mixing the products pays only if an expert's two matrices stay in L2 together. Larger experts need it least: their
    # second product alone outlasts the sending of its results.
    lag = LAG if 3 * hidden * width <= CACHED_BYTES else tiles
    publish(x, routes, mailbox, shared, counters)
    _mega[(multiprocessors(x.device),)](
        *(*product(gate_up, hidden), *product(down, width), mailbox, row_weights, targets, counters),
        *(routes.experts, out, tokens, room, tiles, lag, plan),
        maxnreg=168,  # the average over a block's warpgroups
        launch_pdl=True,
    )
    return out


@jit("tokens", "room", "tiles", "lag")
def _mega(
    x: gl.tensor,
    x_codes: gl.tensor,
    x_scales: gl.tensor,
    gate_up: gl.tensor,
    gate_up_scales: gl.tensor,
    inner: gl.tensor,
    inner_codes: gl.tensor,
    inner_scales: gl.tensor,
    down: gl.tensor,
    down_scales: gl.tensor,
    box: Mailbox,
    row_weights: gl.tensor,
    targets: gl.tensor,
    counters: gl.tensor,
    chosen: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    room: gl.tensor,
    tiles: gl.tensor,
    lag: gl.tensor,
    P: gl.constexpr,
) -> None:
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    gl.static_assert(P.stages + 2 <= DRAWN)
    first = Product(x, x_codes, x_scales, gate_up, gate_up_scales)
    second = Product(inner, inner_codes, inner_scales, down, down_scales)
    job = Job(first, second, box, row_weights, targets, counters, chosen, out, tokens, room, tiles, lag)
    full = barriers(P.stages, 2 + 64)  # each loader arrives once for its TMA, and once a thread for its scales
    ring = Ring(
        gl.allocate_shared_memory(gate_up.dtype, [P.stages, P.rows, 128], gate_up.layout),
        gl.allocate_shared_memory(gl.float32, [P.stages, P.rows], FLAT),
        gl.allocate_shared_memory(gate_up.dtype, [P.stages * 2, 128, 128], gate_up.layout),
        gl.allocate_shared_memory(gl.float32, [P.stages, 2], FLAT),
        full,
        full,
        barriers(P.stages, P.consumers),
        gl.allocate_shared_memory(gl.int32, [DRAWN, 1], FLAT),
        barriers(DRAWN, 1),
    )
    fence_async_shared()
    # The first job runs in the block's own four warps. The lists give the others' warps, and their registers.
    if P.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (job, ring, 0, P)),
                (load_weights, (job, ring, P)),
                (load_rows, (job, ring, P)),
                (dispatch, (job, 0, P)),
                (dispatch, (job, 1, P)),
            ],
            [1, 1, 1, 1],
            [96, 96, 96, 96],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (job, ring, 0, P)),
                (consume, (job, ring, 1, P)),
                (load_weights, (job, ring, P)),
                (load_rows, (job, ring, P)),
                (dispatch, (job, 0, P)),
                (dispatch, (job, 1, P)),
            ],
            [4, 1, 1, 1, 1],
            [224, 56, 56, 56, 56],
        )
