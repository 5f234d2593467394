"""What all of a block's warps share: the operands, the ring of stages, and the order of the work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pronk_kernels.gluon import Constants, jit

# Every item takes a stage, so no warp is further behind the one that draws. The slots need no barrier to free them.
DRAWN = gl.constexpr(8)


@dataclass(frozen=True)
class Plan(Constants):
    """All that a variant of the kernel is compiled for. Sizes are not part of it, so layers share variants."""

    rows: int  # of activations in a tile
    share: int  # of them in each MMA
    consumers: int  # warpgroups
    mx: bool  # the weights are MXFP8, and x is bf16
    fp4: bool  # the weights are FP4, and x is FP8
    widen: bool  # either of those
    swap: bool  # weights on the MMA's M side
    halves: int  # MMAs side by side in a tile
    width: int  # rows of weights in each
    depth: int
    stages: int
    splits: int
    band: int
    blocks: int  # for each SM
    vector: int  # weights in 16 bytes; for FP4, once widened
    x_vector: int
    pairs_per_row: int  # rows of x are gathered, as pair // this. 0: they lie in the order of the tiles
    x_by_tma: bool  # otherwise threads copy it
    scatter: bool  # rows of the output go to their pairs. Otherwise they lie in the order of the tiles
    gated: bool
    limit: float | None  # these three are a `Swiglu`
    alpha: float
    shift: float
    early: bool


class Job(NamedTuple):
    """The kernel's arguments. `multiply` describes them."""

    x: gl.tensor
    x_scales: gl.tensor
    w: gl.tensor
    w_scales: gl.tensor
    out: gl.tensor
    out_scales: gl.tensor
    pair_weights: gl.tensor
    tile_experts: gl.tensor
    tile_counts: gl.tensor
    tile_pairs: gl.tensor
    used_tiles: gl.tensor
    ticket: gl.tensor
    tiles: gl.tensor
    out_rows: gl.tensor
    # These three count 16-byte vectors or eights, so the compiler sees their alignment without knowing their values.
    n_eights: gl.tensor
    k_vectors: gl.tensor
    x_stride_vectors: gl.tensor
    # Of the scales that each row has: x's, or else MXFP8 weights', whose step stride counts fours.
    scale_row_stride: gl.tensor
    scale_step_stride: gl.tensor


class Ring(NamedTuple):
    """Shared stages and their barriers: the rows have `landed`, all is `full`, the consumers left it `empty`."""

    x: gl.shared_memory_descriptor
    x_scales: gl.shared_memory_descriptor
    w: gl.shared_memory_descriptor
    w_scales: gl.shared_memory_descriptor
    landed: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    items: gl.shared_memory_descriptor  # a smaller ring, of the work items that the block has drawn
    drawn: gl.shared_memory_descriptor


@jit()
def advance(stage: gl.tensor, phase: gl.tensor, P: gl.constexpr) -> Any:
    wraps = stage == P.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit()
def before(stage: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return gl.where(stage == 0, P.stages, stage) - 1


@jit()
def extent(job: Job, P: gl.constexpr) -> Any:
    """The numbers of row tiles, of column tiles, and of stages that one work item takes."""
    tiles = job.tiles if job.used_tiles is None else gl.load(job.used_tiles)
    # A loop that may not run at all would need a second copy of the accumulators.
    steps = gl.maximum(gl.cdiv(job.k_vectors, 8 * P.depth * P.splits), 1)
    return tiles, gl.cdiv(job.n_eights * 8, P.width * P.halves), steps


@jit()
def draw_item(job: Job, ring: Ring, turn: gl.tensor) -> None:
    """One warp takes the first item that no block has yet, for `next_item` to return.

    Half-empty tiles finish early. Blocks with fixed shares would drift apart, and each read an expert's weights from
    memory for itself. Drawn in order, the items that share weights start together.
    """
    item = gl.num_programs(0) + gl.atomic_add(job.ticket, 1, sem="relaxed")
    ring.items.index(turn % DRAWN).store(gl.full([1], item, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    gl.thread_barrier()
    mbarrier.arrive(ring.drawn.index(turn % DRAWN))


@jit()
def next_item(job: Job, ring: Ring, item: gl.tensor, turn: gl.tensor) -> Any:
    if job.ticket is None:
        item += gl.num_programs(0)
    else:
        mbarrier.wait(ring.drawn.index(turn % DRAWN), turn // DRAWN & 1)
        item = gl.max(ring.items.index(turn % DRAWN).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    return item, turn + 1


@jit()
def locate(item: gl.tensor, tiles: gl.tensor, columns: gl.tensor, P: gl.constexpr) -> Any:
    """A work item's row tile, first output column and split.

    Items cover a band of row tiles column by column, so the blocks that run together share both operands in L2.
    """
    split = item % P.splits
    item = (item // P.splits).to(gl.uint32)  # unsigned division is shorter
    tile = item // (columns * P.band).to(gl.uint32) * P.band
    item -= tile * columns
    if P.band > 1:
        height = gl.minimum(tiles.to(gl.uint32) - tile, P.band)
        tile += item % height
        item //= height
    return tile.to(gl.int32), item.to(gl.int32) * (P.width if P.gated else P.width * P.halves), split


@jit()
def live_rows(job: Job, tile: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """How many of a tile's rows exist. A tile with none is skipped, and takes no stage."""
    if job.tile_experts is None:
        count = gl.minimum(job.out_rows - tile * P.rows, P.rows)
    elif job.tile_counts is None:
        count = (gl.load(job.tile_experts + tile) >= 0).to(gl.int32)
    else:
        count = gl.load(job.tile_counts + tile)
    return count


@jit()
def pairs_of(job: Job, tile: gl.tensor, row: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """The pairs in the given rows of a tile; garbage in rows that do not exist. A dense product's pairs are tokens."""
    if job.tile_experts is None:
        pair = tile * P.rows + row
    elif job.tile_pairs is None:
        pair = tile + row
    else:
        pair = gl.load(job.tile_pairs + tile * P.rows + row)
    return pair
