"""What all of a block's warpgroups share: the operands, the ring of stages, and the order of the work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pronk_kernels.gluon import Constants, jit

DIM = 512
ROWS = gl.constexpr(64)  # in a stage
QUARTER = gl.constexpr(DIM // 4)  # channels in each of a stage's four tiles
TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
# A narrower swizzle takes fewer registers to address, and the warpgroups that sum have none to spare.
RESULT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@dataclass(frozen=True)
class Plan(Constants):
    heads: int  # of an item
    groups: int  # of that many heads in a token
    pool: int  # adjacent rows that an index stands for
    run: int  # tokens that a row stands for, if not 0
    packed: bool  # FP8 rows end in 64 bf16 channels, as `compressed/entries.py` lays them out
    swap: bool  # rows on the MMAs' left side, heads on the right
    stages: int
    direct: bool  # there is room for two queries. Otherwise each passes through a stage, on its way to the one place
    held: int  # quarters of such a query that go to registers


class Job(NamedTuple):
    q: gl.tensor
    rows: gl.tensor
    row_scales: gl.tensor
    indices: gl.tensor
    lengths: gl.tensor
    owners: gl.tensor
    out: gl.tensor  # [items, heads, dim]
    log_masses: gl.tensor  # [items, heads], if there are splits
    ticket: gl.tensor
    scale: gl.tensor
    items: gl.tensor  # tokens x splits x groups
    splits: gl.tensor
    width: gl.tensor  # of `indices`


class Ring(NamedTuple):
    """A stage is `full`, then `scored`, then `empty`. Each warpgroup counts its turns through the stages."""

    tiles: gl.shared_memory_descriptor
    live: gl.shared_memory_descriptor  # a bit for each row that exists
    weights: gl.shared_memory_descriptor  # of one turn fewer than the stages, which is all that fits
    fades: gl.shared_memory_descriptor  # what a head's sum so far must be multiplied by
    full: gl.shared_memory_descriptor
    scored: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    # A second ring, of two items. One is `opened` when its query has landed.
    items: gl.shared_memory_descriptor
    queries: gl.shared_memory_descriptor
    opened: gl.shared_memory_descriptor


@jit()
def locate(job: Job, item: gl.tensor, P: gl.constexpr) -> Any:
    """An item's token, its indices, and how many entries it has of them."""
    token = (item.to(gl.uint32) // P.groups).to(gl.int32)
    if job.log_masses is not None:
        token, split = token // job.splits, token % job.splits
    owner = token if job.owners is None else gl.load(job.owners + token)
    indices, entries = job.indices + owner.to(gl.int64) * job.width, job.width
    if P.run > 0:  # a selection's last entry is an unfinished run
        entries = gl.minimum((gl.load(job.lengths + token) + 1) // P.run, job.width - (job.owners is None))
    elif P.pool > 1:
        length = gl.load(job.lengths + token) + 1
        entries = gl.minimum(length, (job.width - 1) * P.pool + length % P.pool)
    elif job.lengths is not None:
        entries = gl.maximum(gl.minimum(gl.load(job.lengths + token), entries), 0)
    if job.log_masses is not None:
        share = gl.cdiv(entries, job.splits * P.pool)
        indices += split * share
        entries = gl.minimum(gl.maximum(entries - split * share * P.pool, 0), share * P.pool)
    return token, indices, entries


@jit()
def turns_for(entries: gl.tensor) -> gl.tensor:
    return gl.maximum((entries + ROWS - 1) // ROWS, 1)


@jit()
def first_turn(P: gl.constexpr) -> gl.tensor:
    """The turn before the first. That is two rounds in, so that earlier ones are positive, and over."""
    return gl.to_tensor(2 * P.stages - 1)


@jit()
def stage_of(turn: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return (turn.to(gl.uint32) % P.stages).to(gl.int32)


@jit()
def wait(barrier: gl.shared_memory_descriptor, turn: gl.tensor, P: gl.constexpr) -> None:
    mbarrier.wait(barrier.index(stage_of(turn, P)), (turn.to(gl.uint32) // P.stages & 1).to(gl.int32))


@jit()
def by_head(
    ring: Ring, turn: gl.tensor, part: gl.tensor, P: gl.constexpr, LAYOUT: gl.constexpr = TILE
) -> gl.shared_memory_descriptor:
    """A stage's tile, as it holds a quarter of a query or of a result."""
    return ring.tiles.index(stage_of(turn, P) * 4 + part)._reinterpret(gl.bfloat16, [P.heads, QUARTER], LAYOUT)
