"""What all of a block's warps share: the operands, and the order of the work.

An *item* is one tile of rows times 256 rows of weights, in the first product or the second.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pronk_kernels.collectives.peers import announce, patient, wait_for
from pronk_kernels.gemm.pipeline.work import DRAWN, Ring
from pronk_kernels.gluon import Constants, jit
from pronk_kernels.moe.mega.mailbox import Mailbox

DISPATCHERS = gl.constexpr(2)  # warps in each block
MOST_TILES, MOST_COLUMNS = 2**16, 2**6  # that an item's code has room for
# Where a call's counters lie: these two, then from BY_TILE on each tile's `arrived` and `activated`.
TICKET, ENDED, BY_TILE = gl.constexpr(0), gl.constexpr(32), gl.constexpr(64)


@dataclass(frozen=True)
class Plan(Constants):
    """All that a variant is compiled for. The fields from `rows` on are those of `gemm.pipeline`'s plan."""

    ranks: int
    held: int
    held_block: int  # a power of two, and a warp at least: only a whole warp's sum is known to be uniform
    choices: int
    hidden: int
    inner: int  # an expert's width
    rows: int
    share: int
    consumers: int
    swap: bool
    stages: int
    limit: float | None
    alpha: float
    shift: float
    halves: int = 2
    depth: int = 1


class Product(NamedTuple):
    """One product's operands. Its rows lie in the order of the tiles."""

    x: gl.tensor  # a descriptor from `ragged.describe`
    x_codes: gl.tensor  # the same, as a pointer
    x_scales: gl.tensor  # [tiles, K / 128, rows]
    w: gl.tensor  # a descriptor
    w_scales: gl.tensor


class Job(NamedTuple):
    first: Product
    second: Product
    box: Mailbox
    row_weights: gl.tensor  # [tiles x rows] float32
    targets: gl.tensor  # [tiles x rows] int64: from this rank's results to each row's, in 16-byte vectors
    counters: gl.tensor
    chosen: gl.tensor  # [tokens, choices]
    out: gl.tensor
    tokens: gl.tensor
    room: gl.tensor  # tokens that the mailbox holds
    tiles: gl.tensor  # that there is scratch for
    lag: gl.tensor


@jit()
def lanes(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@jit()
def wait_for_ranks(flags: gl.tensor, box: Mailbox, P: gl.constexpr) -> None:
    wait_for(flags + gl.minimum(lanes(32), P.ranks - 1), gl.load(box.call), box.patience, "sys")
    gl.thread_barrier()


@jit()
def finish(job: Job, P: gl.constexpr) -> None:
    """For consumers and dispatching warps, at their end. The last to get here tells every rank."""
    box, rank = job.box, lanes(32 * gl.num_warps())
    flags = box.finished + gl.load(box.apart + rank, rank < P.ranks, 0) * 4 + gl.load(box.rank)
    call = gl.load(box.call)
    gl.thread_barrier()
    before = gl.atomic_add(job.counters + ENDED, 1, sem="acq_rel", scope="sys")
    if before == gl.num_programs(0) * (P.consumers + DISPATCHERS) - 1:
        gl.thread_barrier()
        announce(flags, call, (rank < P.ranks) & patient(box.patience))


@jit()
def count_rows(box: Mailbox, P: gl.constexpr) -> gl.tensor:
    """Each expert's rows, once every rank has published."""
    wait_for_ranks(box.published, box, P)
    expert = lanes(P.held_block)
    totals = gl.zeros_like(expert)
    for rank in gl.static_range(P.ranks):
        totals += gl.load(box.counts + rank * P.held + expert, expert < P.held, 0)
    return totals


@jit()
def find(index: gl.tensor, sizes: gl.tensor) -> Any:
    """In runs of `sizes` end to end: the run that holds `index`, and its place there."""
    before = tl.cumsum(sizes, 0) <= index
    return gl.sum(before.to(gl.int32), 0), index - gl.sum(gl.where(before, sizes, 0), 0)


@jit()
def pick(values: gl.tensor, index: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(lanes(values.shape[0]) == index, values, 0), 0)


@jit()
def locate(item: gl.tensor, tiles: gl.tensor, lag: gl.tensor, P: gl.constexpr) -> Any:
    """Whether an item is of the second product, its tile, and its block of columns.

    A tile's second product comes `lag` tiles after its first. By then that has ended, and results cross the links all
    through the call, not in its last third.
    """
    FIRSTS: gl.constexpr = P.inner // 128
    SECONDS: gl.constexpr = P.hidden // 256
    lag = gl.minimum(lag, tiles)
    mixed, tail = item - lag * FIRSTS, item - tiles * FIRSTS - (tiles - lag) * SECONDS
    if mixed < 0:
        second, tile, column = mixed >= 0, item // FIRSTS, item % FIRSTS
    elif tail < 0:
        tile, column = mixed // (FIRSTS + SECONDS), mixed % (FIRSTS + SECONDS)
        second = column >= FIRSTS
        tile, column = gl.where(second, tile, tile + lag), gl.where(second, column - FIRSTS, column)
    else:
        second, tile, column = tail >= 0, tiles - lag + tail // SECONDS, tail % SECONDS
    return second, tile, column


@jit()
def encode(second: gl.tensor, tile: gl.tensor, column: gl.tensor, count: gl.tensor) -> gl.tensor:
    """An item with `count` rows, as a positive int32."""
    return tile << 15 | column << 9 | second.to(gl.int32) << 8 | count


@jit()
def decode(code: gl.tensor) -> Any:
    return code & 256 != 0, code >> 15, code >> 9 & 63, code & 255


@jit()
def post(ring: Ring, turn: gl.tensor, code: gl.tensor) -> None:
    """The drawing warp names the block's next item, or 0 at the end."""
    ring.items.index(turn % DRAWN).store(lanes(1) + code)
    gl.thread_barrier()
    mbarrier.arrive(ring.drawn.index(turn % DRAWN))


@jit()
def posted(ring: Ring, turn: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.drawn.index(turn % DRAWN), turn // DRAWN & 1)
    return gl.max(ring.items.index(turn % DRAWN).load(lanes(1).type.layout), 0)
